"""What an operator has set on a queue, a lane, a quota or a schedule, in words.

A button carries the words for the state that it was offered in, and its action is refused once
they differ. So nobody undoes a colleague's change that their page had yet to show.
"""

from typing import TYPE_CHECKING

from towpath.model import words

if TYPE_CHECKING:
    from towpath.model.options import Rate
    from towpath.model.quota import QuotaInfo
    from towpath.model.records import LaneInfo, QueueInfo, ScheduleInfo


def of_queue(queue: "QueueInfo | None") -> str:
    if queue is None:
        return _state("not paused", None, None)
    return _state(_pause(queue.paused), queue.global_concurrency, queue.rate)


def of_lane(lane: "LaneInfo | None") -> str:
    """The limits that its jobs ask for are left out, since they come and go with those jobs."""
    if lane is None:
        return _state("not paused", None, None)
    return _state(
        f"paused by job {lane.paused_by}" if lane.paused_by else _pause(lane.paused),
        lane.concurrency if lane.cap_overridden else None,
        lane.rate if lane.rate_overridden else None,
    )


def of_quota(quota: "QuotaInfo | None") -> str:
    if quota is None or not quota.overridden:
        return "not overridden"
    limits = [f"{words.rate(quota.limits[unit])} for {unit}" for unit in sorted(quota.overridden)]
    return f"overridden to {words.series(limits)}"


def of_schedule(schedule: "ScheduleInfo | None") -> str:
    if schedule is None:
        return "gone"
    last = f", and its last job is {schedule.last_job_id}" if schedule.last_job_id else ""
    return _pause(schedule.paused) + last


def _pause(is_paused: bool) -> str:
    return "paused" if is_paused else "not paused"


def _state(pause: str, cap: int | None, rate: "Rate | None") -> str:
    limits = [f"a cap of {cap:,}"] if cap else []
    if rate:
        limits.append(f"a rate of {words.rate(rate)}")
    return f"{pause}, with {words.series(limits)}" if limits else pause
