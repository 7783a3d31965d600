"""The one filter by which jobs are listed, counted and changed, and its form for SQL."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from typing import Any, Literal, TypedDict

from towpath.errors import InvalidInput
from towpath.model import checks, codec, tracebacks
from towpath.model.records import STATUSES

_SEARCH_CHARACTERS = 500
_FIELDS_BYTES = 64 * 1024
# What no encoder of JSON writes as an escape, and so stands in a stored payload as it is.
_PLAIN = re.compile(r"[A-Za-z0-9 _.:@-]+")
_QUOTED = r'"(?:[^"\\]|\\.)*"'
_LONGEST_EXACT = 10**15  # a larger float is written with an exponent

Stored = dict[str, Any]  # `job_filter` in sql/operate/filter.sql


class Narrowing(TypedDict, total=False):
    """The fields of a filter beyond queue, type, status and lane. A call that reads takes None for
    any value, and one that changes jobs refuses it.
    """

    parent: int | None
    """The children of this job."""
    worker: int | None
    """Those that this worker runs or has run."""
    dedup: str | None
    since: datetime | None
    """Enqueued at or after this instant."""
    until: datetime | None
    """Enqueued before this instant."""
    payload: Mapping[str, Any] | None
    """Those whose payload contains these fields, at any depth. A list must be equal."""
    headers: Mapping[str, str] | None
    """Those that have these headers."""
    search: str | None
    """Text anywhere in the payload, the lane or the last error, in any letter case."""


class DlqFilter(Narrowing, total=False):
    """Which jobs in the DLQ a call is about."""

    queue: str | None
    type: str | None
    lane: str | None
    error: str | None
    """Those in the DLQ with this exception's class name, or this first line."""


class JobFilter(DlqFilter, total=False):
    """Which jobs a call is about. A job must match every field that is given."""

    status: Literal["pending", "processing", "retrying", "completed", "dlq", "cancelled"] | None


FIELDS = (
    *("queue", "type", "status", "lane", "error", "search", "payload"),
    *("headers", "parent", "worker", "dedup", "since", "until"),
)


def stored(given: Mapping[str, Any]) -> Stored:
    """Checks a filter. An empty value is refused, since it would match more than was meant."""
    checks.known_options(given, FIELDS)
    only: Stored = {}
    for field, value in given.items():
        if value is None:
            continue
        if field == "status":
            checks.choice("status", value, STATUSES)
            only["statuses"] = [checks.text(value)]
        elif field == "error" and isinstance(value, str):
            # A first line is kept to 200 characters, which can be more bytes than a name has.
            only[field] = tracebacks.storable(value)[:200]
        elif field in ("parent", "worker"):
            only[field] = checks.integer(field, value, 1, 2**63 - 1)
        elif field in ("since", "until"):
            only[field] = checks.instant(field, value)
        elif field == "payload":
            only |= _containing(value)
        elif field == "headers":
            only[field] = _headers(value)
        elif field == "search":
            only |= _mentioning(value)
        else:
            only[field] = checks.name(field, value)
    if "error" in only and only.setdefault("statuses", ["dlq"]) != ["dlq"]:
        raise InvalidInput("error matches only jobs in the DLQ. For any other, use search.")
    return only


def _headers(given: object) -> str:
    if not (
        isinstance(given, Mapping) and given and all(isinstance(v, str) for v in given.values())
    ):
        checks.refuse(
            "headers", 'some of them, with text as values, as in {"customer": "7"}', given
        )
    return codec.encode("headers", dict(given), _FIELDS_BYTES)


def read_headers(pairs: Iterable[str]) -> dict[str, Any]:
    """A `headers` filter as people type it: each pair is `customer=7`, or a JSON object."""
    headers: dict[str, Any] = {}
    for pair in (pair for text in pairs for pair in _split_pairs(text.strip())):
        name, equals, value = pair.partition("=")
        found = _json_or_text(pair) if pair.startswith("{") else {name.strip(): value.strip()}
        if not isinstance(found, dict) or not (equals or pair.startswith("{")):
            checks.refuse("headers", "a name and its value, as in customer=7", pair)
        _merge(headers, found, "headers")
    return headers


def _containing(fields: object) -> Stored:
    if not isinstance(fields, Mapping) or not fields:
        checks.refuse("payload", 'some of its fields, as in {"order_id": 1234}', fields)
    text = codec.encode("payload", dict(fields), _FIELDS_BYTES)
    values = _longest_plain(_literals(json.loads(text)))
    return {"payload": text, "payload_hint": values or _longest_plain(fields)}


