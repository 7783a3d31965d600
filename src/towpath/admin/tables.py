"""What a table is, and the tables about jobs. Those that are views of their own are in views.py."""

import json
import re
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

from towpath.admin import cells
from towpath.admin.cells import Button, Count, Link, Shortcut, Text
from towpath.model import words

if TYPE_CHECKING:
    from towpath.model.family import StepRow
    from towpath.model.records import DlqGroup, JobInfo, Message

Row = TypeVar("Row")


@dataclass(frozen=True)
class Column(Generic[Row]):
    title: str
    cell: Callable[[Row], object]
    layout: Literal["", "number", "wrap", "rest"] = ""  # "rest" takes the width that is left
    wide: bool = False  # a terminal has no room for it


@dataclass(frozen=True)
class Table(Generic[Row]):
    noun: str  # for one row
    key: Callable[[Row], Sequence[object]]  # tells a row from the others, across refreshes
    columns: Sequence[Column[Row]]
    buttons: Callable[[Row], Sequence[object]] | None = None
    rows: Callable[[Any], Iterable[Row]] = lambda item: [item]  # an item may take several
    heading: int = 0  # the column that names a row

    def rows_of(self, items: Iterable[Any]) -> list[Row]:
        return [row for item in items for row in self.rows(item)]


def _when(job: "JobInfo") -> object:
    if job.waiting_for:
        return [Text("waits for", "faint"), Text(job.waiting_for, "wrap")]
    word = "ended" if job.ended_at else "due" if job.due_at else "started"
    return [Text(word, "faint"), job.ended_at or job.due_at or job.started_at]


def _error_or_payload(job: "JobInfo") -> Text:
    if job.last_error and job.status in ("retrying", "dlq", "cancelled"):
        return Text(job.last_error, "error")
    return cells.document(job.payload or "(large)")


def _dlq_buttons(job: "JobInfo", dead_ends: Container[int] = ()) -> list[object]:
    # They carry the status that the page shows, so they cannot act on a job that has changed since.
    path, of, shown = f"jobs/{job.id}", f"job {job.id}", {"status": job.status}
    return [
        Shortcut("Repair", of, Link(f"/{path}"), "why")
        if job.id in dead_ends
        else Button("Replay", f"{path}/replay", of, shown, once=True),
        Button("Purge", f"{path}/purge", of, shown, once=True, asks=True, danger=True),
    ]


_ID: "Column[JobInfo]" = Column("Id", lambda job: cells.job(job.id))
_QUEUE: "Column[JobInfo]" = Column("Queue", lambda job: Text(job.queue))
_TYPE: "Column[JobInfo]" = Column("Type", lambda job: Text(job.type))
_LANE: "Column[JobInfo]" = Column("Lane", lambda job: cells.lane(job.queue, job.lane))
_PRIORITY: "Column[JobInfo]" = Column("Priority", lambda job: job.priority, "number")
JOBS: "Table[JobInfo]" = Table(
    "job",
    lambda job: [job.id],
    [
        _ID,
        _QUEUE,
        _TYPE,
        Column("Status", lambda job: Text(job.status, "badge")),
        _LANE,
        _PRIORITY,
        Column("Attempts", lambda job: f"{job.attempts} of {job.max_attempts}", "number"),
        Column("When", _when),
        Column("Last error, or payload", _error_or_payload, "rest", wide=True),
    ],
)
HOLDERS = replace(JOBS, noun="holder")
DLQ: "Table[JobInfo]" = Table(
    "job",
    lambda job: [job.id],
    [
        _ID,
        _QUEUE,
        _TYPE,
        _LANE,
        _PRIORITY,
        Column("Error", lambda job: Text(job.last_error or "", "error"), "rest"),
        Column("Ended", lambda job: job.ended_at),
    ],
    _dlq_buttons,
)


def dlq(dead_ends: Container[int]) -> "Table[JobInfo]":
    """It offers no replay for those jobs."""
    return replace(DLQ, buttons=lambda job: _dlq_buttons(job, dead_ends))


