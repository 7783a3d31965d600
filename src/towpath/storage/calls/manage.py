"""What an operator changes."""

from typing import Literal

from msgspec import Struct

from towpath.model import checks, filters
from towpath.model.options import UNSET, Rate, Unset, check_rate, stored_limits
from towpath.storage.calls.operation import Operation, decoder, operation, reading

Action = Literal["cancel", "update", "replay", "purge"]
Changes = dict[str, object]


class Refused(Struct):
    id: int
    reason: str


class Changed(Struct):
    done: int
    running: int
    busy: list[int]
    refused: list[Refused]


def on_job(action: Literal["cancel", "replay", "purge", "run_now"], job_id: int) -> Operation[bool]:
    return operation(f"{action}_v1", checks.job_id(job_id), reply=reading(bool))


def cancel_at_commit(job_id: int) -> Operation[bool | None]:
    """For a caller's transaction. The reply says whether the job is unfinished so far, and is None
    if there is no such job.
    """
    return operation("cancel_at_commit_v1", checks.job_id(job_id), reply=decoder(bool | None))


def change_jobs(
    action: Action, ids: list[int], only: filters.Stored, changes: Changes
) -> Operation[Changed]:
    return operation("change_jobs_v1", action, ids, only, changes, reply=reading(Changed))


def limits(field: str, cap: int | Unset | None, rate: Rate | Unset | None) -> Changes:
    if cap is not UNSET and cap is not None:
        checks.integer(field, cap, 1)
    if rate is not UNSET:
        check_rate(rate)
    return stored_limits(cap, rate)


def set_queue(name: str, changes: Changes) -> Operation[bool]:
    return operation(
        "set_queue_v1",
        checks.name("queue", name),
        changes,
        reply=reading(bool),
        repeatable=True,
    )


def set_lane(queue: str, key: str, changes: Changes) -> Operation[bool]:
    return operation(
        "set_lane_v1",
        checks.name("queue", queue),
        checks.name("lane", key),
        changes,
        reply=reading(bool),
        repeatable=True,
    )
