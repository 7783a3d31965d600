"""The values that a handler is given by its steps, its events and its children.

Each arrives equal to what was sent and as its type, or is refused, as a task's argument is.
"""

import functools
import inspect
import typing
import weakref
from collections import abc
from collections.abc import Callable
from types import FunctionType, SimpleNamespace, UnionType
from typing import Any

from towpath.errors import InvalidInput
from towpath.model import checks, codec
from towpath.model.conversion import Converter
from towpath.model.signatures import signature_of

_SCALARS = (int, str, bool, type(None))
_MASK = "**********"  # what pydantic writes in place of a secret

PLAIN = Converter(Any)
_by_function: "weakref.WeakKeyDictionary[object, Converter]" = weakref.WeakKeyDictionary()


def for_type(annotation: Any) -> Converter:
    if annotation is Any:
        return PLAIN
    try:
        return _for_hashable(annotation)
    except TypeError:
        return Converter(annotation)


_for_hashable = functools.lru_cache(maxsize=1024)(Converter)


def for_result_of(function: Callable[..., Any]) -> Converter:
    """By the function's return annotation. Raises whatever resolving that raises."""
    while isinstance(function, functools.partial):
        function = function.func
    function = getattr(function, "__func__", function)
    if type(function) is FunctionType and (converter := _by_function.get(function)):
        return converter
    if hasattr(function, "__wrapped__"):
        function = inspect.unwrap(function)
    if not (inspect.isfunction(function) or inspect.isclass(function)):
        function = type(function).__call__
    if not (inspect.isfunction(function) or inspect.isclass(function)):  # written in C
        return PLAIN
    if (converter := _by_function.get(function)) is None:
        converter = _by_function[function] = for_type(_return_type(function))
    return converter


def _return_type(function: Callable[..., Any]) -> Any:
    if inspect.isclass(function):
        return function
    written = signature_of(function).return_annotation
    holder = SimpleNamespace(__annotations__={"it": written})
    try:
        found = typing.get_type_hints(holder, function.__globals__, {}, include_extras=True)["it"]
    except NameError:  # it is imported only for checkers, so the value has to be plain JSON
        return Any
    if written is inspect.Signature.empty:
        return Any
    if typing.get_origin(found) in (abc.Awaitable, abc.Coroutine):
        return typing.get_args(found)[-1]
    return found


def for_item_of(batch: Converter) -> Converter:
    """For one job of a batch task, whose function returns a list of results and exceptions."""
    if typing.get_origin(batch.annotation) not in (list, abc.Sequence):
        return PLAIN
    [item] = typing.get_args(batch.annotation)
    if typing.get_origin(item) in (typing.Union, UnionType):
        members = typing.get_args(item)
        kept = [m for m in members if not (inspect.isclass(m) and issubclass(m, BaseException))]
        item = functools.reduce(lambda one, other: one | other, kept)
    return for_type(item)


def round_trip(converter: Converter, value: object) -> tuple[str, Any]:
    """The text to store, and the value that reading it gives. Raises ValueError if that differs."""
    if type(value) in _SCALARS and converter.annotation in (Any, type(value)):
        return codec.encode("it", value), value
    try:
        text = codec.encode("it", converter.to_form(value))
        return text, converter.from_form(codec.decode("value", text))
    except Exception as error:  # a validator is the user's code, and may raise anything
        raise ValueError(
            f"is {checks.show(value)}, which cannot be stored as {describe(converter)}: "
            f"{str(error).rstrip('.')}"
        ) from None


def read(converter: Converter, form: object) -> Any:
    """Raises ValueError if the stored form does not fit."""
    try:
        return form if converter is PLAIN else converter.from_form(form)
    except Exception as error:
        raise ValueError(
            f"is {checks.show(form)}, which does not fit {describe(converter)}: {error}"
        ) from None


def read_result(converter: Converter, text: str) -> Any:
    """A result is stored for people to read, so nothing has checked that it is whole."""
    value = read(converter, codec.decode("result", text))
    if _MASK in text and converter is not PLAIN and f"('{_MASK}')" in repr(value):
        raise ValueError("holds a secret, which was stored as asterisks")
    return value


def describe(converter: Converter) -> str:
    if converter.annotation is Any:
        return "plain JSON, as a value with no type annotation must be"
    return inspect.formatannotation(converter.annotation)


def encode_event(value: object) -> tuple[str, str | None]:
    """Its JSON, and the name of its type unless it is plain JSON."""
    field = "An event's value"
    try:
        return codec.encode(field, value), None
    except InvalidInput:
        annotation = _type_of(value, 0)
        if _is_json(annotation):
            raise
    try:
        return round_trip(for_type(annotation), value)[0], inspect.formatannotation(annotation)
    except (TypeError, ValueError) as error:
        raise InvalidInput(f"{field} {error}.") from None


def _type_of(value: Any, depth: int) -> Any:
    """The annotation that a sender would have written."""

    def of_all(items: abc.Iterable[object]) -> Any:
        kinds = dict.fromkeys(_type_of(item, depth + 1) for item in items) or [Any]
        return functools.reduce(lambda one, other: one | other, kinds)

    kind: Any = type(value)
    if depth >= codec.DOCUMENT_DEPTH:
        return Any
    if kind is dict:
        return kind[of_all(value), of_all(value.values())]
    if kind is tuple:
        return kind[tuple(_type_of(item, depth + 1) for item in value)]
    return kind[of_all(value)] if kind in (list, set, frozenset) else kind


def _is_json(annotation: Any) -> bool:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is dict:
        return arguments[0] in (str, Any) and _is_json(arguments[1])
    if origin in (list, typing.Union, UnionType):
        return all(map(_is_json, arguments))
    return annotation in (Any, float, *_SCALARS)
