"""What the queue reports about a job's family and its steps."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any


@dataclass(frozen=True, slots=True)
class Family:
    """Counts of a job and its descendants, as far as they are kept. `failed` are retrying."""

    pending: int
    processing: int
    completed: int
    failed: int
    dlq: int
    cancelled: int
    spent: dict[str, dict[str, int | float]]
    """What they have spent together, by quota and unit."""

    @property
    def total(self) -> int:
        """How many jobs it has, the one at its top included."""
        ended = self.completed + self.dlq + self.cancelled
        return self.pending + self.processing + self.failed + ended


@dataclass(frozen=True, slots=True)
class StepInfo:
    """A step, a wait, or an event that the job has not asked for yet."""

    name: str
    kind: str
    """step, join, after, event, sleep, quota or lease."""
    status: str
    """open, ok, failed, cancelled or timed_out; or unknown, if an undoable step was cut off."""
    value: Any
    """A step's or an event's, in its JSON form."""
    error: str | None
    began_at: datetime
    ended_at: datetime | None
    """For a step, when its outcome was stored."""
    undo_id: int | None
    """The job that undoes it, once that is enqueued."""


@dataclass(frozen=True, slots=True)
class StepRow:
    """The same, with what an operator's table needs."""

    kind: str  # step, join, after, event, sleep, quota or lease
    name: str
    began_at: datetime
    ended_at: datetime | None
    due_at: datetime | None  # the end of a sleep, or an event's timeout
    awaited: bool
    status: str
    jobs: int  # of a join or an `after`, as are the next three
    completed: int
    dlq: int
    cancelled: int
    value: str | None  # the start of its JSON, or of a failed step's exception
    error: str | None = None  # of a join or an `after`
    undo_id: int | None = None
    occurrence: int = 1


@dataclass(frozen=True, slots=True)
class Steps:
    total: int
    steps: list[StepRow]  # the latest, oldest first

    def awaited_events(self) -> list[str]:
        return [step.name for step in self.steps if step.kind == "event" and step.awaited]
