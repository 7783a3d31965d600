"""Serving what a Job asks of its run (port.py), through outages that the run's lease outlasts."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, Protocol, TypeVar

from towpath.errors import DatabaseUnavailable, TowpathError
from towpath.handler import port
from towpath.handler.registry import Registry
from towpath.handler.verdict import CannotOpen, Interruption, Refused
from towpath.model import sealed, values
from towpath.model.options import NewJob
from towpath.model.records import Enqueued, JobInfo
from towpath.runtime.blocking import promise, result_of
from towpath.runtime.clock import monotonic
from towpath.runtime.reporting import log
from towpath.storage import sealing
from towpath.storage.calls import journal, produce, quotas, read, waits
from towpath.storage.calls.operation import Operation, reading
from towpath.storage.calls.wire import Claimed, Fence, JobSpec
from towpath.storage.failures import ConnectionLost, TooSlow
from towpath.storage.transport import spending
from towpath.storage.transport.coalescer import coalescer_for
from towpath.storage.transport.database import Database
from towpath.storage.transport.grant import Grant

T = TypeVar("T")


_PAUSE = 0.2


class Served(Protocol):
    """The parts of a Run that this needs."""

    claimed: Claimed
    attempts_at_cursor: int  # which a checkpoint at the cursor that it began with does not renew
    lease_duration: float
    interruption: Interruption | None
    has_ended: bool

    @property
    def fence(self) -> Fence: ...

    @property
    def log_fields(self) -> dict[str, object]: ...

    def interrupt(self, reason: Interruption) -> bool: ...

    def as_stored(self, cursor: str) -> str: ...


class _Insistent:
    """Sends a call again and again for as long as the database is out of reach. A call that is
    itself too slow is given up on after two leases, since the database is renewing those.
    """

    __slots__ = ("_began", "_database", "_done", "_is_repeatable", "_run", "_start", "_warn_at")

    def __init__(self, run: Served, database: Database, is_repeatable: bool) -> None:
        self._run, self._database, self._is_repeatable = run, database, is_repeatable
        self._done, self._began, self._warn_at = promise(), monotonic(), 0.0

    def begin(self, start: Callable[["_Insistent"], object]) -> Future[Any]:
        self._start = start
        start(self)
        return self._done

    def settle(self, sent: Future[Any]) -> None:
        if error := sent.exception():
            self.set_exception(error)
        else:
            self.set_result(sent.result())

    def set_result(self, reply: Any) -> None:
        self._done.set_result(reply)

    def set_exception(self, error: BaseException) -> None:
        run, reactor, now = self._run, self._database.reactor, monotonic()
        is_late = now > self._began + 2 * run.lease_duration
        if (
            (isinstance(error, ConnectionLost | TooSlow) and (is_late or not self._is_repeatable))
            or run.interruption
            or run.has_ended
            or not isinstance(error, DatabaseUnavailable)
        ) or not reactor.soon(reactor.loop.call_later, _PAUSE, self._start, self):
            self._done.set_exception(error)
        elif now > (self._warn_at or self._began + min(run.lease_duration, 10)):
            self._warn_at = now + 60
            log.warning("%s is waiting for the database. %s", run, error, extra=run.log_fields)


class _Recording(_Insistent):
    """Runs share a statement, which passes over one that is busy. That one then goes alone."""

    __slots__ = ("record",)
    record: journal.Record

    def set_result(self, reply: journal.Recorded) -> None:
        if reply.fate == "busy":
            self._database.reactor.submit(self._alone()).add_done_callback(self.settle)
            return
        for write in self.record.writes if reply.fate == "stored" else ():
            if write.status == "ok" and write.kind == "step":
                self._run.claimed.attempts = self._run.attempts_at_cursor = 0
        self._done.set_result(reply)

    async def _alone(self) -> journal.Recorded:
        return (await self._database.execute(journal.record([self.record])))[0]


class Requests:
    """Made for one use, from any thread or loop."""

    __slots__ = ("_database", "_registry", "_run")

    def __init__(self, run: Served, database: Database, registry: Registry) -> None:
        self._run, self._database, self._registry = run, database, registry

    def insist(self, start: Callable[[], Future[T]], is_repeatable: bool = True) -> Future[T]:
        return _Insistent(self._run, self._database, is_repeatable).begin(
            lambda call: start().add_done_callback(call.settle)
        )

    def execute(self, operation: Operation[T], *, urgent: bool = False) -> Future[T]:
        database = self._database
        return self.insist(
            lambda: database.reactor.submit(database.execute(operation, urgent=urgent)),
            operation.repeatable,
        )

    def record(self, record: journal.Record) -> Future[journal.Recorded]:
        shared = coalescer_for(self._database, journal.record)
        is_load = record.waits is not None and record.waits.turn is None
        size = 100_000 if is_load else sum(map(len, record.values))  # bounds how many go at once
        if record.output:
            size += sum(len(each.value or "") for each in record.output)
        recording = _Recording(self._run, self._database, True)
        recording.record = record
        return recording.begin(partial(shared.send, record, size))

    async def checkpoint(self, request: port.Checkpoint) -> list[Enqueued]:
        fence, cursor, group = self._run.fence, request.cursor, request.group

        def send(specs: list[JobSpec]) -> Awaitable[list[Enqueued]]:
            stored = self._run.as_stored(cursor)
            return result_of(self.execute(produce.checkpoint(fence, stored, specs, group)))

        added = await self._registry.submit(request.jobs, send)
        run = self._run
        run.claimed.attempts = run.attempts_at_cursor if cursor == run.claimed.cursor else 0
        return added

    async def seal(self, operation: Operation[T]) -> Operation[T]:
        async def attempt() -> Operation[T]:
            return sealing.seal(cipher, operation)

        if (cipher := self._database.settings.cipher) is None:
            return operation
        return await result_of(self.insist(lambda: self._database.reactor.submit(attempt())))

    async def add_children(self, name: str, jobs: list[NewJob]) -> None:
        fence = self._run.fence
        await self._registry.submit(
            jobs, lambda specs: result_of(self.execute(waits.add_children(fence, name, specs)))
        )

    async def prepare(self, jobs: list[NewJob]) -> list[JobSpec]:
        prepared: list[JobSpec] = []

        async def keep(specs: list[JobSpec]) -> list[Enqueued]:
            prepared.extend(specs)
            return []

        await self._registry.submit(jobs, keep)
        return prepared

    async def read_joined(self, request: port.ReadJoined) -> tuple[list[Any], int | None]:
        wanted = waits.joined_page(self._run.claimed.id, request.name, request.after, request.whole)
        page = await result_of(self.execute(wanted))
        if request.whole:
            cipher = self._database.settings.cipher
            replies = [sealing.open_reply(cipher, text.encode()) for text in page.items]
            if any(sealed.is_unopened(job.result) for job in map(reading(JobInfo), replies)):
                raise CannotOpen
            return [*map(read.job_info, replies)], page.next
        if sealed.UNOPENED in page.items:
            raise CannotOpen
        converters = {type: self._registry.result_type(type) for type in set(page.types)}
        results = []
        for type, text in zip(page.types, page.items, strict=True):
            try:
                results.append(values.read_result(converters[type], text))
            except ValueError as problem:
                raise Refused(
                    f"The result of a job of type {type!r} {str(problem).rstrip('.')}. Make what "
                    "that task returns fit its annotation, or read the JSON through jobs()."
                ) from None
        return results, page.next

    def spend(self, item: quotas.Item) -> Future[quotas.Answer]:
        if isinstance(item, quotas.Request):
            return self.insist(lambda: spending.send(self._database, item))
        return spending.send(self._database, item)  # applying one twice could overshoot the limit

    async def acquire(self, request: port.Acquire, grants: dict[int, Grant]) -> int | None:
        run, reactor = self._run, self._database.reactor

        async def attempt() -> int | None:
            grant = Grant(
                self._database, request.name, request.ttl, lambda: run.interrupt("lease_lost")
            )
            reply = await grant.acquire(request.limit, run.fence, request.others, request.turn)
            if (token := reply.token) is not None:
                grants[token] = grant
                if is_abandoned or run.has_ended:
                    grant.release()
            return token

        is_abandoned = False
        acquired = self.insist(lambda: reactor.submit(attempt()))
        try:
            return await result_of(acquired)
        except asyncio.CancelledError:
            is_abandoned = True
            if acquired.done() and not acquired.exception() and (token := acquired.result()):
                grants[token].release()
            raise

    async def refuse_parked(self, error: Exception) -> None:
        """On the reactor, for a run that may have been reported already."""
        refusal = journal.refuse_parked(self._run.fence, f"{type(error).__name__}: {error}")
        log.error("%s is refused: %s", self._run, error, extra=self._run.log_fields)
        for _ in range(300):
            with contextlib.suppress(TowpathError):
                if await self._database.execute(refusal):
                    return
            await asyncio.sleep(_PAUSE)
