"""Numbers, durations, rates and times as people type them, and as towpath prints them (words.py).

Each reader raises ValueError.
"""

import re
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from towpath.model.options import Rate

_SPELLINGS = {
    0.001: "ms millisecond milliseconds",
    1: "s sec secs second seconds",
    60: "m min mins minute minutes",
    3600: "h hr hrs hour hours",
    86400: "d day days",
}
_UNITS = {word: seconds for seconds, words in _SPELLINGS.items() for word in words.split()}
# A comma only parts thousands, so that "1,5" is refused rather than read as 15.
_WHOLE = r"(?:\d{1,3}(?:,\d{3})+|\d+)"
_NUMBER = rf"(?:{_WHOLE}(?:\.\d*)?|\.\d+)"
_PART = rf"({_NUMBER})\s*([a-z]+)\s*"


def integer(text: str) -> int:
    if not re.fullmatch(rf"[+-]?{_WHOLE}", text):
        raise ValueError
    return int(text.replace(",", ""))


def duration(text: str) -> float:
    """Seconds, or parts with units, as in "500ms" or "1 h 30 min"."""
    sign, text = (-1, text[1:]) if text.startswith("-") else (1, text)
    if re.fullmatch(_NUMBER, text):
        text += "s"
    # "5M" could be months, so only a unit's longer spellings may have capitals.
    text = re.sub(r"[A-Za-z]{3,}", lambda word: word[0].lower(), text)
    parts = re.findall(_PART, text) if re.fullmatch(f"(?:{_PART})+", text) else []
    if not parts or any(unit not in _UNITS for _, unit in parts):
        raise ValueError
    return sign * sum(float(number.replace(",", "")) * _UNITS[unit] for number, unit in parts)


def rate(text: str) -> "Rate":
    """As in "10/s", "100/5m", "40,000 per minute" or "3 in 1 s"."""
    from towpath.model.options import Rate

    limit, per = map(str.strip, re.split(r"/|\s(?:per|in)\s", text))
    return Rate(integer(limit), duration(f"1{per}" if per.isalpha() else per))


def instant(text: str, *, in_utc: bool = False) -> datetime:
    """ISO 8601, or as towpath shows a time in UTC. It needs its zone, unless `in_utc`."""
    moment = datetime.fromisoformat(re.sub(r" UTC$", "Z", text))
    if (moment.utcoffset() is None and not in_utc) or not 1 < moment.year < 9999:
        raise ValueError
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def moment(text: str, now: datetime, *, ahead: bool = False, in_utc: bool = False) -> datetime:
    """An instant, "now", "2 h ago", "in 2 h", or "2 h", which is before `now` unless `ahead`."""
    if text.lower() in ("now", "just now"):
        return now
    if not (found := re.fullmatch(r"(in )?([\d.][\d., a-z]*?[a-z])( ago)?", text)):
        return instant(text, in_utc=in_utc)
    if found[1] and found[3]:
        raise ValueError
    is_ahead = found[1] or (ahead and not found[3])
    try:
        return now + timedelta(seconds=duration(found[2])) * (1 if is_ahead else -1)
    except OverflowError:
        raise ValueError from None
