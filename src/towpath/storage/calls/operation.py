"""A call to the database, described with no I/O so that any connection can make it."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Generic, TypeVar

import msgspec

from towpath.storage.schema import script

T = TypeVar("T")

_LOCK_TIMEOUT = 2  # the default, in sql/protocol.sql

_decoder = functools.cache(msgspec.json.Decoder)


@dataclass(frozen=True, slots=True)
class Operation(Generic[T]):
    name: str  # of an entry point (sql/protocol.sql), as in "cancel_v1"
    arguments: tuple[bytes | None, ...]
    decode: Callable[[bytes], T]
    repeatable: bool = False  # harmless to send again when its reply is lost
    stays_sealed: bool = False  # its reply is wanted as it is stored


def operation(
    name: str, *arguments: object, reply: Callable[[bytes], T], repeatable: bool = False
) -> Operation[T]:
    return Operation(name, tuple(map(_as_text, arguments)), reply, repeatable)


def query(name: str, *arguments: object, reply: Callable[[bytes], T]) -> Operation[T]:
    return operation(name, *arguments, reply=reply, repeatable=True)


def as_procedure(schema: str, call: Operation[Any], within: float = math.inf) -> bytes:
    """The statement that makes the call in a transaction of its own.

    within: the longest that it may wait for a lock, in seconds.
    """
    lock_timeout = b"NULL" if within >= _LOCK_TIMEOUT else b"'%dms'" % max(within * 1000, 1)
    return _procedure(schema, call.name, len(call.arguments)) % lock_timeout


@functools.cache
def _procedure(schema: str, name: str, count: int) -> bytes:
    marks = "".join(f", ${at}" for at in range(1, count + 1))
    return f'CALL "{schema}"._call_{name}(%s{marks})'.encode()


def as_function(schema: str, call: Operation[Any], placeholder: str) -> str:
    """The statement for a caller's own driver. All that goes in and out is text, which every driver
    can bind. In `placeholder`, {} stands for the argument's number.
    """
    return _function(schema, call.name, len(call.arguments), placeholder)


@functools.cache
def _function(schema: str, name: str, count: int, placeholder: str) -> str:
    marks = (
        f"CAST(CAST({placeholder.format(at)} AS text) AS {type})"
        for at, type in enumerate(script.entry_points()[name][:count], 1)
    )
    return f"""SELECT coalesce(CAST("{schema}"._{name}({", ".join(marks)}) AS text), 'null')"""


def _as_text(value: object) -> bytes | None:
    """Lists become arrays; dicts and structs become JSON, as do numbers and booleans."""
    if value is None or isinstance(value, bytes):
        return value
    if isinstance(value, str):
        return value.encode()
    if isinstance(value, datetime):
        return value.isoformat().encode()
    if isinstance(value, list):
        return b"{%s}" % b",".join(map(_as_element, value))
    return msgspec.json.encode(value)


def _as_element(value: object) -> bytes:
    text = _as_text(value)
    return b"NULL" if text is None else b'"%s"' % text.replace(b"\\", b"\\\\").replace(b'"', b'\\"')


def decoder(kind: Any) -> Callable[[bytes], Any]:
    """It can be pickled, so that a child process can hand its operations to the worker."""
    return functools.partial(_decode, kind)


def _decode(kind: Any, reply: bytes) -> Any:
    return _decoder(kind).decode(reply)


def reading(kind: type[T]) -> Callable[[bytes], T]:
    return decoder(kind)
