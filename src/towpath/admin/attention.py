"""The answer to "is anything wrong, and where?": what is paused, backed up or starved."""

from asyncio import gather
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from towpath.admin import cells
from towpath.admin.actions import too_large_warning
from towpath.admin.cells import Link, Text
from towpath.admin.operator import Operator
from towpath.diagnosis.explain import in_line
from towpath.model import words
from towpath.model.quota import QuotaInfo
from towpath.model.records import Finding, LaneInfo, QueueInfo

LONG = 30  # seconds that a due job has waited
_FEW = 10  # of each kind


@dataclass(frozen=True)
class Concern:
    key: Sequence[object]  # tells it from the others, across refreshes
    message: str
    advice: str
    links: Sequence[Text | None]


async def concerns(op: Operator, queues: Sequence[QueueInfo], only: str | None) -> list[Concern]:
    """`queues` are the ones to look at, and `only` narrows lanes and findings to one of them."""
    findings, holdups, longest = await gather(
        op.queue.doctor(), op.holdups(only, LONG), op.longest_lanes(only, _FEW // 2, counted=0)
    )
    found = [_of_finding(each) for each in findings if only is None or each.queue in (None, only)]
    named = {(each.queue, key) for each in findings for key in each.lanes}
    for queue in queues:
        found += _of_queue(queue)
    found += map(_of_paused, holdups.paused_lanes[:_FEW])
    if len(holdups.paused_lanes) > _FEW:
        lanes = Text("Lanes", link=Link("/lanes", {"queue": only}))
        found.append(Concern(["paused"], "More lanes are paused.", "", [lanes]))
    for lane in longest:
        is_told = lane.paused or lane.queue_paused or (lane.queue, lane.key) in named
        if lane.oldest_wait >= LONG and not is_told:
            found.append(_of_backlog(lane))
    found += map(_of_quota, {quota.name: quota for quota in holdups.quotas}.values())
    return found


def _of_finding(finding: Finding) -> Concern:
    links = [cells.lane(finding.queue or "", key) for key in finding.lanes]
    links += [Text(f"job {id}", link=Link(f"/jobs/{id}")) for id in finding.jobs]
    if finding.queue and not links:
        links.append(cells.queue(finding.queue))
    return Concern([finding.code, finding.queue], finding.message, finding.remedy, links)


def _of_queue(queue: QueueInfo) -> Iterator[Concern]:
    name, stats, link = f"Queue {queue.name!r}", queue.stats, [cells.queue(queue.name)]
    pending = f"{words.counted(stats.pending, 'job')} pending"
    if queue.paused:
        yield Concern(["paused", queue.name], f"{name} is paused, with {pending}.", "", link)
    elif stats.oldest_wait >= LONG:
        if stats.runnable:
            why = f"{words.counted(stats.runnable, 'job')} could start on one more worker."
        elif limits := cells.limits(queue):
            why = f"More workers would not help. Its limits are: {limits}."
        else:
            why = "More workers would not help: its lanes hold these jobs back."
        waited = words.span(stats.oldest_wait)
        message = f"{name} is backed up, with {pending}. The oldest has waited {waited}."
        yield Concern(["backlog", queue.name], message, why, link)
    if stats.dlq:
        dead = Text("DLQ", link=Link("/dlq", {"queue": queue.name}))
        message = f"{name} has {words.counted(stats.dlq, 'job')} in the DLQ."
        yield Concern(["dlq", queue.name], message, "", [dead])


def _of_paused(lane: LaneInfo) -> Concern:
    message = f"Lane {lane.key!r} of queue {lane.queue!r} is paused, with {_waiting(lane)}."
    return Concern(
        ["paused", lane.queue, lane.key], message, "", [cells.lane(lane.queue, lane.key)]
    )


def _of_backlog(lane: LaneInfo) -> Concern:
    message = (
        f"Lane {lane.key!r} of queue {lane.queue!r} is backed up, with {_waiting(lane)}. The "
        f"oldest has waited {words.span(lane.oldest_wait)}."
    )
    link = cells.lane(lane.queue, lane.key)
    return Concern(["backlog", lane.queue, lane.key], message, "", [link])


def _waiting(lane: LaneInfo) -> str:
    return f"{'at least ' if lane.more else ''}{words.counted(lane.waiting, 'job')} waiting"


def _of_quota(quota: QuotaInfo) -> Concern:
    message = (
        f"The quota {quota.name!r} has {in_line(quota)} in line. The oldest "
        f"has waited {words.span(quota.oldest_wait)}."
    )
    advice = too_large_warning(quota.too_large) if quota.too_large else ""
    return Concern(["quota", quota.name], message, advice, [cells.quota(quota.name)])
