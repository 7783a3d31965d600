"""Users' documents, to and from the text that is stored."""

import math
from collections.abc import Callable
from typing import Any

import msgspec

from towpath.errors import InvalidInput
from towpath.model.checks import show
from towpath.model.measure import DEEPEST, LONGEST_INT, Measure, TooDeep, is_numpy

DOCUMENT_BYTES = 16 * 1024 * 1024
DOCUMENT_DEPTH = DEEPEST


_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder().decode
_UNENCODABLE = (TypeError, ValueError, OverflowError, RecursionError, msgspec.MsgspecError)


def encode(field: str, value: object, limit: int = DOCUMENT_BYTES) -> str:
    """JSON that decodes to a value equal to this one. Anything that would change is refused."""
    return _to_text(field, value, limit, None)


def encode_result(value: object) -> str | None:
    """A result is for reading, so dataclasses, dates and the like are given their JSON form."""
    return None if value is None else _to_text("result", value, DOCUMENT_BYTES, _json_form)


def over_the_limit(limit: int = DOCUMENT_BYTES) -> str:
    return (
        f"over the limit of {limit:,} bytes ({limit / 2**20:g} MiB) as JSON. Store the data "
        "elsewhere and pass a reference to it"
    )


def _to_text(
    field: str, value: object, limit: int, convert: Callable[[object], object] | None
) -> str:
    measure, data = Measure(limit), None
    try:
        if not measure.fits(value):
            raise InvalidInput(f"{field} is {over_the_limit(limit)}.")
        if measure.is_plain:
            data = _encode(value)
    except (TooDeep, UnicodeEncodeError):
        pass  # the copy names the place
    if data is None:
        # The encoder is lenient (NaN becomes null, a tuple a list), so it gets a checked copy.
        data = _encode(_plain(value, field, [], convert))
    if len(data) > limit:
        raise InvalidInput(f"{field} is {len(data):,} bytes, {over_the_limit(limit)}.")
    return data.decode()


def from_numpy(value: Any) -> object:
    """The Python number or boolean that equals one of numpy's. Anything else is left as it is."""
    if is_numpy(value, "floating"):
        return float(value)
    if is_numpy(value, "integer", "bool_") and not is_numpy(value, "timedelta64"):
        return value.item()
    return value


def _json_form(value: object) -> object:
    if hasattr(value, "model_dump"):  # it may be a dataclass too
        return _unknown_form(value)
    form = msgspec.to_builtins(value, str_keys=True, enc_hook=_unknown_form)
    return list(form) if isinstance(form, tuple) else form


def _unknown_form(value: Any) -> object:
    if dump := getattr(value, "model_dump", None):  # pydantic, without importing it
        return dump(mode="json")
    if is_numpy(value, "datetime64"):
        return str(value)
    if is_numpy(value, "ndarray") and value.dtype.kind in "biufU":
        return value.tolist()
    if isinstance(value, str):
        return str.__str__(value)
    if (number := from_numpy(value)) is value:
        raise TypeError
    return number


def _plain(
    value: object, field: str, path: list[object], convert: Callable[[object], object] | None
) -> object:
    """A copy made of exact JSON types, or an error that names the part which is not JSON."""

    def refusal(problem: str) -> InvalidInput:
        where = "".join(f"[{show(step)}]" for step in path[:12])
        if len(path) > 12:
            where += "..."
        return InvalidInput(f"{field}{where} {problem}.")

    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        try:
            return value.encode().decode()
        except UnicodeEncodeError:
            raise refusal("holds a lone surrogate, which is not valid Unicode") from None
    if isinstance(value, int):
        if value.bit_length() > LONGEST_INT:
            raise refusal("is an int with too many digits. Pass it as a string")
        return int(value)
    if isinstance(value, float):
        if not math.isfinite(value):
            raise refusal(f"is {value}, which JSON cannot hold. Use None or a string")
        return float(value)
    if isinstance(value, list | dict) and len(path) >= DOCUMENT_DEPTH:
        raise refusal(f"is nested more than {DOCUMENT_DEPTH} levels deep, or contains itself")
    if isinstance(value, list):
        return [_plain(item, field, [*path, at], convert) for at, item in enumerate(value)]
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {
            _plain(key, field, [*path, key], None): _plain(item, field, [*path, key], convert)
            for key, item in value.items()
        }
    if (number := from_numpy(value)) is not value:
        return _plain(number, field, path, None)
    if convert:
        try:
            form = convert(value)
        except _UNENCODABLE:
            pass
        else:
            return _plain(form, field, path, convert)
    if isinstance(value, dict):
        key = next(key for key in value if not isinstance(key, str))
        raise refusal(f"has the key {show(key)}, but the keys of a JSON object are strings")
    raise refusal(
        f"is of type {type(value).__name__}, which JSON would not give back unchanged. Use dicts, "
        "lists, strings, numbers, booleans and None, or a typed task"
    )


def decode(field: str, text: str) -> Any:
    """Only SQL can store a document that this refuses, such as the number 1e999."""
    try:
        return _decode(text)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InvalidInput(f"The stored {field} cannot be read: {error}.") from None
