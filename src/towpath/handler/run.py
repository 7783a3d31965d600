"""One run of a job, from its claim until it is handed in."""

import asyncio
import contextlib
import contextvars
import os
import random
import socket
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from msgspec.structs import replace

from towpath.errors import DatabaseUnavailable, LeaseLost
from towpath.handler.registry import Registry
from towpath.handler.verdict import Deferral, Deferred, Interruption
from towpath.model.options import NewJob
from towpath.model.policy import Policy, WorkerSettings
from towpath.model.records import Enqueued
from towpath.runtime.blocking import pause, result_of
from towpath.storage.calls import produce, quotas, waits, work
from towpath.storage.calls.operation import Operation
from towpath.storage.calls.wire import Claimed, Fate, Fence, JobSpec, Outcome, WorkerSpec
from towpath.storage.transport.database import Database
from towpath.storage.transport.grant import Grant
from towpath.storage.transport.shared import shared_by
from towpath.storage.transport.spender import Spender

P = ParamSpec("P")
T = TypeVar("T")
Item = TypeVar("Item")

_JOURNAL_BYTES = 100_000  # a guess, which bounds how many are read at once
# A deferral until then is a wait, which the database ends sooner. It is _never() in SQL.
_UNTIL_WOKEN = Deferral(until=datetime(9999, 12, 31, tzinfo=UTC))


@dataclass(slots=True)
class Context:
    """What the parts of one worker share."""

    database: Database
    registry: Registry
    policy: Policy
    settings: WorkerSettings
    loop: asyncio.AbstractEventLoop  # the handlers', not the reactor's
    worker_id: int = 0
    resources: dict[str, Any] = field(default_factory=dict)
    held: set["Run"] = field(default_factory=set)  # this and the rest are the reactor's alone
    wake: asyncio.Event = field(default_factory=asyncio.Event)  # there may be more to trade
    settled: asyncio.Event = field(default_factory=asyncio.Event)  # `held` may have shrunk
    stopping: asyncio.Event = field(default_factory=asyncio.Event)
    give_up_at: float = float("inf")  # when a stopping worker interrupts what is still running

    def stop(self, timeout: float | None) -> None:
        if timeout is not None:
            self.give_up_at = min(self.give_up_at, time.monotonic() + timeout)
        self.stopping.set()
        self.settled.set()

    def spec(self) -> WorkerSpec:
        return WorkerSpec(
            host=socket.gethostname(),
            pid=os.getpid(),
            queues=self.settings.queues,
            types=sorted(self.registry.handlers),
            schedules=sorted(self.registry.schedules),
            concurrency=self.settings.concurrency,
            global_concurrency=self.settings.global_concurrency,
            lease=self.settings.lease,
        )

    def on_loop(self, callback: Callable[..., object], *arguments: object) -> bool:
        """Runs `callback` on the handlers' loop. Returns False, and does not, if that is closed."""
        with contextlib.suppress(RuntimeError):
            self.loop.call_soon_threadsafe(callback, *arguments)
            return True
        return False


