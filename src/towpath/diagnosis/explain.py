"""One sentence on why a job is not running."""

from collections.abc import Iterator

from towpath.model import checks
from towpath.model.quota import QuotaInfo
from towpath.model.words import counted, series, span
from towpath.storage.calls import diagnose
from towpath.storage.calls.diagnose import (
    Holder,
    JobFacts,
    LaneFacts,
    QueueFacts,
    SpentRate,
    WaitFacts,
)


def sentence(job: JobFacts) -> str:
    if job.status == "completed":
        return f"Job {job.id} has completed."
    if job.status == "cancelled":
        return f"Job {job.id} was cancelled{f' ({job.reason})' if job.reason else ''}."
    if job.status == "dlq":
        return f"Job {job.id} is in the DLQ until it is replayed; its error was {job.cause!r}."
    if job.status == "processing":
        return f"Job {job.id} is processing on worker {job.worker_id}{_trouble(job)}."
    if job.status not in ("pending", "retrying"):  # from a later release
        return f"Job {job.id} is {job.status}."
    # A queue's limits matter only to a job that nothing else holds up.
    first = [*map(_wait, job.waits)] or _time(job)
    reasons = [*first, *_pauses(job), *_lane(job), *_takers(job)] or [*_limits(job.queue)]
    if not reasons:
        return f"Job {job.id} is due and nothing holds it up, so a worker is about to start it."
    expiry = "" if job.expires_in is None else f" It expires in {span(job.expires_in)}."
    return f"Job {job.id} is not running because {'; and '.join(reasons)}.{expiry}"


def _wait(wait: WaitFacts) -> str:
    due = None if wait.due_in is None else span(wait.due_in)
    if wait.has_come:
        return "its wait has just ended, and no worker has seen to that yet"
    if wait.kind == "sleep":
        return f"it sleeps for another {due}, in {wait.name!r}"
    if wait.kind == "event":
        until = f"which times out in {due}" if due else "with no timeout"
        return f"it waits for the event {wait.name!r}, {until}"
    if wait.kind in ("join", "after"):
        whose = f"of its join {wait.name!r}" if wait.name else "that it comes after"
        such_as = f", such as job {wait.such_as}" if wait.such_as else ""
        return f"it waits for {wait.left:,} of the {counted(wait.jobs, 'job')} {whose}{such_as}"
    if wait.is_too_large:
        return f"it asks for more than an override of the quota {wait.name!r} allows"
    at_least = "at least " if wait.ahead >= diagnose.COUNT_LIMIT else ""
    place = f"behind {at_least}{counted(wait.ahead, 'job')}" if wait.ahead else "first in line"
    use = f", {of_quota(wait.quota)}, and its turn is in about {due}" if wait.quota else ""
    return f"it is {place} for the {wait.kind} {wait.name!r}{use}"


def in_line(quota: QuotaInfo) -> str:
    return ("at least " if quota.waiting >= diagnose.LINE_LIMIT else "") + counted(
        quota.waiting, "job"
    )


def of_quota(quota: QuotaInfo) -> str:
    uses = [
        f"{quota.used[unit]:,.15g} of {rate.limit:,} {unit} in {span(checks.seconds(rate.per))}"
        for unit, rate in quota.limits.items()
    ]
    parts = ["is cooling down"] if quota.cool_until else []
    parts.append(f"has used {series(uses or ['nothing'])}")
    return f"which {series(parts)}"


def _trouble(job: JobFacts) -> str:
    if job.expired:
        return ", but its lease has expired, so any live worker or scheduler will take it back"
    if job.cancel_requested:
        return "; it was cancelled, and ends when its handler returns"
    if job.stays:
        waits = "; and ".join(map(_wait, job.waits))
        return f", where {waits}. It stays in place instead of parking, because {job.stays}"
    return ""


def _time(job: JobFacts) -> Iterator[str]:
    if job.follows is not None:
        yield f"job {job.follows}, which had its dedup key, has not ended"
    elif job.is_held:
        yield "a transaction that has enqueued a duplicate of it is still open"
    # The time of a job that was passed on is only when to give up on it.
    elif job.due_in is not None and job.due_in > 0 and not job.unhandled:
        if job.status == "retrying":
            yield f"its last run failed and its retry is due in {span(job.due_in)}"
        elif job.debouncing:
            yield f"its debounce window closes in {span(job.due_in)}"
        elif job.deferred:
            yield f"it was deferred and is due in {span(job.due_in)}"
        else:
            yield f"it is not due for another {span(job.due_in)}"


def _pauses(job: JobFacts) -> Iterator[str]:
    if job.queue.paused:
        yield f"queue {job.queue.name!r} is paused"
    if job.lane and job.lane.paused_by is not None:
        yield (
            f"lane {job.lane.key!r} is paused until job {job.lane.paused_by}, in the DLQ, is "
            "replayed or purged"
        )
    elif job.lane and job.lane.paused:
        yield f"lane {job.lane.key!r} is paused"


def _lane(job: JobFacts) -> Iterator[str]:
    if not (lane := job.lane) or job.state != "waiting":
        return
    if lane.held + lane.ahead >= lane.cap:
        yield f"lane {lane.key!r} has {counted(lane.cap, 'slot')}, {_occupants(lane)}"
    elif lane.spent_rate:
        yield f"lane {lane.key!r} {_spent(lane.spent_rate)}"


def _occupants(lane: LaneFacts) -> str:
    parts = []
    if lane.holders:
        holders = [f"job {holder.id} ({_doing(holder)})" for holder in lane.holders]
        if others := lane.held - len(holders):
            holders.append(f"{others:,} more")
        parts.append(f"held by {series(holders)}")
    if lane.ahead:
        at_least = "at least " if lane.ahead >= diagnose.COUNT_LIMIT else ""
        parts.append(
            f"with {at_least}{counted(lane.ahead, 'job')} in line before this one, starting with "
            f"job {lane.first_in_line}"
        )
    if lane.spent_rate:
        parts.append(f"and {_spent(lane.spent_rate)}")
    return ", ".join(parts)


def _doing(holder: Holder) -> str:
    if holder.state == "running":
        return "processing"
    if holder.waiting_for:
        return f"waiting for {holder.waiting_for}"
    if holder.due_in is None or holder.due_in <= 0:
        return "waiting for a worker"
    return f"{'retrying' if holder.retrying else 'due'} in {span(holder.due_in)}"


def _takers(job: JobFacts) -> Iterator[str]:
    if not job.queue.workers:
        yield f"no live worker serves queue {job.queue.name!r}"
    elif not job.queue.slots:
        yield f"no live worker of queue {job.queue.name!r} has a handler for {job.type!r}"


def _limits(queue: QueueFacts) -> Iterator[str]:
    if queue.cap is not None and queue.running >= queue.cap:
        yield f"queue {queue.name!r} is at its global_concurrency of {queue.cap:,}"
    if queue.spent_rate:
        yield f"queue {queue.name!r} {_spent(queue.spent_rate)}"
    if queue.busy_slots >= queue.slots:
        yield f"the workers that can run it are busy, with {counted(queue.slots, 'slot')} in all"


def _spent(rate: SpentRate) -> str:
    return (
        f"has used its rate of {counted(rate.limit, 'start')} in {span(rate.per)}, which allows "
        f"the next in {span(rate.next_in)}"
    )
