"""The shapes of what goes to and from the SQL functions, where users do not see them.

A later release may add fields and values to a reply, so none of these refuses what it does not
know.
"""

from datetime import datetime
from typing import Literal

from msgspec import Raw, Struct

from towpath.model.options import Stored
from towpath.model.records import Status


class JobSpec(Struct, gc=False):
    """One job for _enqueue, which fills in the options that are left out."""

    options: Stored
    payload: str  # JSON text


class Added(Struct):
    ids: list[int] = []
    duplicates: set[int] = set()
    refusal: str | None = None


class Fence(Struct, frozen=True):
    """What proves that a write comes from the run that holds the lease."""

    job_id: int
    token: int
    worker_id: int


class Claimed(Struct, array_like=True, gc=False):
    """A job as a claim describes it. Instants are epoch seconds, and documents are JSON text."""

    id: int
    queue: str
    type: str
    payload: str | None  # None if the body is bulky, and has to be fetched
    enqueued_at: float
    max_attempts: int  # 0 if its producer gave none
    waited: float
    scheduled_for: float | None = None
    attempts: int = 0
    deferrals: int = 0
    crashes: int = 0
    timeout: float | None = None
    lease_duration: float | None = None
    cursor: str | None = None
    headers: str | None = None
    hooks_behind: list[str] | None = None
    runs: int = 0
    on_crash: str | None = None


OutcomeKind = Literal[
    "completed",
    "failed",
    "timed_out",
    "fatal",
    "deferred",
    "parked",
    "released",
    "cancelled",
    "unhandled",
]


class Outcome(Struct, omit_defaults=True, gc=False):
    """How a run went; sql/outcomes.sql says what becomes of each kind."""

    id: int
    token: int
    outcome: OutcomeKind
    result: str | None = None
    delay: float | None = None
    until: datetime | None = None
    error: str | None = None
    traceback: str | None = None
    cursor: str | None = None


# The database's answer to an outcome: the job's new status, or "refused" for a run that had lost
# its lease, or "busy" to send it again.
Fate = str


class NextUp(Struct, array_like=True, gc=False):
    """What a queue has next."""

    queue: str
    rank: int | None  # of the best job that could start now
    due_in: float | None  # until a fetch should look at it again


# A worker's floors, which it passes back without reading them; see sql/work/floors.sql.
Bookmark = dict[str, Raw]


class Exchanged(Struct):
    refused: list[int] | None  # places, from 1, among the completed runs
    fates: list[Fate] | None  # one for each of the other outcomes
    token: int | None
    jobs: list[Claimed] | None
    ranks: dict[str, list[int]] | None
    more: bool
    backlogs: list[str]  # queues whose many signals were left unread
    due_in: float | None
    many_queues: bool  # too many to look at them all, so the worker should use a selector
    committing: bool  # jobs may be about to appear with no notification of their own
    upcoming: list[NextUp] | None  # with a selector: for the named queues that have work


class Renewed(Struct):
    lost: list[int]
    cancelled: list[int]


class Declared(Struct, frozen=True, omit_defaults=True):
    """A type's defaults in a worker's program, for a job whose producer gave none."""

    max_attempts: int = 3
    timeout: float | None = None
    on_failure: Stored | None = None
    on_crash: str | None = None


class WorkerSpec(Struct):
    host: str
    pid: int
    queues: list[str] | None
    types: list[str]
    schedules: list[str]
    concurrency: int
    global_concurrency: int | None
    lease: float
    declared: dict[str, Declared] = {}
    has_cipher: bool = False


class Recovered(Struct):
    id: int
    type: str
    worker_id: int
    status: Status


class Acquired(Struct):
    token: int | None
    cooling_for: float | None
