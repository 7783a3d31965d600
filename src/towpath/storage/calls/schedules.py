"""Storing recurring jobs, steering them, and firing them."""

from collections.abc import Mapping
from datetime import datetime
from typing import Literal

import msgspec
from msgspec import Struct

from towpath.model import checks
from towpath.model.records import Enqueued, StoredCatchUp
from towpath.model.recurrence import Recurrence
from towpath.storage.calls.operation import Operation, decoder, operation, query, reading
from towpath.storage.calls.wire import JobSpec

Definition = tuple[JobSpec, Recurrence]


class Timing(Struct):
    name: str
    cron: str | None
    every: float | None
    timezone: str
    catch_up: StoredCatchUp
    next_at: datetime | None

    def recurrence(self) -> Recurrence:
        """Raises InvalidInput if this machine cannot read it, as when it lacks the time zone."""
        return Recurrence(self.cron, self.every, self.timezone, self.catch_up)


class DueSchedules(Struct):
    now: datetime
    schedules: list[Timing]
    next_in: float | None  # given only if none is due


class Firing(Struct):
    seen: Timing
    ticks: list[datetime]
    next_at: datetime | None


class Fired(Struct):
    name: str
    outcome: Literal["fired", "locked", "failed"]
    reason: str | None


def set_schedules(
    definitions: Mapping[str, Definition],
    now: datetime,
    *,
    in_code: bool,
    by_scheduler: bool = False,
) -> Operation[bool]:
    rows = [
        {
            "name": name,
            "cron": recurrence.cron,
            "every": None if recurrence.every is None else checks.seconds(recurrence.every),
            "timezone": recurrence.timezone,
            "catch_up": recurrence.catch_up,
            "overlap": recurrence.overlap,
            "in_code": in_code,
            "by_scheduler": by_scheduler,
            "job": {**spec.options, "payload": spec.payload},
            "next_at": recurrence.next_after(now),
        }
        for name, (spec, recurrence) in definitions.items()
    ]
    return operation(
        "set_schedules_v1", msgspec.json.encode(rows), reply=reading(bool), repeatable=True
    )


def set_schedule(
    name: str, spec: JobSpec, recurrence: Recurrence, now: datetime, *, in_code: bool
) -> Operation[bool]:
    return set_schedules({name: (spec, recurrence)}, now, in_code=in_code)


def unschedule(name: str) -> Operation[bool]:
    return operation("unschedule_v1", name, reply=reading(bool))


def get_timing(name: str) -> Operation[Timing | None]:
    return query("get_timing_v1", name, reply=decoder(Timing | None))


def pause(name: str) -> Operation[bool]:
    return operation("pause_schedule_v1", name, reply=reading(bool))


def resume(name: str, seen: Timing | None, next_at: datetime | None) -> Operation[bool | None]:
    """Replies with None if the schedule's timing is no longer the one that was seen."""
    return operation(
        "resume_schedule_v1",
        name,
        seen,
        next_at,
        reply=decoder(bool | None),
    )


def run(name: str) -> Operation[Enqueued]:
    return operation("run_schedule_v1", name, reply=reading(Enqueued))


def missing(declared: list[str]) -> Operation[list[str]]:
    return query("missing_schedules_v1", declared, reply=reading(list[str]))


def claim(declared: list[str], passed: list[str], limit: int) -> Operation[DueSchedules]:
    return operation(
        "claim_schedules_v1",
        declared,
        passed,
        limit,
        reply=reading(DueSchedules),
        repeatable=True,
    )


def fire(firings: list[Firing]) -> Operation[list[Fired]]:
    return operation(
        "fire_schedules_v1",
        msgspec.json.encode(firings),
        reply=reading(list[Fired]),
        repeatable=True,
    )
