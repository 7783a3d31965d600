"""The listings. Each view is a command, such as `towpath workers`, and a page, such as /workers."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from towpath.admin import cells, params, states
from towpath.admin.cells import Button, Count, Entry, Folded, Link, Shortcut, Slots, Text
from towpath.admin.params import Param
from towpath.admin.tables import Column, Table
from towpath.errors import InvalidInput
from towpath.model import checks, words

if TYPE_CHECKING:
    from towpath.admin.operator import Operator
    from towpath.model.figures import TypeInfo
    from towpath.model.quota import QuotaInfo, QuotaLane
    from towpath.model.records import LaneInfo, LeaseInfo, Page, QueueInfo, ScheduleInfo, WorkerInfo


class Ask(NamedTuple):
    """Which page of a view is wanted."""

    limit: int
    after: str | None
    quick: bool  # the cost must not grow with the backlog, even if a figure is then cut short


@dataclass(frozen=True)
class View:
    name: str
    summary: str
    fetch: "Callable[..., Awaitable[Page[Any]]]"  # is given an Operator, an Ask and the parameters
    table: Table[Any]
    empty: str
    advice: str  # follows `empty`; text between backticks is code
    params: Sequence[Param] = ()
    legend: str = ""
    # False for a view that sums up all jobs. Its page has a `next` if only the newest were read.
    paged: bool = True


def queue_button(name: str, queue: "QueueInfo | None") -> Button:
    label = "Resume" if queue and queue.paused else "Pause"
    return Button(label, label.lower(), name, {"queue": name, "shown": states.of_queue(queue)})


def lane_button(queue: str, key: str, lane: "LaneInfo | None") -> Button:
    label = "Resume" if lane and lane.paused else "Pause"
    arguments = {"queue": queue, "lane": key, "shown": states.of_lane(lane)}
    return Button(label, label.lower(), key, arguments)


def _by_status(
    count: Callable[[Any, str], int], only: Callable[[Any], dict[str, str]]
) -> list[Column[Any]]:
    """A column for each status, whose counts link to the jobs that the filter `only` finds."""

    def cell(status: str, row: Any) -> Count:
        if status == "dlq":
            return Count(count(row, status), Link("/dlq", only(row)), "bad")
        link = Link("/jobs", {**only(row), "status": status})
        return Count(count(row, status), link, "warn" if status == "retrying" else "")

    titles = ("Pending", "Processing", "Retrying", "DLQ", "Completed", "Cancelled")
    return [Column(title, partial(cell, title.lower()), "number") for title in titles]


def _settings(queue: "QueueInfo") -> str | None:
    parts = [limits] if (limits := cells.limits(queue)) else []
    if queue.require_ordering:
        parts.append("ordering required")
    if queue.retention:
        parts.append(f"kept for {words.span(queue.retention)}")
    return ", ".join(parts) or None


_QUEUES: "Table[QueueInfo]" = Table(
    "queue",
    lambda queue: [queue.name],
    [
        Column(
            "Queue",
            lambda queue: [cells.queue(queue.name), *cells.badges(paused=queue.paused)],
        ),
        *_by_status(
            lambda queue, status: getattr(queue.stats, status.replace("retrying", "failed")),
            lambda queue: {"queue": queue.name},
        ),
        Column(
            "Runnable",
            lambda queue: Count(queue.stats.runnable, more=queue.stats.runnable >= 1000),
            "number",
        ),
        Column("Oldest wait", lambda queue: cells.wait(queue.stats.oldest_wait), "number"),
        Column("Limits", _settings, "wrap"),
    ],
    lambda queue: [queue_button(queue.name, queue)],
)
QUEUES = View(
    "queues",
    "List queues, their counts and their settings.",
    lambda op, ask: op.queue.get_queues(ask.limit, ask.after),
    _QUEUES,
    "No queues yet",
    "A queue appears with its first job. Try `towpath enqueue hello`.",
)


async def _fetch_lanes(
    op: "Operator",
    ask: Ask,
    queue: str | None = None,
    prefix: str | None = None,
    search: str | None = None,
    order: str | None = None,
) -> "Page[LaneInfo]":
    if [prefix, search, order].count(None) < 2:
        raise InvalidInput("Give only one of prefix, search and order.")
    if order is None:
        return await op.lanes(ask, queue, prefix, search and search.strip())
    checks.choice("order", order, ["backlog"])
    return await op.longest_lanes(queue, min(ask.limit, 20))


def _lane_name(lane: "LaneInfo") -> object:
    pauses = cells.badges(queue_paused=lane.queue_paused, paused=lane.paused)
    by = [Text("by job", "faint"), cells.job(lane.paused_by)] if lane.paused_by else []
    return [cells.lane(lane.queue, lane.key), *pauses, *by]


def _lane_slots(lane: "LaneInfo") -> object:
    rate = [Text(words.rate(lane.rate), "faint")] if lane.rate else []
    slots = Slots(lane.running, lane.deferred + lane.ready, lane.concurrency or 1)
    return [slots, *rate, *cells.badges(overridden=lane.overridden)]


def _lane_buttons(lane: "LaneInfo") -> list[object]:
    page = Link("/lane", {"queue": lane.queue, "lane": lane.key})
    cap = Shortcut("Limits", f"of {lane.key}", page, "limits")
    return [cap, lane_button(lane.queue, lane.key, lane)]


_LANES: "Table[LaneInfo]" = Table(
    "lane",
    lambda lane: [lane.queue, lane.key],
    [
        Column("Lane", _lane_name),
        Column("Queue", lambda lane: Text(lane.queue)),
        Column("Slots held", _lane_slots),
        Column("Running", lambda lane: Count(lane.running), "number"),
        Column("Deferred", lambda lane: Count(lane.deferred), "number"),
        Column("Waiting", lambda lane: Count(lane.waiting, more=lane.more), "number"),
        Column("Oldest wait", lambda lane: cells.wait(lane.oldest_wait), "number"),
        Column("Head", lambda lane: cells.job(lane.head)),
    ],
    _lane_buttons,
)
LANES = View(
    "lanes",
    "List lanes, their slots and their backlogs.",
    _fetch_lanes,
    _LANES,
    "No lanes",
    "A job enqueued with `ordering=Ordering(key)` joins a lane. It is listed while it has "
    "unfinished jobs, a pause or an override.",
    [
        params.QUEUE,
        Param("prefix", "Only those whose key starts with this."),
        Param("search", "Only those whose key has this, in any case.", metavar="TEXT"),
        Param("order", "Only the 20 with the longest backlogs.", metavar="backlog"),
    ],
)


def _times(mean: float | None, longest: float | None) -> object:
    if mean is None:
        return None
    return [words.duration(mean), Text(f"/ {words.duration(longest or 0)}", "faint")]


_TYPES: "Table[TypeInfo]" = Table(
    "type",
    lambda row: [row.type],
    [
        Column("Type", lambda row: Text(row.type, link=Link("/jobs", {"type": row.type}))),
        *_by_status(getattr, lambda row: {"type": row.type}),
        Column("Failures", lambda row: Count(row.failures), "number"),
        Column("Run", lambda row: _times(row.mean_run, row.longest_run), "number"),
        Column(
            "Failed run", lambda row: _times(row.mean_failed_run, row.longest_failed_run), "number"
        ),
        Column("Wait", lambda row: _times(row.mean_wait, row.longest_wait), "number"),
        Column(
            "Quota wait", lambda row: _times(row.mean_quota_wait, row.longest_quota_wait), "number"
        ),
        Column("Spent", lambda row: words.spend(row.spent) or None, "wrap"),
    ],
)
_TYPE_ORDERS = {
    **{
        name: name for name in ("pending", "processing", "retrying", "dlq", "completed", "failures")
    },
    "run": "mean_run",
    "failed-run": "mean_failed_run",
    "wait": "mean_wait",
    "quota-wait": "mean_quota_wait",
}


async def _fetch_types(
    op: "Operator", ask: Ask, sort: str | None = None, **only: Any
) -> "Page[TypeInfo]":
    found = await op.types(ask, **only)
    if sort:
        found.sort(key=lambda row: getattr(row, _TYPE_ORDERS[sort]) or 0, reverse=True)
    return found


TYPES = View(
    "types",
    "Show counts, failures and times for each type.",
    _fetch_types,
    _TYPES,
    "No jobs yet",
    "Each type that has stored jobs gets its figures here.",
    [
        params.QUEUE,
        Param("since", "Enqueued since then, as in 2h.", params.AGO),
        Param("sort", "Highest first, by this column.", choices=list(_TYPE_ORDERS)),
    ],
    legend="Times are the mean, and then the longest. A wait lasts until the first start.",
    paged=False,
)


def _worker_state(worker: "WorkerInfo") -> Text:
    if worker.online:
        return Text("online", "badge")
    return Text("stopped" if worker.stopped_at else "offline", "badge")


def _worker_jobs(worker: "WorkerInfo") -> object:
    shown = [cells.job(id) for id in worker.jobs]
    if worker.running > len(shown):
        everything = Link("/jobs", {"worker": worker.id, "status": "processing"})
        shown.append(Text(f"all {worker.running:,}", "faint", everything))
    return shown or None


_WORKERS: "Table[WorkerInfo]" = Table(
    "worker",
    lambda worker: [worker.id],
    [
        Column("Worker", lambda worker: worker.id),
        Column("State", _worker_state),
        Column("Host", lambda worker: Text(worker.host)),
        Column("PID", lambda worker: worker.pid, "number"),
        Column("Running", lambda worker: Slots(worker.running, 0, worker.concurrency)),
        Column("Jobs", _worker_jobs, "wrap"),
        Column("Queues", lambda worker: ", ".join(worker.queues or ["all"])[:300], "wrap"),
        Column(
            "Types",
            lambda worker: Folded(
                words.counted(len(worker.types), "type"), ", ".join(worker.types)
            ),
            "wrap",
            wide=True,
        ),
        Column("Started", lambda worker: worker.started_at, wide=True),
        Column("Heartbeat", lambda worker: worker.heartbeat_at),
    ],
)
WORKERS = View(
    "workers",
    "List workers, the online ones first, and what they run.",
    lambda op, ask: op.workers(ask),
    _WORKERS,
    "No workers",
    "No job runs until one is started, with `towpath worker`.",
    legend="An offline worker has crashed or is cut off. It stays listed for a day, as does one "
    "that has stopped.",
)


def _ticks(schedule: "ScheduleInfo") -> object:
    if schedule.cron:
        return [Text(schedule.cron, "code"), Text(schedule.timezone, "faint")]
    return f"every {words.duration(schedule.every or 0)}"


def _schedule_buttons(schedule: "ScheduleInfo") -> list[Button]:
    name, label = schedule.name, "Resume" if schedule.paused else "Pause"
    arguments = {"name": name, "shown": states.of_schedule(schedule)}
    return [
        Button("Run now", "run-schedule", name, arguments, once=True),
        Button(label, f"{label.lower()}-schedule", name, arguments),
    ]


_SCHEDULES: "Table[ScheduleInfo]" = Table(
    "schedule",
    lambda each: [each.name],
    [
        Column(
            "Schedule",
            lambda each: [
                Text(each.name),
                *cells.badges(in_code=each.in_code, paused=each.paused, retired=each.retired),
            ],
        ),
        Column("Ticks", _ticks),
        Column(
            "Type",
            lambda each: Text(
                each.type, link=Link("/jobs", {"queue": each.queue, "type": each.type})
            ),
        ),
        Column("Queue", lambda each: Text(each.queue)),
        Column("Catch up", lambda each: each.catch_up, wide=True),
        Column("Overlap", lambda each: "yes" if each.overlap else "no", wide=True),
        Column("Next tick", lambda each: None if each.retired else each.next_at),
        Column("Last job", lambda each: cells.job(each.last_job_id)),
    ],
    _schedule_buttons,
)
SCHEDULES = View(
    "schedules",
    "List recurring jobs.",
    lambda op, ask: op.queue.get_schedules(ask.limit, ask.after),
    _SCHEDULES,
    "No schedules",
    "`queue.schedule(name, job, cron=...)` enqueues a job at each tick.",
)


class _Unit(NamedTuple):
    quota: "QuotaInfo"
    name: str

    def used(self) -> Slots | None:
        rate = self.quota.limits.get(self.name)
        return Slots(self.quota.used[self.name], 0, rate.limit) if rate else None

    def limit(self) -> object:
        rate = self.quota.limits.get(self.name)
        overridden = cells.badges(overridden=self.name in self.quota.overridden)
        return [words.rate(rate) if rate else "only recorded", *overridden]

    def waiting(self) -> object:
        count = Count(self.quota.waiting)
        return [count, Text("over the override", "badge")] if self.quota.too_large else count

    def title(self) -> object:
        name, until = cells.quota(self.quota.name), self.quota.cool_until
        return [name, Text("cooling", "badge"), Text("ends", "faint"), until] if until else name

    def buttons(self) -> list[Entry]:
        if not self.name:
            return []
        what, field = f"limit on {self.name} of {self.quota.name}", f"limits.{self.name}"
        clearable = self.name in self.quota.overridden
        arguments = {"name": self.quota.name, "shown": states.of_quota(self.quota)}
        return [Entry(what, "set-quota", field, "500/min", arguments, clearable)]


_QUOTAS: Table[_Unit] = Table(
    "unit",
    lambda unit: [unit.quota.name, unit.name],
    [
        Column("Quota", _Unit.title),
        Column("Unit", lambda unit: Text(unit.name)),
        Column("In its window", _Unit.used),
        Column("Limit", _Unit.limit),
        Column("Spent in all", lambda it: words.number(it.quota.spent.get(it.name, 0)), "number"),
        Column("Waiting", _Unit.waiting, "number"),
        Column("Oldest wait", lambda unit: cells.wait(unit.quota.oldest_wait), "number"),
        Column("First", lambda unit: [cells.job(id) for id in unit.quota.waiters[:3]] or None),
    ],
    _Unit.buttons,
    rows=lambda quota: [_Unit(quota, name) for name in {**quota.limits, **quota.spent} or [""]],
)
QUOTAS = View(
    "quotas",
    "List quotas, their use, and who waits for them.",
    # Each quota's line is counted, so a quick page has fewer of them.
    lambda op, ask: op.queue.get_quotas(min(ask.limit, 20) if ask.quick else ask.limit, ask.after),
    _QUOTAS,
    "No quotas",
    "A quota is listed once a `job.spend(quota, ...)` block has used it.",
)


class _Share(NamedTuple):
    """A lane in a quota's line."""

    lane: "QuotaLane"
    of_weights: int


