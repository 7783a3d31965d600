"""What a worker and its handlers do."""

from collections.abc import Sequence

import msgspec
from msgspec.structs import astuple

from towpath.storage.calls.operation import Operation, decoder, operation, query, reading
from towpath.storage.calls.wire import (
    Acquired,
    Bookmark,
    Exchanged,
    Fence,
    NextUp,
    Outcome,
    Renewed,
    WorkerSpec,
)


def register_worker(worker_id: int | None, spec: WorkerSpec) -> Operation[int]:
    return operation("register_worker_v2", worker_id, spec, reply=reading(int))


def stop_worker(worker_id: int) -> Operation[bool]:
    return operation("stop_worker_v1", worker_id, reply=reading(bool), repeatable=True)


def exchange(
    worker_id: int,
    queues: list[str] | None,
    *,
    want: int,
    lease: float,
    completed: list[Outcome],
    others: list[Outcome],
    round: int = 0,
    bookmark: bytes | str | None = None,
    by_selector: bool = False,
    cutoff: int | None = None,
) -> Operation[Exchanged]:
    """With `by_selector`, `queues` is the worker's own choice, and no rank past `cutoff` starts."""
    columns = {
        "ids": [run.id for run in completed],
        "tokens": [run.token for run in completed],
        "results": [run.result for run in completed],
    }
    return operation(
        "exchange_v2",
        worker_id,
        queues,
        want,
        lease,
        round,
        columns if completed else None,
        msgspec.json.encode(others) if others else None,
        bookmark,
        by_selector,
        cutoff,
        reply=reading(Exchanged),
    )


def poll(
    worker_id: int, queues: list[str] | None, bookmark: bytes | None
) -> Operation[list[NextUp]]:
    """What is next in each of those queues that have work."""
    return query("poll_v1", worker_id, queues, bookmark, reply=reading(list[NextUp]))


def survey(bookmark: bytes | None, ranks: dict[str, list[int]]) -> Operation[Bookmark]:
    def decode(reply: bytes) -> Bookmark:
        return reading(Bookmark)(reading(str)(reply).encode())

    return query("survey_v1", bookmark, ranks, reply=decode)


def due_queues() -> Operation[list[str]]:
    """The queues in which jobs have come due or lanes have been signalled."""
    return query("due_queues_v1", reply=reading(list[str]))


def follow_clock() -> Operation[bool]:
    """Mends what a step back of the server's clock holds up. Returns whether more is left."""
    return operation("follow_clock_v1", reply=reading(bool), repeatable=True)


def runs_of(worker_id: int) -> Operation[list[tuple[int, int]]]:
    return query("runs_of_v1", worker_id, reply=reading(list[tuple[int, int]]))


def has_work(queues: list[str] | None, lookahead: float) -> Operation[bool]:
    return query("has_work_v1", queues, lookahead, reply=reading(bool))


def heartbeat(
    worker_id: int, beat: int, ids: list[int], tokens: list[int], quarantined: list[int]
) -> Operation[Renewed | None]:
    return operation(
        "heartbeat_v3",
        worker_id,
        beat,
        ids,
        tokens,
        quarantined,
        reply=decoder(Renewed | None),
    )


def body(job_id: int) -> Operation[tuple[str, str | None] | None]:
    """The payload and the cursor."""
    return query("body_v1", job_id, reply=decoder(tuple[str, str | None] | None))


def set_progress(fence: Fence, progress: str) -> Operation[bool]:
    return operation(
        "set_progress_v1",
        *astuple(fence),
        progress,
        reply=reading(bool),
        repeatable=True,
    )


def complete_at_commit(fence: Fence, result: str | None) -> Operation[bool]:
    return operation(
        "complete_at_commit_v1",
        *astuple(fence),
        result,
        reply=reading(bool),
    )


def acquire_lease(
    name: str,
    limit: int,
    ttl: float,
    fence: Fence | None,
    others: Sequence[Fence] = (),
    turn: str = "waiting",
) -> Operation[Acquired]:
    """A run that is refused joins the lease's line, with the `others` of its batch."""
    return operation(
        "acquire_lease_v1",
        name,
        limit,
        ttl,
        *(astuple(fence) if fence else (None, None, None)),
        msgspec.json.encode(others),
        turn,
        reply=reading(Acquired),
    )


def renew_lease(name: str, token: int, ttl: float) -> Operation[bool]:
    return operation("renew_lease_v1", name, token, ttl, reply=reading(bool), repeatable=True)


def cool_down(name: str, duration: float) -> Operation[bool]:
    return operation("cool_down_v1", name, duration, reply=reading(bool), repeatable=True)


def release_lease(name: str, token: int) -> Operation[bool]:
    return operation("release_lease_v1", name, token, reply=reading(bool))


def probe(channel: str) -> Operation[bytes]:
    """Sends a notification, for a listener to learn whether any can reach it."""
    return query("probe_v1", channel, reply=bytes)


def announce_idle(worker_id: int, queues: list[str]) -> Operation[bool]:
    """Asks other workers to let this one fetch first. Returns whether any queue needs that."""
    return operation("announce_idle_v1", worker_id, queues, reply=reading(bool))


def notify_work(queues: list[str]) -> Operation[bytes]:
    return query("notify_work_v1", queues, reply=bytes)


def next_wait(queues: list[str] | None) -> Operation[tuple[int | None, bool]]:
    """The job that is due soonest of those that are not yet, and whether a limit is running."""
    return query("next_wait_v1", queues, reply=decoder(tuple[int | None, bool]))


def forget_limits() -> Operation[bool]:
    return operation("forget_limits_v1", reply=reading(bool))