def _literals(value: object) -> Iterator[str]:
    """The strings and whole numbers in a document."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _literals(item)
    elif isinstance(value, str) or (type(value) is int and abs(value) < _LONGEST_EXACT):
        yield str(value)


def _longest_plain(texts: Iterable[str]) -> str:
    return max((run for text in texts for run in _PLAIN.findall(text)), key=len, default="")


def _mentioning(search: object) -> Stored:
    """The database folds only the letters of its own locale, so the cases are spelled out here."""
    if not isinstance(search, str) or not 0 < len(text := search.strip()) <= _SEARCH_CHARACTERS:
        checks.refuse("search", f"text of 1 to {_SEARCH_CHARACTERS} characters", search)
    # A piece of JSON is copied from a page with spaces that the stored text need not have.
    pieces = re.split(r"\s*([][{}:,])\s*", text) if '"' in text else [text]
    pattern = r"\s*".join(
        "".join(f"(?:{'|'.join(_spellings(character))})" for character in piece)
        for piece in pieces
        if piece
    )
    return {"search": pattern, "search_hint": _longest_plain(pieces).lower()}


def _spellings(character: str) -> Iterator[str]:
    """Patterns for a character in each letter case, as it stands and as JSON may escape it."""
    upper = character.upper()
    cases = {character, character.lower(), upper, upper.lower() if len(upper) == 1 else upper}
    for form in sorted(cases | ({"ς"} if upper == "Σ" else set())):
        if tracebacks.storable(form) == form:
            yield "".join(f"\\U{ord(each):08x}" for each in form)
        if len(form) == 1 and not _PLAIN.match(form):
            units = form.encode("utf-16-be", "surrogatepass").hex(" ", 2).split()
            yield "".join(r"\\u" + "".join(f"[{d}{d.upper()}]" for d in unit) for unit in units)
            if short := dict(zip('"\\/\b\f\n\r\t', '"\\/bfnrt', strict=True)).get(form):
                yield rf"\\\U{ord(short):08x}"


def read_fields(pairs: Iterable[str]) -> dict[str, Any]:
    """A `payload` filter as people type it: each pair is `order_id=1234`, or `customer.name=Ada`
    for a field inside another, or a JSON object, with or without its braces. A value that is not
    JSON is a string. Several pairs may stand in one text.
    """
    fields: dict[str, Any] = {}
    for pair in (pair for text in pairs for pair in _split_pairs(text.strip())):
        path, equals, text = pair.partition("=")
        if pair.startswith("{"):
            found = _json_or_text(pair)
        elif equals and all(names := path.strip().split(".")):
            found = _json_or_text(text.strip())
            for name in reversed(names):
                found = {name: found}
        else:
            found = None
        if not isinstance(found, dict):
            rule = 'a field and its value, as in order_id=1234 or {"order_id": 1234}'
            checks.refuse("payload", rule, pair)
        _merge(fields, found)
    return fields


def _split_pairs(text: str) -> list[str]:
    """At each space that a name and `=` follow, unless it is inside quotes."""
    if re.match(rf"{_QUOTED}\s*:", text):
        return ["{" + text.rstrip(",") + "}"]
    starts = re.finditer(rf"{_QUOTED}|\s([\w.-]+=)", text)
    cuts = [0, *(found.start(1) for found in starts if found[1] and "=" in text[: found.start()])]
    return [text[start:end].strip() for start, end in zip(cuts, [*cuts[1:], None], strict=True)]


def _json_or_text(text: str) -> Any:
    try:
        return codec.decode("payload", text)
    except (InvalidInput, UnicodeError):
        return text


def _merge(fields: dict[str, Any], more: dict[str, Any], what: str = "payload") -> None:
    for name, value in more.items():
        if isinstance(value, dict) and isinstance(fields.get(name), dict):
            _merge(fields[name], value)
        elif fields.setdefault(name, value) != value:
            raise InvalidInput(f"{what} gives {checks.show(name)} two values. No job has both.")


def why_none(given: Mapping[str, Any], search: str) -> str | None:
    """A likely reason why a filter matched nothing. `search` is what that field is called."""
    for field in ("queue", "type", "lane", "error", "dedup"):
        if isinstance(value := given.get(field), str) and value != value.strip():
            return f"The {field} {value!r} starts or ends with a space."
    if numbers := [(k, v) for k, v in given.get("payload", {}).items() if type(v) is int]:
        name, number = numbers[0]
        return f'{name} was read as a number. For a string, write {name}="{number}".'
    if "=" in given.get("search", ""):
        return f"{search} looks for text. For a field's value, filter by the payload instead."
    if "lane" in given or "error" in given:
        return f"A lane or an error must match exactly. For a part of one, use {search}."
    return None
