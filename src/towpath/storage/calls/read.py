"""Reading jobs, queues and the rest."""

import base64
import contextlib
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from typing import Any, TypeVar

import msgspec

from towpath.errors import InvalidInput
from towpath.model import checks, codec, filters
from towpath.model.figures import Branch
from towpath.model.keys import JobKey
from towpath.model.records import (
    Activity,
    DlqGroup,
    JobInfo,
    LaneInfo,
    LeaseInfo,
    Page,
    QueueInfo,
    RunInfo,
    ScheduleInfo,
    Stats,
    WorkerInfo,
)
from towpath.storage.calls.operation import Operation, decoder, query, reading

T = TypeVar("T")

PAGE_LIMIT = 10_000


class Found(msgspec.Struct):
    ids: list[int]  # newest first
    next: int | None


class _Listing(msgspec.Struct):
    items: list[msgspec.Raw]
    next: str | None


def listing(
    name: str, *arguments: object, limit: int, after: str | None, item: Callable[[bytes], T]
) -> Operation[Page[T]]:
    """The entry point's last two arguments are the key to go on from and the limit."""

    def page(reply: bytes) -> Page[T]:
        found = reading(_Listing)(reply)
        key = found.next and base64.urlsafe_b64encode(found.next.encode()).decode().rstrip("=")
        return Page((item(bytes(raw)) for raw in found.items), key)

    limit = checks.integer("limit", limit, 1, PAGE_LIMIT)
    return query(name, *arguments, _key(after), limit, reply=page)


def _key(after: object) -> bytes | None:
    if after is None:
        return None
    if isinstance(after, str):
        with contextlib.suppress(ValueError, msgspec.DecodeError):
            key = base64.urlsafe_b64decode(after + "==")
            if decoder(list[str | int])(key):
                return key
    return checks.refuse("after", "the `next` of an earlier page", after)


def job_info(reply: bytes) -> JobInfo:
    job = reading(JobInfo)(reply)
    documents: dict[str, Any] = {"headers": {}}
    for field in ("payload", "result", "cursor", "progress", "headers"):
        if (text := getattr(job, field)) is not None:
            with contextlib.suppress(InvalidInput):  # then it is shown as the text that was stored
                documents[field] = codec.decode(field, text)
    return replace(job, **documents)


def now() -> Operation[datetime]:
    return query("now_v1", reply=reading(datetime))


def get_job(job_id: int) -> Operation[JobInfo | None]:
    return query(
        "get_job_v1",
        checks.job_id(job_id),
        reply=lambda reply: None if reply == b"null" else job_info(reply),
    )


def job_with_key(key: JobKey) -> Operation[int | None]:
    return query("job_with_key_v1", key.type, key.key, key.queue, reply=decoder(int | None))


def last_output(job_id: int) -> Operation[int | None]:
    return query("last_output_v1", job_id, reply=decoder(int | None))


def history(job_id: int) -> Operation[list[RunInfo]]:
    return query("history_v1", checks.job_id(job_id), reply=reading(list[RunInfo]))


def job_with_history(job_id: int) -> Operation[tuple[JobInfo, list[RunInfo]] | None]:
    def decode(reply: bytes) -> tuple[JobInfo, list[RunInfo]] | None:
        found = decoder(tuple[msgspec.Raw, list[RunInfo]] | None)(reply)
        return found and (job_info(bytes(found[0])), found[1])

    return query("job_with_history_v1", job_id, reply=decode)


def get_jobs(
    only: filters.Stored, limit: int, after: str | None, *, brief: bool = False
) -> Operation[Page[JobInfo]]:
    """A brief job has no documents. Its `payload` is the start of the JSON, or None if large."""
    return _jobs("get_jobs_v1", only, limit, after, brief)


def get_dlq(
    only: filters.Stored, limit: int, after: str | None, *, brief: bool = False
) -> Operation[Page[JobInfo]]:
    return _jobs("get_dlq_v1", only, limit, after, brief)


