"""Enqueues a job for each tick of each schedule."""

import contextlib
import logging
from collections.abc import Collection
from datetime import datetime, timedelta

from towpath.errors import DatabaseUnavailable, InvalidInput
from towpath.runtime.reporting import log
from towpath.storage.calls import schedules
from towpath.storage.calls.schedules import Fired, Firing, Timing
from towpath.storage.transport.database import Database
from towpath.storage.transport.outage import MAINTENANCE_TIMEOUT, BatchSize

_BATCH = 50  # each is a subtransaction, and past 64 of those other sessions' reads get slower
_ROUNDS = 4  # then the other services get their turn
_WHILE_LOCKED = 0.1  # another process is at work on the one that is due
_ABSENCE = timedelta(seconds=10)  # with this long between batches, it was not working through them
_NAMED_IN_LOG = 5


class Cron:
    def __init__(self, database: Database, declared: Collection[str]) -> None:
        self._database = database
        self._declared = declared
        self._batch = BatchSize(_BATCH)
        self._unreadable: set[str] = set()
        self._failures: dict[str, str | None] = {}  # what has been logged about each schedule
        # The first and the latest of an unbroken series of batches, by the database's clock.
        self._busy: tuple[datetime, datetime] | None = None

    async def perform(self) -> float | None:
        execute = self._database.execute
        for name in list(self._unreadable):  # it may have been repaired since
            timing = await execute(schedules.get_timing(name), timeout=MAINTENANCE_TIMEOUT)
            with contextlib.suppress(InvalidInput):
                if timing is None or timing.recurrence():
                    self._unreadable.remove(name)
        for _ in range(_ROUNDS):
            claim = schedules.claim(list(self._declared), list(self._unreadable), self._batch.size)
            due = await execute(claim, timeout=MAINTENANCE_TIMEOUT)
            if not due.schedules:
                self._busy = None
                return (
                    _WHILE_LOCKED if due.next_in is not None and due.next_in <= 0 else due.next_in
                )
            unbroken = self._busy and abs(due.now - self._busy[1]) < _ABSENCE
            since = self._busy[0] if self._busy and unbroken else due.now
            self._busy = since, due.now
            firings = [plan for seen in due.schedules if (plan := self._plan(seen, since, due.now))]
            try:
                fired = await execute(schedules.fire(firings), timeout=MAINTENANCE_TIMEOUT)
            except DatabaseUnavailable:
                self._batch.failed()
                raise
            self._batch.succeeded()
            self._report(firings, fired)
        return 0

    def _plan(self, seen: Timing, busy_since: datetime, now: datetime) -> Firing | None:
        assert seen.next_at
        try:
            recurrence = seen.recurrence()
        except InvalidInput as error:
            self._unreadable.add(seen.name)
            log.error("This process cannot fire the schedule %r. %s", seen.name, error)
            return None
        # A tick that only had to wait for other schedules' ticks was not missed.
        ticks = recurrence.due(seen.next_at, now) or recurrence.due(
            seen.next_at, max(seen.next_at, busy_since)
        )
        return Firing(seen, ticks, recurrence.next_after(now))

    def _report(self, firings: list[Firing], fired: list[Fired]) -> None:
        for each in fired:
            if each.outcome == "failed" and self._failures.get(each.name) != each.reason:
                self._failures[each.name] = each.reason
                message = "The schedule %r could not be fired, and will be tried again: %s"
                log.error(message, each.name, each.reason)
            elif each.outcome == "fired":
                self._failures.pop(each.name, None)
                if each.reason:
                    log.error("The schedule %r missed a tick. %s", each.name, each.reason)

        moved_on = {each.name for each in fired if each.outcome == "fired"}
        dropped: dict[str, list[Timing]] = {}
        for firing in firings:
            if firing.seen.name in moved_on and firing.ticks[:1] != [firing.seen.next_at]:
                dropped.setdefault(firing.seen.catch_up, []).append(firing.seen)
        for catch_up, late in dropped.items():
            names = ", ".join(repr(each.name) for each in late[:_NAMED_IN_LOG])
            if (others := len(late) - _NAMED_IN_LOG) > 0:
                names += f" and {others} more"
            # With "latest", one job stands for all of the late ticks, as it is meant to.
            level = logging.INFO if catch_up == "latest" else logging.WARNING
            message = "Late ticks since %s got no job, as catch_up is %r: %s"
            log.log(level, message, late[0].next_at, catch_up, names)