@dataclass(frozen=True)
class _GroupRow:
    """A group of dead jobs, or one of the commonest messages in it."""

    group: "DlqGroup"
    part: "DlqGroup | Message"

    @property
    def only(self) -> dict[str, str]:
        return {"queue": self.group.queue, "type": self.group.type, "error": self.part.error}

    @property
    def is_whole(self) -> bool:
        return self.part is self.group

    def buttons(self) -> list[Button]:
        of = f"group {self.group.type}, {self.part.error}"
        return [
            Button("Replay", "dlq/replay", of, self.only, asks=True),
            Button("Purge", "dlq/purge", of, self.only, asks=True, danger=True),
        ]


DLQ_GROUPS: Table[_GroupRow] = Table(
    "group",
    lambda row: list(row.only.values()),
    [
        Column("Jobs", lambda row: Count(row.part.jobs), "number"),
        Column(
            "Type", lambda row: Text(row.group.type) if row.is_whole else Text("of those", "faint")
        ),
        Column("Queue", lambda row: Text(row.group.queue) if row.is_whole else ""),
        Column(
            "Error",
            lambda row: Text(row.part.error or "(none)", "error", Link("/dlq", row.only)),
            "rest",
        ),
        Column("Latest", lambda row: row.part.last_at),
    ],
    _GroupRow.buttons,
    rows=lambda group: [_GroupRow(group, part) for part in (group, *group.commonest)],
    heading=1,
)


def _state(step: "StepRow") -> object:
    if step.undo_id:
        return [Text("undone", "badge"), Text("by job", "faint"), cells.job(step.undo_id)]
    if step.status in ("failed", "cancelled", "timed_out"):
        return Text(step.status.replace("_", " "), "badge")
    if step.kind in ("join", "after"):
        return "joined" if step.ended_at else "waiting"
    if step.kind == "step" and step.status in ("open", "unknown"):
        return "begun" if step.status == "open" else Text("cut off, with an unknown effect", "wrap")
    if step.kind == "step":
        return "stored"
    if step.kind == "event" and step.value is not None:
        return "sent"
    if step.ended_at:
        return "over"
    word = {"event": "waiting", "sleep": "sleeping"}.get(step.kind, "in line")
    return [word, Text("until", "faint"), step.due_at] if step.due_at else word


def _took(step: "StepRow") -> str | None:
    if step.ended_at is None:
        return None
    return words.duration((step.ended_at - step.began_at).total_seconds())


def _outcome(step: "StepRow") -> object:
    if step.kind in ("join", "after"):
        said = f"{step.completed:,} of {words.counted(step.jobs, 'job')} completed"
        failed = step.dlq + step.cancelled
        return f"{said}, {failed:,} did not" if failed else said
    # A stored exception begins with its first line, but may have been cut short of being JSON.
    if step.status == "failed" and (error := re.match(_STORED_ERROR, step.value or "")):
        return Text(json.loads(f'"{error[1]}"'), "error")
    return cells.document(step.value or "")


_STORED_ERROR = r'\{"error":"((?:[^"\\]|\\[^u]|\\u[0-9a-fA-F]{4})*)'
STEPS: "Table[StepRow]" = Table(
    "step",
    lambda step: [step.kind, step.name, step.occurrence],
    [
        Column("Step", lambda step: Text(step.name or "(dependencies)")),
        Column("Kind", lambda step: step.kind),
        Column("State", _state),
        Column("Began", lambda step: step.began_at),
        Column("Took", _took, "number"),
        Column("Value", _outcome, "rest"),
    ],
)


def steps(job: "JobInfo") -> "Table[StepRow]":
    """A job that has ended can be rerun from each step or wait that it came to."""

    def buttons(step: "StepRow") -> list[Button]:
        is_unread = step.kind == "event" and not step.ended_at
        if step.kind not in ("step", "join", "event", "sleep") or is_unread:
            return []
        path, arguments = (
            f"jobs/{job.id}/rerun",
            {"from_step": step.name, "rerun_as": job.rerun_as or 0},
        )
        return [Button("Rerun from here", path, step.name, arguments, asks=True)]

    return replace(STEPS, buttons=buttons) if job.ended_at else STEPS
