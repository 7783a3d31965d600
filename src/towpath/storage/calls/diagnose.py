"""The facts behind `explain` and `doctor`, as the files of sql/read gather them."""

from msgspec import Struct

from towpath.model import checks
from towpath.model.quota import QuotaInfo
from towpath.model.records import LaneInfo, Status
from towpath.storage.calls.operation import Operation, query, reading

COUNT_LIMIT = 10_000  # a count that reaches this was cut short
LINE_LIMIT = 1000  # the same for the line of a quota that holds work up
FLOOD = 1000  # unordered jobs
OLD_TRANSACTION = 60  # seconds


class SpentRate(Struct):
    limit: int
    per: float
    next_in: float


class Holder(Struct):
    id: int
    state: str  # scheduled, ready, running
    due_in: float | None
    retrying: bool
    waiting_for: str | None


class LaneFacts(Struct):
    key: str
    cap: int
    paused: bool
    paused_by: int | None
    spent_rate: SpentRate | None
    held: int
    holders: list[Holder]  # the first few
    ahead: int  # in line before this job
    first_in_line: int | None


class QueueFacts(Struct):
    name: str
    paused: bool
    cap: int | None
    spent_rate: SpentRate | None
    running: int
    workers: int
    slots: int  # of the workers that have this job's handler
    busy_slots: int


class WaitFacts(Struct):
    kind: str
    name: str
    due_in: float | None
    has_come: bool
    jobs: int  # of a join or an `after`
    left: int
    such_as: int | None
    ahead: int  # in the line of a quota or a lease
    is_too_large: bool  # for an operator's override
    quota: QuotaInfo | None


class JobFacts(Struct):
    id: int
    type: str
    status: Status
    state: str  # scheduled, waiting, ready, running, ended
    due_in: float | None
    deferred: bool
    debouncing: bool
    unhandled: bool
    is_held: bool
    follows: int | None  # the unfinished job that had its debounce key
    worker_id: int | None
    cancel_requested: bool
    expired: bool
    cause: str | None
    reason: str | None
    expires_in: float | None
    stays: str | None  # why its run has not parked
    waits: list[WaitFacts]
    queue: QueueFacts
    lane: LaneFacts | None


class QueueSigns(Struct):
    name: str
    served: bool
    cap: int | None
    flooding_type: str | None
    stalled_lanes: list[str]
    mixed_lanes: list[str]
    capped_families: list[str]
    unserved_types: list[str]


class VacuumBlocker(Struct):
    kind: str  # session, prepared, slot
    name: str
    seconds: float | None
    transactions: int


class PausedLane(Struct):
    queue: str
    lane: str
    job_id: int


class Deadlock(Struct):
    jobs: list[int]  # each waits for the next, and the last for the first
    queue: str
    lane: str


class OldWait(Struct):
    job_id: int
    name: str
    seconds: float


class Signs(Struct):
    queues: list[QueueSigns]
    blocker: VacuumBlocker | None
    paused_lanes: list[PausedLane]
    deadlock: Deadlock | None
    old_waits: list[OldWait]  # for events, with no timeout
    quotas: list[QuotaInfo]  # those that have a line


class Holdups(Struct):
    paused_lanes: list[LaneInfo]
    quotas: list[QuotaInfo]  # one may be there twice


def holdups(queue: str | None, seconds: float) -> Operation[Holdups]:
    return query("holdups_v1", queue, seconds, reply=reading(Holdups))


def job_facts(job_id: int) -> Operation[JobFacts]:
    return query("explain_v1", checks.job_id(job_id), COUNT_LIMIT, reply=reading(JobFacts))


def signs() -> Operation[Signs]:
    return query("doctor_v1", FLOOD, OLD_TRANSACTION, reply=reading(Signs))
