"""Figures for each type of job, added up from stretches of the jobs that are stored."""

from datetime import datetime

from msgspec import Struct

from towpath.model import checks
from towpath.model.figures import TypeInfo
from towpath.storage.calls.operation import Operation, query, reading

STRETCH = 25_000  # jobs


class _Sums(Struct):
    type: str
    pending: int
    processing: int
    retrying: int
    completed: int
    dlq: int
    cancelled: int
    failures: int
    started: int
    waited: float
    longest_wait: float
    ran: float
    longest_run: float
    failed_for: float
    longest_failure: float
    queued: int
    in_line: float
    longest_in_line: float


class Stretch(Struct):
    types: list[_Sums]
    spent: list[tuple[str, str, str, int | float]]  # by type, quota and unit
    next: int | None


def measure(queue: str | None, since: datetime | None, before: int | None) -> Operation[Stretch]:
    return query(
        "measure_types_v1",
        checks.optional_name("queue", queue),
        None if since is None else checks.instant("since", since),
        before,
        STRETCH,
        reply=reading(Stretch),
    )


def add_up(stretches: list[Stretch]) -> list[TypeInfo]:
    by_type: dict[str, list[_Sums]] = {}
    spent: dict[str, dict[str, dict[str, int | float]]] = {}
    for stretch in stretches:
        for sums in stretch.types:
            by_type.setdefault(sums.type, []).append(sums)
        for type, quota, unit, amount in stretch.spent:
            units = spent.setdefault(type, {}).setdefault(quota, {})
            units[unit] = units.get(unit, 0) + amount
    return [_total(type, by_type[type], spent.get(type, {})) for type in sorted(by_type)]


def _total(type: str, parts: list[_Sums], spent: dict[str, dict[str, int | float]]) -> TypeInfo:
    completed, started = sum(p.completed for p in parts), sum(p.started for p in parts)
    failures, queued = sum(p.failures for p in parts), sum(p.queued for p in parts)
    return TypeInfo(
        type,
        pending=sum(p.pending for p in parts),
        processing=sum(p.processing for p in parts),
        retrying=sum(p.retrying for p in parts),
        completed=completed,
        dlq=sum(p.dlq for p in parts),
        cancelled=sum(p.cancelled for p in parts),
        failures=failures,
        mean_run=sum(p.ran for p in parts) / completed if completed else None,
        longest_run=max(p.longest_run for p in parts) if completed else None,
        mean_wait=sum(p.waited for p in parts) / started if started else None,
        longest_wait=max(p.longest_wait for p in parts) if started else None,
        spent=spent,
        mean_failed_run=sum(p.failed_for for p in parts) / failures if failures else None,
        longest_failed_run=max(p.longest_failure for p in parts) if failures else None,
        mean_quota_wait=sum(p.in_line for p in parts) / queued if queued else None,
        longest_quota_wait=max(p.longest_in_line for p in parts) if queued else None,
    )
