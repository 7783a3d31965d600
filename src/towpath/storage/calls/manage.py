"""What an operator changes."""

from dataclasses import replace
from typing import Literal

from msgspec import Raw, Struct, json

from towpath.model import checks, filters
from towpath.model.options import UNSET, Rate, Unset, check_rate, stored_limits
from towpath.model.records import Enqueued
from towpath.storage.calls import produce
from towpath.storage.calls.operation import Operation, decoder, operation, query, reading

Action = Literal["cancel", "update", "replay", "purge", "erase"]
Changes = dict[str, object]


class Refused(Struct):
    id: int
    reason: str


class Changed(Struct):
    done: int
    running: int
    busy: list[int]
    refused: list[Refused]


class Erased(Struct):
    done: int
    left: list[int]  # they are running or locked, or have relatives
    relatives: list[int]


def mark_erased(ids: list[int]) -> Operation[bool]:
    return query("mark_erased_v1", ids, reply=reading(bool))


def left_erased() -> Operation[list[int]]:
    return query("left_erased_v1", reply=reading(list[int]))


def erase(ids: list[int], spared: list[int]) -> Operation[Erased]:
    return operation("erase_v1", ids, spared, reply=reading(Erased), repeatable=True)


class StoredText(Struct):
    row: str
    was: str  # a digest, by which a change since is noticed
    text: str


class Stale(Struct):
    kind: str
    rows: list[StoredText]
    next: Raw  # null after a column's last page


def read_to_reseal(source: int, after: bytes) -> Operation[Stale | None]:
    page = query("read_to_reseal_v1", source, after, reply=decoder(Stale | None))
    return replace(page, stays_sealed=True)


def write_resealed(source: int, rows: list[StoredText]) -> Operation[int]:
    return operation("write_resealed_v1", source, json.encode(rows), reply=reading(int))


def rerun(job_id: int, from_step: str | None) -> Operation[list[Enqueued]]:
    name = checks.optional_name("from_step", from_step)
    return operation("rerun_v1", job_id, name, reply=produce.enqueued)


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