def _jobs(
    name: str, only: filters.Stored, limit: int, after: str | None, brief: bool
) -> Operation[Page[JobInfo]]:
    item = reading(JobInfo) if brief else job_info
    return listing(name, only, brief, limit=limit, after=after, item=item)


def get_briefly(ids: list[int]) -> Operation[list[JobInfo]]:
    return query("get_briefly_v1", ids, reply=reading(list[JobInfo]))


def family_tree(job_id: int, each: int, most: int) -> Operation[list[Branch]]:
    return query("family_tree_v1", checks.job_id(job_id), each, most, reply=reading(list[Branch]))


def find_jobs(only: filters.Stored, before: int | None, effort: int) -> Operation[Found]:
    """The matches among about `effort` jobs."""
    return query("find_jobs_v1", only, before, effort, reply=reading(Found))


def dlq_groups(queue: str | None, window: int, limit: int) -> Operation[list[DlqGroup]]:
    return query(
        "dlq_groups_v1",
        checks.optional_name("queue", queue),
        window,
        limit,
        reply=reading(list[DlqGroup]),
    )


def stats(queue: str | None) -> Operation[Stats]:
    return query("stats_v1", checks.optional_name("queue", queue), reply=reading(Stats))


def activity(queue: str | None, span: float) -> Operation[Activity]:
    queue = checks.optional_name("queue", queue)
    return query("activity_v1", queue, span, reply=reading(Activity))


def get_queues(limit: int, after: str | None) -> Operation[Page[QueueInfo]]:
    return listing("get_queues_v1", limit=limit, after=after, item=reading(QueueInfo))


def get_lanes(
    queue: str | None, prefix: str | None, budget: int | None, limit: int, after: str | None
) -> Operation[Page[LaneInfo]]:
    """With a budget it counts about that many waiting jobs in all, so a flood does not slow it."""
    return listing(
        "get_lanes_v1",
        checks.optional_name("queue", queue),
        checks.optional_name("prefix", prefix or None) or "",
        budget,
        limit=limit,
        after=after,
        item=reading(LaneInfo),
    )


def find_lanes(
    queue: str | None, search: str, budget: int | None, limit: int, after: str | None
) -> Operation[Page[LaneInfo]]:
    """Those whose key holds `search`, in any letter case."""
    only = filters.stored({"queue": queue, "search": search})
    return listing("find_lanes_v1", only, budget, limit=limit, after=after, item=reading(LaneInfo))


def lanes_named(key: str) -> Operation[list[LaneInfo]]:
    """The lane with this key in each queue that has one."""
    return query("lanes_named_v1", checks.name("lane", key), reply=reading(list[LaneInfo]))


def lane_holders(queue: str, key: str, limit: int) -> Operation[list[JobInfo]]:
    return query("lane_holders_v1", queue, key, limit, reply=reading(list[JobInfo]))


def longest_lanes(queue: str | None, budget: int, limit: int) -> Operation[list[LaneInfo]]:
    queue = checks.optional_name("queue", queue)
    return query("longest_lanes_v1", queue, budget, limit, reply=reading(list[LaneInfo]))


def get_workers(
    limit: int, after: str | None, *, online_first: bool
) -> Operation[Page[WorkerInfo]]:
    """Newest first, or else those that are online, then those that crashed, then the stopped."""
    item = reading(WorkerInfo)
    return listing("get_workers_v3", online_first, limit=limit, after=after, item=item)


def get_leases(limit: int, after: str | None) -> Operation[Page[LeaseInfo]]:
    return listing("get_leases_v1", limit=limit, after=after, item=reading(LeaseInfo))


def get_schedules(limit: int, after: str | None) -> Operation[Page[ScheduleInfo]]:
    return listing("get_schedules_v2", limit=limit, after=after, item=reading(ScheduleInfo))


def check() -> Operation[list[str]]:
    return query("check_v1", reply=reading(list[str]))


def is_sealed() -> Operation[bool]:
    return query("is_sealed_v1", reply=reading(bool))
