"""Maintenance. A call that returns a bool says whether more is left to do."""

from towpath.storage.calls.operation import Operation, operation, query, reading
from towpath.storage.calls.wire import Recovered


def recover(limit: int) -> Operation[list[Recovered]]:
    return operation("recover_v1", limit, reply=reading(list[Recovered]))


def queue_names() -> Operation[list[str]]:
    return query("queue_names_v1", reply=reading(list[str]))


def advance(queue: str) -> Operation[bool]:
    return operation("advance_alone_v1", queue, reply=reading(bool))


def follow_up(limit: int) -> Operation[bool]:
    return operation("follow_up_v1", limit, reply=reading(bool))


def expire(limit: int) -> Operation[bool]:
    return operation("expire_v1", limit, reply=reading(bool))


def store_retention(queues: list[str] | None, seconds: float, given: bool) -> Operation[bool]:
    return operation(
        "store_retention_v1",
        queues,
        str(seconds),  # JSON has no infinity
        given,
        reply=reading(bool),
        repeatable=True,
    )


def prune_jobs(own: float | None, limit: int, *, given: bool = True) -> Operation[bool]:
    """`own` is this process's retention: None if it has no opinion, and infinite for good."""
    return operation(
        "prune_jobs_v2",
        None if own is None else str(own),
        given,
        limit,
        reply=reading(bool),
    )


def fold_tally(limit: int) -> Operation[bool]:
    return operation("fold_tally_v1", limit, reply=reading(bool))


def drop_idle_lanes(grace: float, limit: int) -> Operation[bool]:
    return operation("drop_idle_lanes_v1", grace, limit, reply=reading(bool))


def drop_expired(limit: int) -> Operation[bool]:
    return operation("drop_expired_v1", limit, reply=reading(bool))


def drop_unused_queues(limit: int) -> Operation[bool]:
    return operation("drop_unused_queues_v1", limit, reply=reading(bool))


def drop_unused_quotas(limit: int) -> Operation[bool]:
    return operation("drop_unused_quotas_v1", limit, reply=reading(bool))