class Link(Protocol):
    """How a Job reaches its Run, whether from a loop, a thread, a child process or a test."""

    deferral: Deferral | None

    @property
    def interruption(self) -> Interruption | None: ...

    @property
    def worker_id(self) -> int: ...

    @property
    def lease_duration(self) -> float: ...

    @property
    def resources(self) -> Mapping[str, Any]: ...

    @property
    def retry_on(self) -> tuple[type[BaseException], ...] | None: ...

    def ask(
        self, method: Callable[Concatenate["Run", P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Calls a method of the Run, as in `ask(Run.set_progress, text)`."""


class Run:
    """In a worker's own process, it is the Link itself."""

    # Defaults live on the class, since most runs never change them.
    interruption: Interruption | None = None
    deferral: Deferral | None = None
    completing = False  # its handler has called job.complete
    on_trial = False
    started_at: float | None = None
    task: asyncio.Task[None] | None = None
    stop: Callable[[], object] | None = None  # how to make its handler stop, from the loop
    kill: Callable[[], object] | None = None  # the same for its child process, from anywhere
    thread: Future[Any] | None = None  # the thread that runs, or watches, its handler
    timer: asyncio.TimerHandle | None = None
    error: BaseException | None = None
    variables: contextvars.Context | None = None  # its handler's, when that failed
    fault: BaseException | None = None  # something that it started tried to end the worker
    logged: Sequence[str] = ()  # its last lines
    has_lost_lease = False  # perhaps after it was interrupted for another reason
    outcome: Outcome | None = None
    fate: Fate | None = None
    duration = 0.0
    _grants: dict[int, Grant] | None = None
    _spender: Spender | None = None
    _journal: Future[waits.Journal] | None = None

    def __init__(self, context: Context, claimed: Claimed, token: int, claimed_at: float) -> None:
        self.context = context
        self.claimed = claimed
        self.token = token
        self.renewed_at = claimed_at  # when the request went out, which errs on the safe side
        self.lease_duration = claimed.lease_duration or context.settings.lease

    @property
    def worker_id(self) -> int:
        return self.context.worker_id

    @property
    def resources(self) -> Mapping[str, Any]:
        return self.context.resources

    @property
    def retry_on(self) -> tuple[type[BaseException], ...] | None:
        handler = self.context.registry.handlers.get(self.claimed.type)
        return handler.retry_on if handler else None

    @property
    def fence(self) -> Fence:
        return Fence(self.claimed.id, self.token, self.worker_id)

    @property
    def log_fields(self) -> dict[str, object]:
        job = self.claimed
        return {"job_id": job.id, "job_type": job.type, "job_queue": job.queue}

    def __str__(self) -> str:
        return f"Job {self.claimed.id} ({self.claimed.type!r})"

    def interrupt(self, reason: Interruption) -> bool:
        """From the reactor. The first reason stands, and the handler is stopped only once."""
        if self.outcome:
            return False
        was_interrupted = self.interruption is not None
        self.interruption = self.interruption or reason
        self.has_lost_lease |= reason == "lease_lost"
        if (kill := self.kill) and (self.has_lost_lease or not was_interrupted):
            kill()  # a lost lease cuts a child's grace short
        if was_interrupted:
            return False
        self.context.on_loop(lambda: self.stop and self.stop())
        return True

    def start_timeout(self) -> None:
        def arm(timeout: float) -> None:
            if not self.outcome:
                self.timer = reactor.loop.call_later(timeout, self.interrupt, "timed_out")

        reactor = self.context.database.reactor
        if self.claimed.timeout:
            reactor.soon(arm, self.claimed.timeout)

    def release_leases(self) -> list[Future[None]]:
        """Those that its handler did not see released, as when its process was killed."""
        grants, self._grants = self._grants, None
        return [grant.release() for grant in grants.values()] if grants else []

    # What its Job asks of it, from the handler's thread or loop

    def ask(
        self, method: Callable[Concatenate["Run", P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        return method(self, *args, **kwargs)

    def defer(self, deferral: Deferral) -> None:
        if deferral.cursor is None and self.deferral:
            deferral = replace(deferral, cursor=self.deferral.cursor)
        self.deferral = deferral

    def park(self, delay: float | None = None) -> None:
        """Defers it until it is woken, or else by `delay`."""
        if delay is not None:
            self.defer(Deferral(delay=delay))
        # Another part of the handler may have asked to go on at a time, and that must come first.
        self.deferral = self.deferral or _UNTIL_WOKEN

    @property
    def is_parked(self) -> bool:
        return self.deferral is _UNTIL_WOKEN

    async def checkpoint(
        self, cursor: str, jobs: list[NewJob], group: str | None
    ) -> list[Enqueued]:
        def send(specs: list[JobSpec]) -> Awaitable[list[Enqueued]]:
            return self.context.database.call(
                produce.checkpoint(self.fence, cursor, specs)
                if group is None
                else waits.add_children(self.fence, group, specs, cursor)
            )

        added = await self.context.registry.submit(jobs, send)
        self.claimed.attempts = 0
        if self.deferral:  # one that was swallowed must not set the cursor back
            self.deferral = replace(self.deferral, cursor=None)
        return added

    async def add_children(self, name: str, jobs: list[NewJob]) -> None:
        call = self.context.database.call
        await self.context.registry.submit(
            jobs, lambda specs: call(waits.add_children(self.fence, name, specs))
        )

    async def journal(self) -> waits.Journal:
        def read() -> Awaitable[waits.Journal]:
            # Steps that begin together share one read.
            if self._journal is None or (self._journal.done() and self._journal.exception()):
                self._journal = self._share(waits.journals, self.claimed.id, _JOURNAL_BYTES)
            return result_of(self._journal)

        return await self._insist(read)

    async def step_value(self, name: str) -> str:
        if (text := await self._call(waits.step_value(self.claimed.id, name))) is None:
            raise LeaseLost(f"{self} no longer exists.")
        return text

    async def store_step(self, name: str, value: str) -> None:
        def send() -> Awaitable[str]:
            step = waits.Step(self.fence, name, value)
            return result_of(self._share(waits.store_steps, step, len(value)))

        while (fate := await self._insist(send)) == "busy":
            await pause(0.01)
        if fate != "stored":
            raise LeaseLost(f"{self} no longer holds its lease, so its step {name!r} was refused.")
        self.claimed.attempts = 0

    async def wait(
        self, kind: waits.WaitKind, name: str, due: float | datetime | None
    ) -> waits.Answer:
        return await self._call(waits.wait(self.fence, kind, name, due))

    async def joined_page(self, name: str, after: int, whole: bool) -> waits.JoinedPage:
        return await self._call(waits.joined_page(self.claimed.id, name, after, whole))

    def get_fence(self) -> Fence:
        return self.fence

    async def spend(self, request: quotas.Request) -> quotas.Answer:
        self._spender = self._spender or Spender(self.context.database)
        try:
            return await self._spender.request(request)
        except DatabaseUnavailable:  # the metered work has not begun, so this costs no attempt
            return quotas.Answer(wait=_after_outage())

    def correct(self, correction: quotas.Correction) -> None:
        assert self._spender
        self._spender.correct(correction)

    async def flush_corrections(self) -> None:
        # An interrupted handler has to end on time even with the database out of reach.
        if self._spender and not self.interruption:
            await self._spender.flush()

    def _share(
        self, build: Callable[[list[Item]], Operation[list[T]]], item: Item, size: int = 0
    ) -> Future[T]:
        return shared_by(self.context.database, build).add(item, size)

    async def _call(self, operation: Operation[T]) -> T:
        return await self._insist(lambda: self.context.database.call(operation))

    async def _insist(self, call: Callable[[], Awaitable[T]]) -> T:
        """Sits out an outage that the lease outlasts, so that it costs no step and no attempt."""
        give_up_at = time.monotonic() + 2 * self.lease_duration
        while True:
            try:
                return await call()
            except DatabaseUnavailable:
                if self.interruption or self.outcome or time.monotonic() > give_up_at:
                    raise
            await pause(0.2)

    async def set_progress(self, progress: str) -> None:
        # A missed report is no reason to fail the work that it reports on.
        with contextlib.suppress(DatabaseUnavailable):
            await self.context.database.call(work.set_progress(self.fence, progress))

    def begin_completion(self) -> tuple[str, Fence]:
        """Notes that the handler's transaction now decides. Returns the schema and the fence."""
        self.completing = True
        return self.context.database.settings.schema, self.fence

    async def acquire(self, name: str, limit: int, ttl: float) -> int:
        grant = Grant(self.context.database, name, ttl, lambda: self.interrupt("lease_lost"))
        try:
            reply = await grant.acquire(limit, self.fence)
        except DatabaseUnavailable:  # the guarded work has not begun, so this costs no attempt
            self.park(_after_outage())
            raise Deferred from None
        if reply.token is None:
            await self.wait_for_lease(name, limit)
            raise Deferred
        self._grants = {**(self._grants or {}), reply.token: grant}
        return reply.token

    async def wait_for_lease(self, name: str, limit: int) -> None:
        """Defers it until its turn comes."""
        request = quotas.LeaseRequest(self.fence, name, limit)
        try:
            await result_of(self._share(quotas.wait_for_leases, request))
            self.park()
        except DatabaseUnavailable:
            self.park(_after_outage())

    def cool_down(self, token: int, duration: float) -> None:
        if grant := self._grant(token):
            grant.cool_down(duration)

    def is_lost(self, token: int) -> bool:
        return (grant := self._grant(token)) is None or grant.lost

    async def release(self, token: int) -> bool:
        if (grant := self._grant(token)) is None:
            return False
        released = grant.release()
        # An interrupted handler has to end on time even with the database out of reach, and is not
        # stopped twice. The outbox then waits for the release in its place.
        if not self.interruption:
            await result_of(released)
            if self._grants:
                self._grants.pop(token, None)
        return not grant.lost

    def _grant(self, token: int) -> Grant | None:
        return (self._grants or {}).get(token)


def _after_outage() -> float:
    return random.uniform(0.1, 1)
