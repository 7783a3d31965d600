"""Checks on single arguments. Each returns the value in the form that the rest of towpath uses."""

import difflib
import reprlib
from collections.abc import Collection, Iterable
from datetime import UTC, datetime, timedelta
from typing import NoReturn

from towpath.errors import InvalidInput

Duration = float | timedelta

NAME_BYTES = 512
SHORTEST_LEASE = 0.1
_INT_MAX = 2**31 - 1
_CENTURY = 36500 * 86400
_EPOCH_LIKE = 1e9  # 31 years as a duration, but the year 2001 as a timestamp

# The text itself, also of a subclass such as a member of an enum or Django's SafeString.
text = str.__str__

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 80


def show(value: object) -> str:
    """A short, printable form of a user's value, for a message."""
    try:
        return _brief.repr(value)
    except ValueError:  # an int with too many digits to print
        return f"a huge {type(value).__name__}"


def refuse(field: str, rule: str, value: object) -> NoReturn:
    raise InvalidInput(f"{field} must be {rule}, but it is {show(value)}.")


def name(field: str, value: object) -> str:
    if not isinstance(value, str) or not value:
        refuse(field, "a string that is not empty", value)
    try:
        size = len(value) if value.isascii() else len(value.encode())
    except UnicodeEncodeError:
        refuse(field, "valid Unicode, with no lone surrogate", value)
    if size > NAME_BYTES:
        refuse(field, f"at most {NAME_BYTES} bytes long (hash a longer one)", value)
    if "\0" in value:
        refuse(field, "free of NUL characters", value)
    return text(value)


def optional_name(field: str, value: object) -> str | None:
    return None if value is None else name(field, value)


def integer(field: str, value: object, lowest: int = -_INT_MAX, highest: int = _INT_MAX) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not lowest <= value <= highest:
        refuse(field, f"a whole number from {lowest:,} to {highest:,}", value)
    return int(value)


def job_id(value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not -(2**63) < value < 2**63:
        refuse("job_id", "a job's id, which is an int, or a JobKey", value)
    return value


def flag(field: str, value: object) -> bool:
    if not isinstance(value, bool):
        refuse(field, "True or False", value)
    return value


def choice(field: str, value: object, allowed: Collection[str]) -> None:
    if not isinstance(value, str) or value not in allowed:
        refuse(field, "one of " + ", ".join(map(repr, allowed)), value)


def seconds(duration: Duration) -> float:
    return duration.total_seconds() if isinstance(duration, timedelta) else float(duration)


def duration(field: str, value: object, shortest: float = 0) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float | timedelta):
        refuse(field, "a number of seconds or a timedelta", value)
    if not isinstance(value, timedelta) and value >= _EPOCH_LIKE:
        raise InvalidInput(
            f"{field} is {show(value)}, which looks like an epoch timestamp. A number is seconds "
            "from now; give an instant as an aware datetime."
        )
    count = value.total_seconds() if isinstance(value, timedelta) else value
    if not shortest <= count <= _CENTURY:  # NaN fails this too
        least = f"{shortest:g} seconds" if shortest else "zero"
        refuse(field, f"at least {least} (it cannot be negative) and at most 100 years", value)
    return float(count)


def positive_duration(field: str, value: object) -> float:
    return duration(field, value, shortest=0.001)


def instant(field: str, value: object) -> datetime:
    if not isinstance(value, datetime):
        refuse(field, "an aware datetime", value)
    if value.utcoffset() is None:
        raise InvalidInput(
            f"{field} is the naive datetime {value.isoformat()}, which names no one instant. Give "
            "it a time zone, as in datetime.now(UTC)."
        )
    if not 1970 <= value.year < 9999:
        refuse(field, "between the years 1970 and 9999", value)
    # Rebuilt, since the encoder does not take subclasses such as pendulum's.
    utc = value.astimezone(UTC)
    return datetime.combine(datetime.date(utc), datetime.timetz(utc), UTC)


def known_options(given: Iterable[str], known: Collection[str]) -> None:
    for option in given:
        if option not in known:
            close = difflib.get_close_matches(option, known, 1)
            advice = f"Did you mean {close[0]}?" if close else f"There are: {', '.join(known)}."
            raise InvalidInput(f"There is no option {show(option)}. {advice}")
