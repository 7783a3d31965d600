"""The known design mistakes, each with its remedy."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

from towpath.diagnosis.explain import in_line, of_quota
from towpath.model.records import Finding
from towpath.model.words import named, series, span
from towpath.storage.calls.diagnose import FLOOD, QueueSigns, Signs, VacuumBlocker

_LINKED = 10  # lanes of one finding


def findings(signs: Signs, breaches: list[str]) -> list[Finding]:
    found = [*_of_stuck_work(signs)]
    for queue in signs.queues:
        found += [replace(finding, queue=queue.name) for finding in _of_queue(queue)]
    if signs.blocker:
        found.append(_of_blocker(signs.blocker))
    remedy = (
        "Unless towpath's tables were edited or restored in part, this is a bug in towpath: "
        "please report it with this message."
    )
    return found + [Finding("broken_invariant", breach, remedy) for breach in breaches]


def _of_stuck_work(signs: Signs) -> Iterator[Finding]:
    if cycle := signs.deadlock:
        yield Finding(
            "endless_wait",
            f"Jobs {series([*map(str, cycle.jobs)])} wait for each other, through the slots that "
            f"waiting jobs keep in strict lanes, so lane {cycle.lane!r} of queue {cycle.queue!r} "
            "will never move.",
            "Raise the lane's cap with set_lane until they are through, or cancel one of them. "
            "Give jobs that wait for others strict=False, or a lane that those others do not use.",
            cycle.queue,
            (cycle.lane,),
            tuple(cycle.jobs),
        )
    for queue, group in groupby(signs.paused_lanes, lambda paused: paused.queue):
        lanes = list(group)[:_LINKED]
        yield Finding(
            "lane_paused_by_dlq",
            f"In queue {queue!r}, jobs wait in {_lanes([each.lane for each in lanes])}, which a "
            "job in the DLQ has paused.",
            "Replay or purge the dead job, or resume the lane without it.",
            queue,
            tuple(each.lane for each in lanes),
            tuple(each.job_id for each in lanes),
        )
    if waits := signs.old_waits:
        others = ", and it is not the only one" if len(waits) > 1 else ""
        yield Finding(
            "event_never_sent",
            f"Job {waits[0].job_id} has waited {span(waits[0].seconds)} for the event "
            f"{waits[0].name!r}, with no timeout{others}.",
            "Send the event, or cancel the job. Give wait_for a timeout, and check that the sender "
            "spells the name the same way.",
            jobs=tuple(each.job_id for each in waits),
        )
    for quota in signs.quotas:
        yield Finding(
            "quota_backlog",
            f"{in_line(quota).capitalize()} waited up to {span(quota.oldest_wait)} so far for "
            f"the quota {quota.name!r}, {of_quota(quota)}.",
            "If the provider allows more, raise the limit with set_quota. Settle each estimate "
            "with the true amount, which gives the rest back.",
            jobs=tuple(quota.waiters[:3]),
        )


def _of_queue(queue: QueueSigns) -> Iterator[Finding]:
    name = f"queue {queue.name!r}"
    if queue.flooding_type is not None:
        yield Finding(
            "unordered_flood",
            f"In {name}, at least {FLOOD:,} jobs with no ordering, mostly of type "
            f"{queue.flooding_type!r}, are ahead of the jobs in its lanes.",
            'Give them a lane, as in Ordering("import:all", concurrency=10, strict=False), or a '
            "queue of their own. set_queue(name, require_ordering=True) keeps such jobs out.",
        )
    if queue.stalled_lanes:
        yield Finding(
            "lane_held_by_deferred",
            f"In {name}, deferred or delayed jobs hold every slot of "
            f"{_lanes(queue.stalled_lanes)} while jobs that are due wait.",
            "Use strict=False, so that a job gives up its slot until it is due, or guard the "
            "scarce thing with job.lease instead of a lane. Raising the cap does not help: "
            "deferred jobs fill the new slots too.",
            lanes=tuple(queue.stalled_lanes[:_LINKED]),
        )
    if queue.mixed_lanes:
        yield Finding(
            "mixed_priorities",
            f"In {name}, priorities differ inside {_lanes(queue.mixed_lanes)}, where jobs start "
            "in enqueue order whatever their priority.",
            "Give the urgent jobs a lane of their own: priority decides only between lanes.",
            lanes=tuple(queue.mixed_lanes[:_LINKED]),
        )
    if len(queue.capped_families) > 1:
        yield Finding(
            "shared_global_cap",
            f"Jobs are waiting on the global_concurrency of {queue.cap:,} of {name}, which the "
            f"families {named(queue.capped_families)} share, so each holds up the rest.",
            'Cap the family that needs it with a lane, as in Ordering("pdf:all", concurrency=4, '
            "strict=False), or move it to a queue of its own. Then take the option off the "
            "workers and call set_queue(name, global_concurrency=None).",
        )
    if queue.unserved_types and not queue.served:
        yield Finding(
            "unserved_queue",
            f"Jobs are due in {name}, which no live worker serves.",
            "Start a worker for it, or check the queue's name where these jobs are enqueued.",
        )
    elif queue.unserved_types:
        yield Finding(
            "unserved_type",
            f"No live worker of {name} has a handler for {named(queue.unserved_types)}.",
            "Deploy a worker that registers it, or check the type's name where it is enqueued. "
            "These jobs go to the DLQ after unhandled_timeout.",
        )


def _lanes(keys: list[str]) -> str:
    return f"lane{'s' if len(keys) > 1 else ''} {named(keys)}"


def _of_blocker(blocker: VacuumBlocker) -> Finding:
    if blocker.kind == "session":
        what = f"The transaction of backend {blocker.name}"
        remedy = (
            f"End it, if need be with SELECT pg_terminate_backend({blocker.name}). Set "
            "idle_in_transaction_session_timeout, and run long reports on a replica that has "
            "hot_standby_feedback off."
        )
    elif blocker.kind == "prepared":
        what = f"The prepared transaction {blocker.name!r}"
        remedy = "End it with COMMIT PREPARED or ROLLBACK PREPARED."
    else:
        what = f"The replication slot {blocker.name!r}"
        remedy = "End its replica's long query, or drop the slot if the replica is gone."
    age = f"{blocker.transactions:,} transactions"
    if blocker.seconds is not None:
        age = span(blocker.seconds)
    return Finding(
        "old_transaction",
        f"{what} has held back vacuum for {age}, so dead rows pile up in the queue's tables.",
        remedy,
    )
