"""The values in a table's cells. Each front end draws them in its own way.

A cell may also be a plain string or number, a datetime, None, or a list of cells to show in a row.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from towpath.model import sealed, words

if TYPE_CHECKING:
    from towpath.model.records import QueueInfo


@dataclass(frozen=True)
class Link:
    """A page of the dashboard."""

    path: str
    query: Mapping[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class Text:
    text: str
    style: Literal["name", "id", "faint", "wrap", "code", "error", "badge"] = "name"
    link: Link | None = None


@dataclass(frozen=True)
class Count:
    number: int
    link: Link | None = None
    tone: Literal["", "warn", "bad"] = ""
    more: bool = False  # counting stopped at this number


@dataclass(frozen=True)
class Slots:
    running: float
    deferred: float
    cap: int


@dataclass(frozen=True)
class Folded:
    """A long text, of which only the summary shows at first."""

    summary: str
    text: str


@dataclass(frozen=True)
class Button:
    """Posts an action's arguments. A terminal shows no buttons."""

    label: str
    action: str
    of: str  # names the row, for a screen reader
    arguments: Mapping[str, object]
    once: bool = False  # doing it twice would do harm, so a double click counts as one
    asks: bool = False  # it leads to a page that confirms it
    danger: bool = False


@dataclass(frozen=True)
class Entry:
    """A small form, which posts one typed value beside an action's other arguments."""

    what: str
    action: str
    name: str
    example: str
    arguments: Mapping[str, object]
    clearable: bool


@dataclass(frozen=True)
class Shortcut:
    """A button that only leads to a form on another page."""

    label: str
    of: str
    link: Link
    anchor: str


def job(id: int | None) -> Text | None:
    return Text(str(id), "id", Link(f"/jobs/{id}")) if id else None


def lane(queue: str, key: str | None) -> Text | None:
    return Text(key, link=Link("/lane", {"queue": queue, "lane": key})) if key else None


def queue(name: str) -> Text:
    return Text(name, link=Link("/", {"queue": name}))


def quota(name: str) -> Text:
    return Text(name, link=Link("/quota", {"name": name}))


def document(start: str) -> Text:
    """The start of some JSON."""
    return Text("sealed", "badge") if sealed.is_unopened(start) else Text(start[:200], "code")


def limits(queue: "QueueInfo") -> str | None:
    parts = [f"{queue.global_concurrency:,} at once"] if queue.global_concurrency else []
    if queue.rate:
        parts.append(words.rate(queue.rate))
    return ", ".join(parts) or None


def badges(**states: object) -> list[Text]:
    """One for each state that holds."""
    return [Text(name.replace("_", " "), "badge") for name, holds in states.items() if holds]


def wait(seconds: float | None) -> str | None:
    return words.duration(seconds) if seconds else None
