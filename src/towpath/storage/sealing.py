"""Seals what a call stores of the application's, and opens what its reply has.

The rest of the code sees only clear text. `_ROADS` lists every way in which such text is stored.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import msgspec

from towpath.model import sealed
from towpath.model.sealed import Cipher
from towpath.storage.calls.operation import Operation
from towpath.storage.failures import NotSent

T = TypeVar("T")
_Sealing = Callable[[Cipher, Any], Any]


def _escaped(text: str) -> bytes:
    return msgspec.json.encode(text)[1:-1]


# Documents and errors are strings in every reply. A preview may be cut short of its last quote.
_MARK, _NOTICE = _escaped(sealed.MARK), _escaped(f"{sealed.NOTICE}\n")
_TOKEN = re.compile(
    b'(%s)?%s%s(?:\\\\")?' % (re.escape(_NOTICE), re.escape(_MARK), sealed.TOKEN.encode())
)


def open_reply(cipher: Cipher | None, reply: bytes) -> bytes:
    def opened(found: re.Match[bytes]) -> bytes:
        text = sealed.unseal(cipher, found[2])
        return _escaped((sealed.NOTICE if found[1] else sealed.UNOPENED) if text is None else text)

    return _TOKEN.sub(opened, reply) if _MARK in reply else reply


def _joined(cipher: Cipher, texts: str) -> str:
    return "\x1e".join(text and sealed.seal(cipher, text) for text in texts.split("\x1e"))


def _fields(**fields: _Sealing) -> _Sealing:
    """Of an object, or of each in a list."""

    def seal(cipher: Cipher, value: Any) -> Any:
        for each in value if isinstance(value, list) else [value]:
            each |= {
                name: how(cipher, each[name]) for name, how in fields.items() if each.get(name)
            }
        return value

    return seal


def _json(**fields: _Sealing) -> _Sealing:
    seal = _fields(**fields)
    return lambda cipher, text: msgspec.json.encode(
        seal(cipher, msgspec.json.decode(text))
    ).decode()


def _each(cipher: Cipher, texts: list[str | None]) -> list[str | None]:
    return [text and sealed.seal(cipher, text) for text in texts]


_ENTRIES = _json(undo=_fields(payload=sealed.seal))
_OUTCOMES = _json(error=sealed.seal_error, traceback=sealed.seal, cursor=sealed.seal_cursor)
# By entry point, and by the place of the argument.
_ROADS: dict[str, dict[int, _Sealing]] = {
    "enqueue_v2": {1: _joined},
    "enqueue_after_v1": {1: _joined},
    "add_children_v1": {5: _joined},
    "checkpoint_v3": {3: sealed.seal_cursor, 6: _joined},
    "pledge_checkpoint_v1": {3: sealed.seal_cursor, 6: _joined},
    # A digest would let a short value be guessed.
    "record_v1": {1: _ENTRIES, 2: _joined, 3: _json(value=sealed.seal, digest=lambda *_: None)},
    "pledge_step_v1": {3: _ENTRIES, 4: sealed.seal},
    "set_progress_v1": {3: sealed.seal},
    "complete_at_commit_v1": {3: sealed.seal},
    "exchange_v2": {5: _json(results=_each), 6: _OUTCOMES},
    "send_event_v1": {2: sealed.seal},
    "change_jobs_v1": {3: _json(payload=sealed.seal)},
    "set_schedules_v1": {0: _json(job=_fields(payload=sealed.seal))},
}


def seal(cipher: Cipher | None, operation: Operation[T]) -> Operation[T]:
    """An error of the cipher's counts as an outage, since nothing can be stored until it passes."""
    if cipher is None or not (roads := _ROADS.get(operation.name)):
        return operation
    arguments = list(operation.arguments)
    try:
        for place, how in roads.items():
            if argument := arguments[place]:
                arguments[place] = how(cipher, argument.decode()).encode()
    except Exception as error:
        kind = type(error).__name__  # its message may quote a key or the text
        raise NotSent(f"Nothing was sent, since the cipher raised {kind}.") from None
    return replace(operation, arguments=tuple(arguments))


def decode(cipher: Cipher | None, operation: Operation[T], reply: bytes) -> T:
    return operation.decode(reply if operation.stays_sealed else open_reply(cipher, reply))


def through(cipher: Cipher | None, operation: Operation[T]) -> Operation[T]:
    """Both ways, for a connection of the caller's."""
    return replace(seal(cipher, operation), decode=partial(decode, cipher, operation))
