"""One annotated value, to and from the JSON form in which it travels."""

import dataclasses
import functools
import inspect
import operator
import os
import sys
from collections import Counter, OrderedDict, abc, deque
from datetime import date, datetime, time
from decimal import Decimal
from pathlib import Path, PurePath
from types import GenericAlias, UnionType
from typing import Annotated, Any, LiteralString, TypeVar, Union, get_args, get_origin

import msgspec

from towpath.model import codec, marks
from towpath.model.checks import show
from towpath.model.measure import DEEPEST, Measure, TooDeep

_ANY_ITERABLE = (abc.Iterable, abc.Reversible, abc.Container)  # a list serves as each
_ABSTRACT = (abc.Sequence, abc.MutableSequence, abc.Collection, *_ANY_ITERABLE)
_PLAIN = (Any, str, int, float, bool, None, type(None), list, dict, Union, UnionType)


class Converter:
    def __init__(self, annotation: Any) -> None:
        self.annotation = annotation
        self._target = _simplified(annotation)
        parts = list(_parts(self._target))
        self._any_sequence = any(part in _ABSTRACT for part in parts)
        written = list(_parts(annotation))
        self._takes_iterator = any(part in (abc.Iterable, abc.Iterator) for part in written)
        self._path_as_text = any(map(_is_path, written)) and not any(map(_is_path, parts))
        self._is_plain = all(part in _PLAIN for part in parts)  # so it has no marks
        self._by_pydantic: Any = None
        if _needs_pydantic(self._target, [part for part in parts if _is_pydantic(part)]):
            self._by_pydantic = sys.modules["pydantic"].TypeAdapter(self._target)

    def to_form(self, value: object) -> object:
        """Tries the way back too, and raises unless the handler would get what was given."""
        if self._path_as_text and isinstance(value, os.PathLike):
            value = os.fspath(value)
        is_lazy = self._takes_iterator and isinstance(value, abc.Iterator)
        if is_lazy or (self._any_sequence and isinstance(value, range | abc.MappingView)):
            value = _listed(value)
        else:
            _count(value, Measure(codec.DOCUMENT_BYTES))
        form = msgspec.json.decode(_encode(value))
        if not self._is_plain:
            form = marks.mark(value, form)
        back = self.from_form(form)
        if not _same(value, back, self._any_sequence):
            raise ValueError(f"it would arrive as {show(back)}")
        return form

    def from_form(self, form: object) -> object:
        return self._convert(form) if self._is_plain else marks.read(form, self._convert)

    def _convert(self, form: object) -> object:
        if self._by_pydantic:
            return _validate(self._by_pydantic, form)
        return _convert(form, self._target)


def _convert(form: object, annotation: Any) -> Any:
    return msgspec.convert(form, annotation, str_keys=True, dec_hook=_from_custom)


def _count(value: object, measure: Measure) -> None:
    try:
        if not measure.fits(value):
            raise ValueError(f"it is {codec.over_the_limit()}")
    except TooDeep:
        problem = f"it is nested more than {DEEPEST} levels deep, or contains itself"
        raise ValueError(problem) from None


def _listed(items: Any) -> list[object]:
    """It may never end, so it is measured as it comes."""
    listed, measure = [], Measure(codec.DOCUMENT_BYTES)
    for item in items:
        measure.room -= 1  # its comma
        _count(item, measure)
        listed.append(item)
    return listed


def _simplified(annotation: Any, aliases: tuple[object, ...] = ()) -> Any:
    """The same in terms that msgspec knows, which lets it be a member of a union."""
    origin, given = get_origin(annotation), get_args(annotation)
    if annotation is LiteralString:
        return str
    if isinstance(annotation, TypeVar) and annotation.__constraints__:
        return _simplified(functools.reduce(operator.or_, annotation.__constraints__), aliases)
    if type(alias := origin or annotation).__name__ == "TypeAliasType":
        if any(map(_is_pydantic, _parts(annotation))):
            return annotation  # pydantic knows aliases well
        if alias in aliases:
            return Any  # it mentions itself, and from there on is plain JSON
        meant = alias.__value__
        if given and (variables := getattr(meant, "__parameters__", None)):
            chosen = dict(zip(alias.__type_params__, given, strict=False))
            meant = meant[tuple(chosen.get(each, Any) for each in variables)]
        return _simplified(meant, (*aliases, alias))
    if origin in (Union, UnionType) and str in given and any(map(_is_path, given)):
        kept = [_simplified(each, aliases) for each in given if not _is_path(each)]
        return functools.reduce(operator.or_, kept)  # a path then travels as its text
    if (origin or annotation) in _ANY_ITERABLE:
        return abc.Sequence[_simplified(given[0], aliases) if given else Any]  # type: ignore[misc]
    if origin is Annotated:
        simpler = (_simplified(given[0], aliases), *given[1:])
    else:
        simpler = tuple(_simplified(each, aliases) for each in given)
    if all(map(operator.is_, simpler, given)):
        return annotation
    rebuilt: Any = Union if origin is UnionType else origin
    return rebuilt[simpler]


def _is_path(kind: Any) -> bool:
    kind = get_origin(kind) or kind
    return isinstance(kind, type) and issubclass(kind, os.PathLike)


def _parts(annotation: object, aliases: tuple[object, ...] = ()) -> abc.Iterator[object]:
    yield get_origin(annotation) or annotation
    for argument in get_args(annotation):
        yield from _parts(argument, aliases)
    alias: Any = get_origin(annotation) or annotation
    if type(alias).__name__ == "TypeAliasType" and alias not in aliases:  # it may mention itself
        yield from _parts(alias.__value__, (*aliases, alias))


