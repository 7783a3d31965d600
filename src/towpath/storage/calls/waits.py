"""Joins, events and families."""

from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import astuple

from towpath.errors import WrongStatus, no_such_job
from towpath.model import checks, codec, exceptions, sealed, values
from towpath.model.family import Family, StepInfo, StepRow, Steps
from towpath.model.records import Enqueued
from towpath.storage.calls import produce
from towpath.storage.calls.operation import Operation, operation, query, reading
from towpath.storage.calls.wire import Fence, JobSpec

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
    return query("news_of_waits_v1", msgspec.json.encode(described), reply=reading(list[News]))


def dependencies(job_id: int) -> Operation[Counts]:
    return query("dependencies_v1", job_id, reply=reading(Counts))


def add_children(fence: Fence, name: str, specs: list[JobSpec]) -> Operation[list[Enqueued]]:
    """Adds the last children of a join. Sent again, it finds the join closed and stores nothing."""
    children = name, *produce.batch(specs), produce.any_dependent(specs)
    return operation(
        "add_children_v1", *astuple(fence), *children, reply=produce.enqueued, repeatable=True
    )


def joined_page(job_id: int, name: str, after: int, whole: bool) -> Operation[JoinedPage]:
    return query("joined_page_v1", job_id, name, after, whole, reply=reading(JoinedPage))


def send_event(job_id: int, name: str, value: object) -> Operation[bool]:
    def first(reply: bytes) -> bool:
        sent = reading(_Sent)(reply)
        if sent.status is None:
            raise no_such_job(job_id)
        if sent.first is None:
            raise WrongStatus(f"Job {job_id} is {sent.status}, so it can take no event.")
        return sent.first

    return operation(
        "send_event_v1",
        checks.job_id(job_id),
        checks.name("An event's name", name),
        *values.encode_event(value),
        reply=first,
    )


def get_family(job_id: int, most: int | None = None) -> Operation[Family]:
    """With `most`, it counts only that many, nearest first."""
    return query("get_family_v1", checks.job_id(job_id), most, reply=reading(Family))


def get_steps(job_id: int, most: int = 100) -> Operation[Steps]:
    return query("get_steps_v1", checks.job_id(job_id), most, reply=reading(Steps))


def get_whole_steps(job_id: int) -> Operation[list[StepInfo]]:
    def described(reply: bytes) -> list[StepInfo]:
        return [_step_info(row) for row in reading(Steps)(reply).steps]

    return query("get_steps_v1", job_id, None, reply=described)


def _step_info(row: StepRow) -> StepInfo:
    value, error = None, row.error
    if sealed.is_unopened(row.value) and row.status == "failed":
        error = "sealed"
    elif row.value is not None and row.status == "failed":
        error = msgspec.json.decode(row.value, type=exceptions.StoredError).error
    elif row.value is not None and row.status != "cancelled":
        value = codec.decode(row.kind, row.value)
    return StepInfo(
        row.name, row.kind, row.status, value, error, row.began_at, row.ended_at, row.undo_id
    )


def on_family(action: Literal["cancel", "replay"], job_id: int) -> Operation[bool]:
    """For the job, whatever its status, and all of its descendants. Workers finish a large one."""
    return operation("on_family_v1", action, checks.job_id(job_id), reply=reading(bool))


def time_out_next(queues: list[str] | None) -> Operation[bool]:
    """For tests. Returns whether there was a wait with a timeout."""
    return operation("time_out_next_v1", queues, reply=reading(bool))


def hurry_waits(job_ids: list[int], kinds: list[str]) -> Operation[bool]:
    """For tests. Returns whether one of these running jobs had such a wait with a due time."""
    return operation("hurry_waits_v1", job_ids, kinds, reply=reading(bool))
