"""An exception as JSON, for a job's later runs or for a child process's worker.

Nothing is unpickled, and nothing is imported by a stored name.
"""

import contextlib
import dataclasses
import inspect
import sys
from collections.abc import Callable, Iterator
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any, NoReturn
from uuid import UUID

from msgspec import Struct

from towpath.model import codec, tracebacks, values

_LARGEST = 16 * 1024  # bytes, for one attribute
_MOST_MEMBERS = 100
_DEEPEST = 5
_TYPES = {
    kind.__name__: kind for kind in (tuple, bytes, date, datetime, time, timedelta, Decimal, UUID)
}
# These hold whatever object was looked at, and are read whenever a traceback is printed.
_NOT_KEPT = (AttributeError, NameError, BaseException, BaseExceptionGroup, object)

Attribute = tuple[str | None, Any]  # the name of its type, unless that is plain JSON; and its form


class StoredError(Struct, omit_defaults=True):
    error: str  # as in a job's history; first, since an operator is shown the start of the JSON
    message: str
    classes: list[tuple[str, str]]  # its own and its bases, by module and name
    args: list[Attribute] | None = None
    attributes: dict[str, Attribute] = {}
    lost: list[str] = []
    members: list["StoredError"] = []  # of a group
    cause: "StoredError | None" = None


class CannotRebuild(Exception):
    """The exception's class is loaded, but no object of it can be made without calling it."""


def capture(error: BaseException, depth: int = 0) -> StoredError:
    try:
        message = error.message if isinstance(error, BaseExceptionGroup) else str(error)
    except BaseException:  # its __str__ is the user's code
        message = "(its message could not be shown)"
    message = tracebacks.storable(message)
    kinds = [kind for kind in type(error).__mro__ if issubclass(kind, BaseException)]
    stored = StoredError(
        f"{type(error).__name__}: {message[:200]}",
        message,
        [(_module(kind), kind.__qualname__) for kind in kinds],
    )
    arguments = [*map(_plain, error.args)]
    stored.args = None if None in arguments else [each for each in arguments if each]
    for name, value in _attributes(error):
        if attribute := _plain(value):
            stored.attributes[name] = attribute
        else:
            stored.lost.append(name)
    if depth < _DEEPEST and error.__cause__ is not None:
        stored.cause = capture(error.__cause__, depth + 1)
    if isinstance(error, BaseExceptionGroup):
        # One of each class comes first, so that `except*` finds the same ones.
        first = {type(member): member for member in reversed(error.exceptions)}.values()
        kept = {id(each) for each in (*first, *error.exceptions[:_MOST_MEMBERS])}
        stored.members = [capture(m, depth + 1) for m in error.exceptions if id(m) in kept]
    return stored


def _module(kind: type) -> str:
    return "__main__" if kind.__module__ == "__mp_main__" else kind.__module__


def _attributes(error: BaseException) -> Iterator[tuple[str, object]]:
    yield from vars(error).items()
    for kind in type(error).__mro__:
        for name, member in () if kind in _NOT_KEPT else vars(kind).items():
            if inspect.ismemberdescriptor(member) and not name.startswith("__"):
                with contextlib.suppress(AttributeError):  # a slot that was never set
                    value = member.__get__(error)
                    if value is not None or kind.__module__ != "builtins":
                        yield name, value


def _plain(value: object) -> Attribute | None:
    with contextlib.suppress(ValueError):
        if _TYPES.get(name := type(value).__name__) is type(value):
            text = values.round_trip(values.for_type(type(value)), value)[0]
            return (name, codec.decode("attribute", text)) if len(text) <= _LARGEST else None
        return None, codec.decode("attribute", codec.encode("attribute", value, _LARGEST))
    return None


def _value(attribute: Attribute) -> object:
    name, form = attribute
    return form if name is None else values.read(values.for_type(_TYPES[name]), form)


def rebuild(
    stored: StoredError, on_lost: Callable[[str], NoReturn], *, exact: bool
) -> BaseException:
    """As the nearest class that is loaded. Reading an attribute that was lost calls `on_lost`.

    exact: raises CannotRebuild rather than pass over a loaded class, which an `except` may name.
    """
    members = [rebuild(member, on_lost, exact=exact) for member in stored.members]
    for place, path in enumerate(stored.classes):
        if (kind := _loaded(*path)) is None:
            continue
        try:
            error = _make(kind, stored, members)
            if place or stored.lost or (not members and _text(error) != stored.message):
                error = _make(_look_alike(kind, stored, on_lost), stored, members)
        except Exception:  # a class written in C, or a __new__ with ideas of its own
            if exact:
                raise CannotRebuild(".".join(path)) from None
            continue
        if stored.cause:
            set_cause(error, rebuild(stored.cause, on_lost, exact=False))
        return error
    return Exception(stored.message)


def set_cause(error: BaseException, cause: BaseException) -> None:
    object.__setattr__(error, "__cause__", cause)  # past a frozen dataclass's own __setattr__


def _text(error: BaseException) -> str | None:
    with contextlib.suppress(BaseException):  # its __str__ is the user's code
        return str(error)
    return None


def _loaded(module: str, name: str) -> type[BaseException] | None:
    # Through `vars`, since a module's own __getattr__ may import.
    found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    if isinstance(found, type) and issubclass(found, BaseException):
        return found
    pending: list[type[BaseException]] = [BaseException]
    found = None
    while pending:  # one that is defined inside a class or a function; the latest, if many are
        kind = pending.pop(0)
        if (_module(kind), kind.__qualname__) == (module, name) and not hasattr(kind, "_stored"):
            found = kind
        pending += type.__subclasses__(kind)
    return found


def _make(kind: Any, stored: StoredError, members: list[BaseException]) -> BaseException:
    arguments: list[object] = [stored.message]
    if members:
        arguments.append(members)
    elif stored.args is not None:
        arguments = [*map(_value, stored.args)]
    # Not the class's own __new__ or __init__, whose arguments are not known.
    native: Any = next(base for base in kind.__mro__ if not _has_own_new(base))
    error: BaseException = native.__new__(kind, *(arguments if members else ()))
    BaseException.__init__(error, *arguments)
    for name, attribute in stored.attributes.items():
        if inspect.ismemberdescriptor(slot := inspect.getattr_static(kind, name, None)):
            slot.__set__(error, _value(attribute))
        else:
            vars(error)[name] = _value(attribute)
    return error


def _has_own_new(kind: type) -> bool:
    return not (issubclass(kind, BaseException) and inspect.isbuiltin(kind.__new__))


def _look_alike(kind: type, stored: StoredError, on_lost: Callable[[str], NoReturn]) -> type:
    """A subclass with the first one's name and message, and a guard on each lost attribute."""

    def guard(name: str) -> property:
        return property(lambda _: on_lost(name))

    module, qualname = stored.classes[0]
    body: dict[str, object] = {name: guard(name) for name in stored.lost}
    body |= {"__module__": module, "__qualname__": qualname, "_stored": True}
    if not stored.members:
        body["__str__"] = lambda _: stored.message
        body["__repr__"] = lambda _: f"{qualname}({stored.message!r})"
    return type(qualname.rpartition(".")[2], (kind,), body)


def behind_frozen(error: BaseException) -> BaseException:
    """contextlib assigns to the traceback of an exception that passes through it. A frozen
    dataclass answers with an error of its own, which then hides the real one.
    """
    while isinstance(error, dataclasses.FrozenInstanceError) and error.__context__ is not None:
        if not str(error).endswith(("'__traceback__'", "'__context__'")):
            break
        error = error.__context__
    return error
