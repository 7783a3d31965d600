"""Joins, events and families."""

from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import astuple

from towpath.errors import JobNotFound, WrongStatus
from towpath.model import checks, values
from towpath.model.family import Family, Steps
from towpath.model.records import Enqueued
from towpath.storage.calls import produce
from towpath.storage.calls.operation import Operation, operation, query, reading
from towpath.storage.calls.wire import Fence, JobSpec

_FENCE = "bigint, bigint, bigint"
_CHILDREN = "text, json, text, boolean, boolean"

Line = tuple[str, str]  # "quota" or "lease", and its name


class Counts(Struct):
    """How the jobs of a join, or of an `after`, have ended."""

    completed: int = 0
    dlq: int = 0
    cancelled: int = 0
    error: str | None = None
    timed_out: bool = False


class JoinedPage(Struct):
    items: list[str]
    types: list[str]  # of the job that each item is from
    next: int | None


class News(Struct):
    """What has come for a run that is in a wait and has not parked."""

    answered: bool = False  # a join, an event or a sleep is over
    called: list[Line] = []  # the lines in which its turn has come
    due_in: float | None = None
    holds_cap: bool = False  # it joins children while it holds a slot of a fleet-wide cap


class _Sent(Struct):
    status: str | None
    first: bool | None = None


def news(runs: list[tuple[Fence, str | None]]) -> Operation[list[News]]:
    """Each run comes with the reason why it stays, which `explain` then shows."""
    described = [{"job_id": run.job_id, "token": run.token, "stays": why} for run, why in runs]
    return query(
        "news_of_waits_v1(json)", msgspec.json.encode(described), reply=reading(list[News])
    )


def dependencies(job_id: int) -> Operation[Counts]:
    return query("dependencies_v1(bigint)", job_id, reply=reading(Counts))


def add_children(
    fence: Fence, name: str, specs: list[JobSpec], cursor: str | None = None
) -> Operation[list[Enqueued]]:
    """With a cursor they are one page of the join, and without one its last."""
    children = name, *produce.batch(specs), produce.any_dependent(specs)
    if cursor is None:
        signature = f"add_children_v1({_FENCE}, {_CHILDREN})"
        # Sent again, it finds the join closed and stores nothing.
        return operation(
            signature, *astuple(fence), *children, reply=produce.enqueued, repeatable=True
        )
    signature = f"checkpoint_group_v1({_FENCE}, json, {_CHILDREN})"
    return operation(signature, *astuple(fence), cursor, *children, reply=produce.enqueued)


def joined_page(job_id: int, name: str, after: int, whole: bool) -> Operation[JoinedPage]:
    signature = "joined_page_v1(bigint, text, int, boolean)"
    return query(signature, job_id, name, after, whole, reply=reading(JoinedPage))


def send_event(job_id: int, name: str, value: object) -> Operation[bool]:
    def first(reply: bytes) -> bool:
        sent = reading(_Sent)(reply)
        if sent.status is None:
            raise JobNotFound(f"There is no job {job_id}. Check the id and the database.")
        if sent.first is None:
            raise WrongStatus(f"Job {job_id} is {sent.status}, so it can take no event.")
        return sent.first

    return operation(
        "send_event_v1(bigint, text, text, text)",
        checks.job_id(job_id),
        checks.name("An event's name", name),
        *values.encode_event(value),
        reply=first,
    )


def get_family(job_id: int, most: int | None = None) -> Operation[Family]:
    """With `most`, it counts only that many, nearest first."""
    return query("get_family_v1(bigint, int)", checks.job_id(job_id), most, reply=reading(Family))


def get_steps(job_id: int, most: int = 100) -> Operation[Steps]:
    return query("get_steps_v1(bigint, int)", checks.job_id(job_id), most, reply=reading(Steps))


def on_family(action: Literal["cancel", "replay"], job_id: int) -> Operation[bool]:
    """For the job, whatever its status, and all of its descendants. A duty finishes a large one."""
    signature = "on_family_v1(text, bigint)"
    return operation(signature, action, checks.job_id(job_id), reply=reading(bool))


def time_out_next(queues: list[str] | None) -> Operation[bool]:
    """For tests. Returns whether there was a wait with a timeout."""
    return operation("time_out_next_v1(text[])", queues, reply=reading(bool))


def hurry_waits(job_ids: list[int], kinds: list[str]) -> Operation[bool]:
    """For tests. Returns whether one of these running jobs had such a wait with a due time."""
    return operation("hurry_waits_v1(bigint[], text[])", job_ids, kinds, reply=reading(bool))
