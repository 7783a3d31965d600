"""Reading and writing a job's journal; sql/waits/journal.sql is the other end."""

from collections.abc import Sequence
from datetime import datetime
from typing import Literal

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import astuple

from towpath.model.options import Stored
from towpath.model.records import Enqueued
from towpath.storage.calls import produce
from towpath.storage.calls.operation import Operation, decoder, operation, query, reading
from towpath.storage.calls.wire import Fence, JobSpec

Status = Literal["open", "ok", "failed", "timed_out", "unknown"]
Key = tuple[str, str, int]  # an entry's kind, name and occurrence


class Undo(Struct, omit_defaults=True, gc=False):
    """The job that undoes a step. It is empty for a step that is only beginning."""

    options: Stored | None = None
    payload: str | None = None


class Entry(Struct, array_like=True, eq=False, gc=False):
    """The nth call of a name. migrations/0003_journal.sql explains the fields."""

    kind: str
    name: str
    occurrence: int = 1
    status: Status = "open"
    value: str | None = None  # JSON; None until it has been read, in a large journal
    turn: int | None = None
    given: bool = False
    final: bool = False
    cancelled_after: int | None = None
    cancelled_at: float | None = None
    within: str | None = None
    undo: Undo | None = None  # until it has been sent
    took: float | None = None

    @property
    def key(self) -> Key:
        return self.kind, self.name, self.occurrence


class Write(Struct, omit_defaults=True, gc=False):
    """An entry's marks, and with a status its outcome too."""

    kind: str
    name: str
    occurrence: int
    given: bool = False
    final: bool = False
    cancelled_after: int | None = None
    cancelled_at: float | None = None
    within: str | None = None
    undo: Undo | None = None
    took: float | None = None
    status: Status | None = None
    turn: int | None = None
    run: int = 0  # its run's place in the call, from 1


class Emitted(Struct, omit_defaults=True, gc=False):
    number: int
    step: str | None
    value: str | None = None  # None makes the step's earlier output void
    digest: int | None = None
    size: int = 0
    run: int = 0


class PastOutput(Struct):
    """What earlier runs have emitted."""

    last: int = 0
    size: int = 0
    steps: set[str] = set()  # those with output that is not void
    # Of the values from outside steps that this run will come to again. A sealed one comes whole.
    digests: list[int | str] = []
    opening: list[int | str] = []  # the same from before its first checkpoint, if it has made one


class Ask(Struct, omit_defaults=True):
    """Begins a join, a wait for an event or a sleep."""

    kind: str
    name: str
    occurrence: int = 0
    delay: float | None = None
    due_at: datetime | None = None
    fail_fast: bool = False
    allow_failures: bool = False


class Waits(Struct):
    turn: int | None  # the first to give to those that are over; None to read the whole journal
    looks: bool = True
    asks: list[Ask] = []
    left: list[Key] = []


class Record(Struct, gc=False):
    """All that one run has to tell its journal in one round trip."""

    fence: Fence
    writes: list[Write]
    values: list[str]  # one for each write, empty where it has none
    waits: Waits | None = None
    output: Sequence[Emitted] = ()


class Recorded(Struct):
    fate: str = "stored"  # or "refused" for a run that was fenced, or "busy" to be sent again
    entries: list[Entry] = []
    # When the whole journal is read: the waits that have no answer, and the joins that are closed.
    open: list[Key] = []
    joined: list[str] = []
    output: PastOutput | None = None


class _Run(Struct, omit_defaults=True, gc=False):
    job_id: int
    token: int
    worker_id: int
    waits: Waits | None = None


class _Reply(Struct):
    fates: list[str]
    answers: list[Recorded]  # of the runs that had waits and were stored


_STORED = Recorded()


def record(records: list[Record]) -> Operation[list[Recorded]]:
    runs, writes, values, output = [], [], [], []
    for place, each in enumerate(records, 1):
        runs.append(_Run(each.fence.job_id, each.fence.token, each.fence.worker_id, each.waits))
        for write in each.writes:
            write.run = place
        writes += each.writes
        values += each.values
        for emitted in each.output:
            emitted.run = place
            output.append(emitted)

    def shared_out(data: bytes) -> list[Recorded]:
        reply = reading(_Reply)(data)
        answers = iter(reply.answers)
        return [
            Recorded(fate) if fate != "stored" else next(answers) if each.waits else _STORED
            for each, fate in zip(records, reply.fates, strict=True)
        ]

    return operation(
        "record_v1",
        msgspec.json.encode(runs),
        msgspec.json.encode(writes) if writes else None,
        "\x1e".join(values),
        msgspec.json.encode(output) if output else None,
        reply=shared_out,
        repeatable=True,
    )


def read_values(job_id: int, keys: list[Key]) -> Operation[list[str]]:
    """Those of the first few entries."""
    wanted = msgspec.json.encode(keys)
    return query("read_values_v1", job_id, wanted, reply=reading(list[str]))


def refuse_parked(fence: Fence, error: str) -> Operation[bool]:
    """Returns False if the run has not been reported by its worker yet."""
    return query("refuse_parked_v1", fence.job_id, fence.token, error, reply=reading(bool))


def before_pledge(fence: Fence, name: str, occurrence: int) -> Operation[tuple[bool, bool]]:
    """Whether a caller's transaction can see the run, and whether it has that step already."""
    return query(
        "before_pledge_v1", *astuple(fence), name, occurrence, reply=decoder(tuple[bool, bool])
    )


def pledge_step(fence: Fence, write: Write, value: str) -> Operation[str]:
    """Stores the step when a caller's transaction commits. Returns that transaction's id."""
    write.run = 1
    entry = msgspec.json.encode([write])
    return operation("pledge_step_v1", *astuple(fence), entry, value, reply=reading(str))


def pledge_checkpoint(
    fence: Fence, cursor: str, group: str | None, specs: list[JobSpec]
) -> Operation[tuple[str, list[Enqueued]]]:
    return operation(
        "pledge_checkpoint_v1",
        *astuple(fence),
        cursor,
        group,
        *produce.batch(specs),
        produce.any_dependent(specs),
        reply=_pledged,
    )


def _pledged(data: bytes) -> tuple[str, list[Enqueued]]:
    transaction, added = decoder(tuple[str, Raw])(data)
    return transaction, produce.enqueued(bytes(added))


def open_transactions(ids: list[str]) -> Operation[list[str]]:
    return query("open_transactions_v1", ids, reply=reading(list[str]))