SHARES: Table[_Share] = Table(
    "share",
    lambda it: [it.lane.queue, it.lane.key],
    [
        Column("Lane", lambda it: cells.lane(it.lane.queue, it.lane.key) or "(no lane)"),
        Column("Queue", lambda it: cells.queue(it.lane.queue)),
        Column("In line", lambda it: Count(it.lane.waiting), "number"),
        Column("Cap", lambda it: it.lane.weight, "number"),
        Column("Share", lambda it: f"{it.lane.weight / it.of_weights:.0%}", "number"),
        Column("Oldest wait", lambda it: cells.wait(it.lane.oldest_wait), "number"),
    ],
    rows=lambda quota: [_Share(it, sum(each.weight for each in quota.lanes)) for it in quota.lanes],
)

_LEASES: "Table[LeaseInfo]" = Table(
    "lease",
    lambda lease: [lease.name, lease.token],
    [
        Column("Lease", lambda lease: Text(lease.name)),
        Column("State", lambda lease: Text("cooling" if lease.cooling else "held", "badge")),
        Column("Job", lambda lease: cells.job(lease.job_id)),
        Column("Token", lambda lease: lease.token, "number"),
        Column("Granted", lambda lease: lease.granted_at, wide=True),
        Column("Expires", lambda lease: lease.expires_at),
    ],
)
LEASES = View(
    "leases",
    "List named leases that are held or cooling down.",
    lambda op, ask: op.queue.get_leases(ask.limit, ask.after),
    _LEASES,
    "No lease is held",
    "A named lease is listed while a `job.lease(name)` block runs, and while it cools down.",
)

VIEWS = [QUEUES, LANES, TYPES, WORKERS, SCHEDULES, QUOTAS, LEASES]