def _needs_pydantic(annotation: object, its_parts: list[object]) -> bool:
    """For a union of models, and for types such as EmailStr, whose values are of another class."""
    if not all(hasattr(part, "model_fields") for part in its_parts):
        return True
    try:
        msgspec.json.Decoder(annotation)
    except TypeError:
        return bool(its_parts)
    return False


def _to_custom(value: object) -> object:
    # The encoder takes no subclasses, such as Django's SafeString or a frozen clock's datetime.
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, deque):
        return list(value)
    if (number := codec.from_numpy(value)) is not value:
        return number
    if isinstance(value, abc.Mapping):
        return dict(value)
    kind: Any = type(value)
    if adapter := _pydantic_adapter(kind):
        return adapter.dump_python(value, mode="json", round_trip=True, by_alias=not _by_name())
    raise TypeError(
        f"{type(value).__name__} has no JSON form (pass an id, a dataclass or a pydantic model)"
    )


def _from_custom(kind: type, form: Any) -> object:
    if adapter := _pydantic_adapter(kind):
        return _validate(adapter, form)
    if isinstance(kind, type) and issubclass(kind, PurePath):
        return kind(form)
    origin: Any = get_origin(kind) or kind
    arguments: Any = get_args(kind)
    if origin in (object, abc.Hashable, abc.Sized) and isinstance(form, origin):
        return form
    if origin is os.PathLike:
        return Path(form)
    if origin in (*_ANY_ITERABLE, abc.Iterator, deque):  # as the fields of a class may be
        items = _convert(form, GenericAlias(list, arguments or Any))
        return deque(items) if origin is deque else iter(items) if origin is abc.Iterator else items
    if origin is Counter:
        return Counter(_convert(form, GenericAlias(dict, (*(arguments or [Any]), int))))
    if origin is OrderedDict:
        return OrderedDict(_convert(form, GenericAlias(dict, arguments or (Any, Any))))
    if getattr(origin, "__module__", "") == "numpy" and type(form) in (int, float, bool):
        return origin(form)
    raise TypeError(f"{inspect.formatannotation(kind)} cannot be built from JSON")


_encode = msgspec.json.Encoder(enc_hook=_to_custom).encode


@functools.lru_cache(maxsize=1024)
def _pydantic_adapter(kind: object) -> Any:
    return sys.modules["pydantic"].TypeAdapter(kind) if _is_pydantic(kind) else None


def _is_pydantic(kind: object) -> bool:
    return "pydantic" in sys.modules and hasattr(kind, "__get_pydantic_core_schema__")


def _validate(adapter: Any, form: object) -> object:
    # As JSON, since a strict model takes a date as a string only from there.
    return adapter.validate_json(_encode(form), **_by_name())


@functools.cache
def _by_name() -> dict[str, bool]:
    """A field's aliases for reading and writing can differ. Before 2.11, pydantic needs them."""
    validate = sys.modules["pydantic"].TypeAdapter.validate_json
    return {"by_name": True} if "by_name" in inspect.signature(validate).parameters else {}


def _same(given: Any, back: Any, any_sequence: bool) -> bool:
    """Equality would take 1 for True and "a" for a member of an enum, and not every class has it.

    any_sequence: the annotation promises no particular class, so a list may stand for a tuple.
    """
    if isinstance(back, abc.Iterator):
        back, any_sequence = list(back), True
    if isinstance(back, abc.Mapping):
        return (
            isinstance(given, abc.Mapping)
            and _same(given.keys(), back.keys(), any_sequence)
            and all(_same(given[key], back[key], any_sequence) for key in back)
        )
    if isinstance(back, abc.Set):
        if not (isinstance(given, abc.Set) and given == back):
            return False
        twins = {each: each for each in back}
        for each in given:
            _require_same_unset(each, twins[each])
        return not _zones(given) - _zones(back)
    if isinstance(back, list | tuple | deque):
        return (
            isinstance(given, (list, tuple, set, frozenset, deque) if any_sequence else type(back))
            and len(given) == len(back)
            and all(_same(a, b, any_sequence) for a, b in zip(given, back, strict=True))
        )
    if (names := _field_names(back)) is not None:
        # Not the other way round, as a subclass would lose its own fields. Page[int] is a Page.
        _require_same_unset(given, back)
        return isinstance(back, type(given)) and all(
            _same(getattr(given, name), getattr(back, name), True) for name in names
        )
    given, back = codec.from_numpy(given), codec.from_numpy(back)
    kinds: Any = int | type(back) if type(back) in (float, Decimal) else type(back)
    if not isinstance(given, kinds):
        return False
    if isinstance(back, datetime | time):  # in the hour that repeats, no other zone's time is equal
        if marks.zone_of(given) != marks.zone_of(back):
            raise ValueError("its time zone would arrive as a bare offset. Use zoneinfo's, or UTC")
        return bool(given.isoformat() == back.isoformat() or given == back)
    if isinstance(back, Decimal):  # NaN is not equal to itself
        return str(given) == str(back)
    return bool(given == back)


def _zones(items: abc.Set[Any]) -> set[str]:
    return {str(zone) for it in items if isinstance(it, datetime) and (zone := marks.zone_of(it))}


def _require_same_unset(given: object, back: object) -> None:
    sets: list[set[str]] = [
        getattr(each, "__pydantic_fields_set__", set()) for each in (given, back)
    ]
    if isinstance(back, type(given)) and (gained := sets[1] - sets[0]):
        raise ValueError(f"its field {min(gained)!r} was left unset, and would arrive as set")


def _field_names(value: object) -> list[str] | None:
    if dataclasses.is_dataclass(value):
        return [field.name for field in dataclasses.fields(value)]
    if isinstance(value, msgspec.Struct):
        return list(value.__struct_fields__)
    if hasattr(value, "__pydantic_fields_set__"):
        return [*vars(value), "__pydantic_extra__"]
    return None
