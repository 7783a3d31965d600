"""What the queue reports: plain, frozen records. Durations are in seconds."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from typing import TYPE_CHECKING, Any, Literal, TypeVar, get_args

from towpath.model.options import Rate

T = TypeVar("T")

_Status = Literal["pending", "processing", "retrying", "completed", "dlq", "cancelled"]
STATUSES: tuple[_Status, ...] = get_args(_Status)

if TYPE_CHECKING:
    Status = _Status
    RunOutcome = Literal[
        "completed", "failed", "timed_out", "deferred", "cancelled", "released", "crashed"
    ]
    StoredCatchUp = Literal["latest", "all", "none"]
else:
    # Replies are decoded by these types, and a later release may store values that are new here.
    Status = RunOutcome = StoredCatchUp = str


class Page(list[T]):
    """Part of a listing. While `next` is not None, pass it as `after=` to get more."""

    def __init__(self, items: Iterable[T] = (), next: str | None = None) -> None:
        super().__init__(items)
        self.next = next


@dataclass(frozen=True, slots=True)
class Enqueued:
    """For a duplicate, `created` is False and `id` is the existing job's."""

    id: int
    created: bool


@dataclass(frozen=True, slots=True)
class JobInfo:
    """A job as it is stored just now."""

    id: int
    queue: str
    type: str
    status: Status
    payload: Any
    result: Any
    cursor: Any
    progress: Any
    headers: Any
    priority: int
    lane: str | None
    """The key of its `Ordering`."""
    dedup: str | None
    attempts: int
    max_attempts: int
    deferrals: int
    enqueued_at: datetime
    scheduled_for: datetime
    """When it was first due. Retries do not change it."""
    due_at: datetime | None
    """When its next run is due, while it is pending or retrying."""
    started_at: datetime | None
    """When its current run began, or the run that completed it."""
    ended_at: datetime | None
    worker_id: int | None
    """The worker of that run."""
    last_error: str | None
    parent_id: int | None = None
    """The job whose `join` it was enqueued for."""
    waiting_for: str | None = None
    """In words, while it waits for other jobs, an event or a sleep's end."""
    expires_at: datetime | None = None
    spent: dict[str, dict[str, int | float]] = field(default_factory=dict)
    """What it has spent, by quota and unit."""
    undo_of: int | None = None
    """The job whose step it undoes."""
    rerun_of: int | None = None
    rerun_as: int | None = None
    """Its latest rerun."""


@dataclass(frozen=True, slots=True)
class Resealed:
    """Counts of stored documents and texts. An old key can go if none is `unopened`."""

    resealed: int
    unopened: int


@dataclass(frozen=True, slots=True)
class Update:
    """What `follow` gives. To go on from it later, pass its `number` as `after`."""

    number: int
    kind: Literal["output", "progress", "restarted", "ended"]
    value: Any
    """What was emitted, the job's progress, None for a restart, or the ended job's JobInfo."""
    step: str | None = None
    """The step that emitted it, or for a restart the one whose earlier output is void."""


@dataclass(frozen=True, slots=True)
class RunInfo:
    """One run of a job. The last 100 are kept, so a first `number` above 1 marks a cut."""

    number: int
    worker_id: int
    started_at: datetime
    ended_at: datetime | None
    outcome: RunOutcome | None
    """How the run ended, or None while it is still going."""
    error: str | None
    traceback: str | None


@dataclass(frozen=True, slots=True)
class Stats:
    """`failed` counts retrying jobs. `completed` and `cancelled` go on counting pruned ones."""

    pending: int
    processing: int
    completed: int
    failed: int
    dlq: int
    cancelled: int
    oldest_wait: float
    """The seconds for which the longest-waiting job has been due."""
    runnable: int = 0
    """The jobs that one more worker could start now. Counting stops at 1,000 for each queue."""


@dataclass(frozen=True, slots=True)
class QueueInfo:
    """A queue's counts, and the settings in force."""

    name: str
    stats: Stats
    paused: bool
    global_concurrency: int | None
    rate: Rate | None
    require_ordering: bool
    retention: float | None = None
    """Its own retention in seconds, if `set_queue` has given it one."""


@dataclass(frozen=True, slots=True)
class LaneInfo:
    """A lane's limits, and how many of its jobs hold or want a slot."""

    queue: str
    key: str
    concurrency: int | None
    """The cap in force, or None until a job or an operator has set one."""
    rate: Rate | None
    overridden: bool
    """Whether an operator has set its concurrency or its rate."""
    paused: bool
    paused_by: int | None
    """The job in the DLQ that pauses it."""
    running: int
    deferred: int
    """Jobs that hold a slot but are not due."""
    waiting: int
    oldest_wait: float
    head: int | None
    """The job at its front."""
    queue_paused: bool = False
    cap_overridden: bool = False
    rate_overridden: bool = False
    more: bool = False
    """Whether counting stopped at `waiting`, which only the dashboard lets it do."""
    ready: int = 0
    """Those of `waiting` that hold a slot, and wait for a worker or for their queue's limits."""


@dataclass(frozen=True, slots=True)
class WorkerInfo:
    """A worker that is not online and has no `stopped_at` has crashed, or is cut off."""

    id: int
    host: str
    pid: int
    queues: list[str] | None
    """The queues that it serves, or None for all."""
    types: list[str]
    concurrency: int
    running: int
    online: bool
    started_at: datetime
    heartbeat_at: datetime
    stopped_at: datetime | None
    jobs: list[int] = field(default_factory=list)
    """The first few jobs that it is running."""


@dataclass(frozen=True, slots=True)
class LeaseInfo:
    """One grant of a named lease, or one cool-down."""

    name: str
    token: int
    job_id: int | None
    granted_at: datetime
    expires_at: datetime
    cooling: bool
    """True for a cool-down, and False for a grant."""


@dataclass(frozen=True, slots=True)
class ScheduleInfo:
    """A recurring job. `in_code` tells a task's own schedule from one made by `schedule`."""

    name: str
    type: str
    queue: str
    cron: str | None
    every: float | None
    timezone: str
    catch_up: StoredCatchUp
    overlap: bool
    in_code: bool
    next_at: datetime | None
    last_job_id: int | None
    paused: bool = False
    retired: bool = False
    """Whether it was declared in code that no online worker has any more."""


@dataclass(frozen=True, slots=True)
class Finding:
    """A problem that `doctor` found. Programs go by `code`; the words may change."""

    code: str
    message: str
    remedy: str
    queue: str | None = None
    """The queue that it is about."""
    lanes: tuple[str, ...] = ()
    """The lanes that its message names."""
    jobs: tuple[int, ...] = ()
    """The jobs that its message names."""


@dataclass(frozen=True, slots=True)
class Message:
    error: str
    jobs: int
    last_at: datetime


@dataclass(frozen=True, slots=True)
class DlqGroup:
    queue: str
    type: str
    error: str  # its first line, or its class alone, as the `error` filter takes it
    jobs: int
    last_at: datetime
    commonest: list[Message]  # in a group that goes by the error's class alone


@dataclass(frozen=True, slots=True)
class Minute:
    minute: datetime
    started: int
    completed: int
    failures: int
    waited: float  # by all the jobs that started, together


@dataclass(frozen=True, slots=True)
class Activity:
    now: datetime
    minutes: list[Minute]  # those in which something happened
