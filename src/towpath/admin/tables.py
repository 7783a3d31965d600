"""What a table is, and the tables about jobs. Those that are views of their own are in views.py."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

from towpath.admin import cells
from towpath.admin.cells import Button, Count, Link, Text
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
    return Text(job.payload or "(large)", "code")


def _dlq_buttons(job: "JobInfo") -> list[Button]:
    # They carry the status that the page shows, so they cannot act on a job that has changed since.
    path, of, shown = f"jobs/{job.id}", f"job {job.id}", {"status": job.status}
    return [
        Button("Replay", f"{path}/replay", of, shown, once=True),
        Button("Purge", f"{path}/purge", of, shown, once=True, asks=True, danger=True),
    ]


_ID: "Column[JobInfo]" = Column("Id", lambda job: cells.job(job.id))
_QUEUE: "Column[JobInfo]" = Column("Queue", lambda job: Text(job.queue))
_TYPE: "Column[JobInfo]" = Column("Type", lambda job: Text(job.type))
_LANE: "Column[JobInfo]" = Column("Lane", lambda job: cells.lane(job.queue, job.lane))
JOBS: "Table[JobInfo]" = Table(
    "job",
    lambda job: [job.id],
    [
        _ID,
        _QUEUE,
        _TYPE,
        Column("Status", lambda job: Text(job.status, "badge")),
        _LANE,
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
        Column("Error", lambda job: Text(job.last_error or "", "error"), "rest"),
        Column("Ended", lambda job: job.ended_at),
    ],
    _dlq_buttons,
)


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


def _state(step: "StepRow") -> str:
    if step.kind in ("join", "after"):
        said = f"{step.completed:,} of {words.counted(step.jobs, 'job')} completed"
        failed = step.dlq + step.cancelled
        return f"{said}, {failed:,} did not" if failed else said
    if step.undo_id:
        return f"undone by job {step.undo_id}"
    if step.kind == "step" and step.status in ("open", "unknown"):
        return "begun" if step.status == "open" else "cut off, with an unknown effect"
    if step.status in ("failed", "cancelled", "timed_out"):
        return step.status.replace("_", " ")
    if step.kind == "event":
        return "waiting" if step.value is None else "sent"
    if step.kind == "sleep":
        return "over" if step.ended_at else "sleeping"
    return "stored" if step.kind == "step" else "in line"


STEPS: "Table[StepRow]" = Table(
    "step",
    lambda step: [step.kind, step.name],
    [
        Column("Step", lambda step: Text(step.name or "(dependencies)")),
        Column("Kind", lambda step: step.kind),
        Column("State", _state),
        Column("When", lambda step: step.ended_at or step.due_at or step.began_at),
        Column("Value", lambda step: Text(step.value or "", "code"), "rest"),
    ],
)
