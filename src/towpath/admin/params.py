"""The parameters of views and actions, and reading their values from what an operator typed.

Ranges are not checked here. The queue does that, as for any other caller.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from towpath.errors import InvalidInput
from towpath.model import typed


class BadField(InvalidInput):
    """Names the field that was refused, so that a form can show the cause beside it."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field


@contextlib.contextmanager
def reading(field: str) -> Iterator[None]:
    try:
        yield
    except InvalidInput as error:
        raise BadField(field, str(error)) from None


@dataclass(frozen=True)
class Kind:
    name: str  # as --help shows it
    wanted: str  # completes "... is not"
    read: Callable[[str], object]  # raises ValueError

    def or_none(self) -> "Kind":
        """The word `none` then clears a setting."""
        return Kind(
            f"{self.name}|none",
            f"{self.wanted}, or none",
            lambda text: None if text.lower() == "none" else self.read(text),
        )


@dataclass(frozen=True)
class Param:
    """A flag or an argument of a command, and a field of an address or a form.

    One that the operator leaves out is not passed on, so the function's own default applies.
    """

    name: str
    help: str = ""
    kind: Kind | None = None  # None is text, which is taken exactly as it is given
    positional: bool = False
    required: bool = False
    many: bool = False
    metavar: str | None = None
    choices: Sequence[str] = ()


def _limit(text: str) -> tuple[str, object]:
    unit, _, rate = text.rpartition("=")
    if not unit:
        raise ValueError
    return unit.strip(), RATE.or_none().read(rate.strip())


def _switch(text: str) -> bool:
    return bool(("no", "yes").index(text))


INTEGER = Kind("integer", "a whole number", typed.integer)
SWITCH = Kind("yes|no", "yes or no", _switch)
DURATION = Kind("duration", "a duration, such as 30 (seconds), 500ms, 5m, 2h or 1d", typed.duration)
RATE = Kind("rate", "a rate of at least one start in a span, such as 10/s or 100/5m", typed.rate)
LIMIT = Kind("unit=rate", "a unit and its rate, such as tokens=500/min or tokens=none", _limit)
INSTANT = Kind("time", "a time with its zone, such as 2030-01-31T09:00:00Z", typed.instant)
AGO = Kind(
    "time|ago",
    f"{INSTANT.wanted}, or how long ago, such as 2h",
    lambda text: typed.moment(text, datetime.now(UTC)),
)
AHEAD = Kind(
    "time|delay",
    f"{INSTANT.wanted}, or a delay, such as 2h, or now",
    lambda text: typed.moment(text, datetime.now(UTC), ahead=True),
)

QUEUE = Param("queue", "Only of this queue.", metavar="NAME")
