"""What a value's JSON form would lose, and so is marked in it.

A pydantic model lists the fields that were left unset under "__unset__". A datetime has the name of
its time zone in brackets, as in RFC 9557. The rest of the form stays as any reader expects it.
"""

import dataclasses
import re
from collections import deque
from collections.abc import Callable, Hashable
from datetime import datetime, time
from typing import Any
from zoneinfo import ZoneInfo

import msgspec

UNSET = "__unset__"
_ZONED = re.compile(r"(\d{4}-\d\d-\d\dT[\d:.]+(?:Z|[+-][\d:]+))\[([\w+/-]+)\]")
_SIMPLE = {str, int, float, bool, type(None)}


def zone_of(moment: datetime | time) -> object:
    """Its rules for summer time, by name if they have one. None if the offset says it all."""
    zone = moment.tzinfo
    # pytz's zones keep their offset through arithmetic.
    if zone is None or zone.utcoffset(None) is not None or hasattr(zone, "localize"):
        return None
    return getattr(zone, "key", None) or zone


def mark(value: Any, form: Any) -> Any:
    if type(value) in _SIMPLE:
        return form
    if isinstance(value, datetime):
        zone = zone_of(value)
        is_named = isinstance(zone, str) and isinstance(form, str)
        return marked if is_named and _ZONED.fullmatch(marked := f"{form}[{zone}]") else form
    if _is_root_model(value):
        return mark(value.root, form)
    for place, _, part in _parts(value, form):
        form[place] = mark(part, form[place])
    fields = type(value).model_fields if _is_model(value) and isinstance(form, dict) else ()
    if unset := [name for name in fields if name not in value.model_fields_set]:
        form[UNSET] = unset
    return form


def read(form: Any, convert: Callable[[Any], Any]) -> Any:
    bare = _without_marks(form)
    value = convert(bare)
    return value if bare == form else _restore(value, form)


def _without_marks(form: Any) -> Any:
    if type(form) is dict:
        return {key: _without_marks(each) for key, each in form.items() if key != UNSET}
    if type(form) is list:
        return [*map(_without_marks, form)]
    if type(form) is str and form.endswith("]") and (zoned := _ZONED.fullmatch(form)):
        return zoned[1]
    return form


def _restore(value: Any, form: Any) -> Any:
    if isinstance(form, str) and (zoned := _ZONED.fullmatch(form)):
        if isinstance(value, datetime):
            # By its wall time first, which keeps one in the hour that is skipped as it was.
            local = value.replace(tzinfo=(zone := ZoneInfo(zoned[2])))
            return local if local.utcoffset() == value.utcoffset() else value.astimezone(zone)
        return form if value == zoned[1] else value  # it was only text
    if _is_root_model(value):
        object.__setattr__(value, "root", _restore(value.root, form))
        return value
    if isinstance(value, dict) and isinstance(form, dict) and UNSET in form:  # it was only a key
        value[UNSET] = form[UNSET]
    for place, name, part in _parts(value, form):
        if (restored := _restore(part, form[place])) is not part:
            value = _with_part(value, name, restored)
    if _is_model(value) and isinstance(form, dict):
        for name, field in type(value).model_fields.items():
            if name in form.get(UNSET, ()) and not _was_filled_in(value, name, field):
                value.model_fields_set.discard(name)
    return value


def _was_filled_in(model: Any, name: str, field: Any) -> bool:
    """Since it was marked, as by an operator. Only a default that cannot change shows that."""
    is_validated = field.validate_default or model.model_config.get("validate_default")
    is_fixed = not (field.default_factory or is_validated) and isinstance(field.default, Hashable)
    return is_fixed and getattr(model, name) != field.default


def _parts(value: Any, form: Any) -> list[tuple[Any, Any, Any]]:
    """Each part of a value that can be found in its form: its place there, its own, and itself."""
    if isinstance(value, list | tuple | deque) and isinstance(form, list):
        return [(at, at, part) for at, part in enumerate(value)] if len(value) == len(form) else []
    if not isinstance(form, dict):
        return []
    if isinstance(value, dict):
        names = [name for name in value if name != UNSET]
        places = [place for place in form if place != UNSET]
        if set(names) == set(places) or len(names) != len(places):
            return [(name, name, value[name]) for name in names if name in form]
        return [(place, name, value[name]) for place, name in zip(places, names, strict=True)]
    if _is_model(value):
        fields = type(value).model_fields.items()
        pairs = [(n if n in form else f.serialization_alias or n, n) for n, f in fields]
    elif isinstance(value, msgspec.Struct):
        pairs = [*zip(value.__struct_encode_fields__, value.__struct_fields__, strict=True)]
    elif dataclasses.is_dataclass(value):
        pairs = [(field.name, field.name) for field in dataclasses.fields(value)]
    else:
        return []
    return [(place, name, getattr(value, name)) for place, name in pairs if place in form]


def _with_part(value: Any, name: Any, part: object) -> Any:
    if isinstance(value, tuple):
        items = [*value[:name], part, *value[name + 1 :]]
        return getattr(type(value), "_make", tuple)(items)
    if isinstance(value, list | deque | dict):
        value[name] = part
    elif isinstance(value, msgspec.Struct):
        msgspec.structs.force_setattr(value, name, part)
    else:
        object.__setattr__(value, name, part)
    return value


def _is_model(value: object) -> bool:
    return hasattr(value, "__pydantic_fields_set__")


def _is_root_model(value: object) -> bool:
    return _is_model(value) and getattr(value, "__pydantic_root_model__", False)
