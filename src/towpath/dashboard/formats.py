"""Values as people read them."""

import json
import re
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from markupsafe import Markup

from towpath.model.words import counted, duration, number, rate, spend

DOCUMENT_CHARACTERS = 20_000

# Control characters, those that reorder or hide text, and surrogates, which UTF-8 cannot carry.
_UNSEEN = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2066-\u2069\ufeff"
    r"\ud800-\udfff]"
)


def visible(value: object) -> object:
    """Every value that a template prints passes through here, and is then escaped."""
    if isinstance(value, str) and not isinstance(value, Markup):
        return _UNSEEN.sub(lambda found: f"\\u{ord(found[0]):04x}", value)
    return value


def whole_number(text: str) -> int | None:
    return int(text) if re.fullmatch(r"[0-9]{1,18}", text) else None


def instant(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"


def relative(moment: datetime, now: datetime) -> str:
    seconds = round((moment - now).total_seconds())
    if seconds == 0:
        return "just now"
    return f"in {duration(seconds)}" if seconds > 0 else f"{duration(-seconds)} ago"


def cut(text: str, most: int) -> str:
    """Keeps both ends, since a traceback says the most in its last lines."""
    if len(text) <= most:
        return text
    half = most // 2
    return f"{text[:half]}\n[… {len(text) - 2 * half:,} characters cut …]\n{text[-half:]}"


def document(value: object) -> tuple[str, bool]:
    """Indented JSON, and whether it was cut. Encoding stops there, however large the value."""
    text = ""
    for chunk in json.JSONEncoder(indent=2, ensure_ascii=False, default=str).iterencode(value):
        text += chunk[: DOCUMENT_CHARACTERS + 1]
        if len(text) > DOCUMENT_CHARACTERS:
            return text[:DOCUMENT_CHARACTERS], True
    return text, False


FILTERS: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (
        number,
        spend,
        counted,
        duration,
        instant,
        relative,
        rate,
        cut,
        document,
    )
}
