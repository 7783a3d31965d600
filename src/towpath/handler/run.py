"""One run of a job, from its claim until its outcome is stored."""

import asyncio
import contextlib
import contextvars
import math
import os
import secrets
import socket
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeVar

from towpath.errors import DatabaseUnavailable
from towpath.handler import awaiting, port
from towpath.handler.registry import Registry
from towpath.handler.requests import Requests
from towpath.handler.stays import Stays
from towpath.handler.verdict import Closing, Interruption, stronger
from towpath.model import sealed
from towpath.model.policy import Policy, WorkerSettings
from towpath.runtime.blocking import promise, result_of
from towpath.runtime.clock import monotonic
from towpath.runtime.platform import on_reactor
from towpath.runtime.reactor import closed
from towpath.runtime.threads import Ending
from towpath.storage.calls import journal
from towpath.storage.calls.wire import Claimed, Declared, Fate, Fence, Outcome, WorkerSpec
from towpath.storage.transport.database import Database
from towpath.storage.transport.grant import Grant

T = TypeVar("T")

_UNDECLARED = Declared()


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
    wake: asyncio.Event = field(default_factory=asyncio.Event)  # there may be reason to fetch
    runs_closed: asyncio.Event = field(default_factory=asyncio.Event)  # `held` may have shrunk
    stopping: asyncio.Event = field(default_factory=asyncio.Event)
    give_up_at: float = math.inf  # when a stopping worker interrupts what is still running
    is_loop_ending: bool = False  # the handlers' loop has cancelled every task
    claiming: int = 0  # slots that the claim under way may fill, beyond those that it frees
    stays: Stays = field(init=False)
    declared: dict[str, Declared] = field(init=False)

    def __post_init__(self) -> None:
        self.declared = self.registry.declarations()
        self.stays = Stays(
            self.database, lambda: self.room() - self.claiming, self._count_stalled, self.wake
        )

    def room(self) -> int:
        """The slots that no run has."""
        return self.settings.concurrency - len(self.held) + len(self.stays.away)

    def _count_stalled(self, reply: Callable[[int], None]) -> None:
        def count() -> None:
            self.database.reactor.soon(reply, sum(map(awaiting.is_at_lock, tasks)))

        tasks = [run.task for run in self.held if run.task and run not in self.stays.away]
        self.on_loop(count)

    def stop(self, timeout: float | None) -> None:
        if timeout is not None:
            self.give_up_at = min(self.give_up_at, monotonic() + timeout)
        self.stopping.set()
        self.runs_closed.set()
        self.stays.stop()
        for run in self.held:
            if stop := run.stop:
                stop()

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
            declared=self.declared,
            has_cipher=self.database.settings.cipher is not None,
        )

    def on_loop(self, callback: Callable[..., object], *arguments: object) -> bool:
        """Runs `callback` on the handlers' loop. Returns False, and does not, if that is closed."""
        with contextlib.suppress(RuntimeError):
            self.loop.call_soon_threadsafe(callback, *arguments)
            return True
        return False


class Run:
    """In a worker's own process, it is its Job's port."""

    # Defaults live on the class, since most runs never change them.
    interruption: Interruption | None = None
    closing: Closing | None = None
    has_begun = False  # its handler has been called
    was_waiting = False  # when it was interrupted
    has_ended = False
    has_lost_lease = False
    completing = False  # its handler has called job.complete
    pledges: Mapping[str, str] = {}  # by transaction: what rests on it, in words
    quarantined = False
    is_in_child = False
    started_at: float | None = None
    task: asyncio.Task[None] | None = None
    # Its executor's, for any thread. Called whenever there may be a reason to stop its handler.
    stop: Callable[[], object] | None = None
    # The thread that runs or watches its handler, and its own place among that call's jobs.
    thread: tuple[Future[list[Ending]], int] | None = None
    other_threads: Sequence[Future[Any]] = ()  # those that it was awaiting when it was stopped
    error: BaseException | None = None
    variables: contextvars.Context | None = None  # its handler's, when that failed
    fault: BaseException | None = None  # something that it started tried to end the worker
    logged: Sequence[str] = ()  # its last lines
    sealed_cursor: str | None = None  # the one that it began with, as stored
    outcome: Outcome | None = None
    fate: Fate | None = None
    duration = 0.0
    _timer: asyncio.TimerHandle | None = None
    _time_left: float | None = None  # of its timeout, while that clock is stopped
    _grants: dict[int, Grant] | None = None
    _has_watched = False
    _cursor_and_tag = "", ""  # the latest that it has sealed
    _undoable: frozenset[journal.Key] = frozenset()  # such steps, from their beginning until stored
    _is_cancel_due = False  # it is put off until those have ended

    def __init__(self, context: Context, claimed: Claimed, token: int, claimed_at: float) -> None:
        self.context = context
        self.claimed = claimed
        self.token = token
        self.renewed_at = claimed_at  # when the request went out, which errs on the safe side
        self.lease_duration = claimed.lease_duration or context.settings.lease
        declared = context.declared.get(claimed.type, _UNDECLARED)
        claimed.max_attempts = claimed.max_attempts or declared.max_attempts
        claimed.timeout = claimed.timeout or declared.timeout
        claimed.on_crash = claimed.on_crash or declared.on_crash
        self.attempts_at_cursor = claimed.attempts

    @property
    def fence(self) -> Fence:
        return Fence(self.claimed.id, self.token, self.context.worker_id)

    @property
    def schema(self) -> str:
        return self.context.database.settings.schema

    @property
    def resources(self) -> Mapping[str, Any]:
        return self.context.resources

    @property
    def retry_on(self) -> tuple[type[BaseException], ...] | None:
        handler = self.context.registry.handlers.get(self.claimed.type)
        return handler.retry_on if handler else None

    @property
    def is_draining(self) -> bool:
        return self.context.give_up_at < math.inf or self._is_cancel_due

    @property
    def log_fields(self) -> dict[str, object]:
        job = self.claimed
        return {"job_id": job.id, "job_type": job.type, "job_queue": job.queue}

    @property
    def requests(self) -> Requests:
        return Requests(self, self.context.database, self.context.registry)

    def as_stored(self, cursor: str) -> str:
        """Sealed anew, a cursor that is stored already would pass for progress."""
        if self.context.database.settings.cipher is None:
            return cursor
        if cursor == self.claimed.cursor and self.sealed_cursor:
            return sealed.tagged(cursor, sealed.tag_of(self.sealed_cursor))
        if cursor != self._cursor_and_tag[0]:
            self._cursor_and_tag = cursor, secrets.token_hex(16)
        return sealed.tagged(*self._cursor_and_tag)

    def __str__(self) -> str:
        return f"Job {self.claimed.id} ({self.claimed.type!r})"

    # On the reactor

    def interrupt(self, reason: Interruption) -> bool:
        """The first reason stands. Returns whether this is the first."""
        if self.outcome:
            return False
        # A step that is blocked in a wait might never end.
        if reason == "cancelled" and self._undoable and not self.context.stays.is_resting(self):
            self._is_cancel_due = True
            return False
        if is_first := self.interruption is None:
            self.was_waiting = self.context.stays.is_between_steps(self)
        self.interruption = self.interruption or reason
        self.has_lost_lease |= reason == "lease_lost"
        if stop := self.stop:
            stop()
        self.context.stays.release(self)
        return is_first

    def set_clock(self, is_running: bool) -> None:
        """Its timeout does not count the time in which it only waits."""
        loop = self.context.database.reactor.loop
        if is_running and self._time_left is not None and not self.outcome:
            self._timer = loop.call_later(self._time_left, self.interrupt, "timed_out")
            self._time_left = None
        elif not is_running and self._timer:
            self._timer.cancel()
            self._time_left, self._timer = self._timer.when() - loop.time(), None

    def forget(self) -> None:
        """The database has ruled on its outcome."""
        context = self.context
        context.held.discard(self)
        if self._timer:
            self._timer.cancel()
        if self._has_watched:
            context.stays.release(self)
            context.stays.away.discard(self)

    # From any thread

    def begin(self) -> None:
        """As its handler is called."""
        self.has_begun = True
        if self.claimed.timeout:
            self._time_left = self.claimed.timeout
            self.context.database.reactor.soon(self.set_clock, True)

    def release_leases(self) -> list[Future[None]]:
        """Those that its handler did not see released, as when its process was killed."""
        grants, self._grants = self._grants, None
        return [grant.release() for grant in list(grants.values())] if grants else []

    # Its Job's port

    def close(self, closing: Closing) -> None:
        was_parked = self.closing is not None and self.closing.kind == "parked"
        self.closing = stronger(self.closing, closing)
        if was_parked and closing.error and self.has_ended:
            self.context.database.reactor.submit(self.requests.refuse_parked(closing.error))

    async def call(self, request: port.Request[T]) -> T:
        reply: Any = None
        requests = self.requests
        match request:
            case port.Execute(operation, skip_in_outage=True):
                with contextlib.suppress(DatabaseUnavailable):
                    reply = await self.context.database.call(operation)
            case port.Execute(operation):
                reply = await result_of(requests.execute(operation))
            case port.AsStored(cursor):
                reply = self.as_stored(cursor)
            case port.Seal(operation):
                reply = await requests.seal(operation)
            case port.Checkpoint():
                reply = await requests.checkpoint(request)
            case port.AddChildren(name, jobs):
                await requests.add_children(name, jobs)
            case port.Prepare(jobs):
                reply = await requests.prepare(jobs)
            case port.ReadJoined():
                reply = await requests.read_joined(request)
            case port.BeginCompletion():
                self.completing = True
            case port.Acquire():
                self._grants = {} if self._grants is None else self._grants
                reply = await requests.acquire(request, self._grants)
            case port.Release(token):
                reply = await self._release(token)
        return reply  # type: ignore[no-any-return]

    def send(self, message: port.Message[T]) -> Future[T]:
        sent: Future[Any]
        match message:
            case port.Record(record):
                sent = self._record(record)
            case port.Spend(item):
                sent = self.requests.spend(item)
            case port.ReadValues(keys):
                sent = self.requests.execute(journal.read_values(self.claimed.id, keys))
            case port.Watch() | port.Resume():
                self._has_watched, sent = True, promise()
                if not self.context.database.reactor.soon(self._to_stays, message, sent):
                    sent.set_exception(closed())
            case _:
                self._note(message)
                (sent := promise()).set_result(None)
        return sent

    def _record(self, record: journal.Record) -> Future[journal.Recorded]:
        """A cancel lets a step that can be undone finish, since its undo needs its value."""
        if not self._undoable and not any(write.undo for write in record.writes):
            return self.requests.record(record)

        def note_stored(_: object) -> None:
            self._undoable -= ended
            if self._is_cancel_due and on_reactor():
                self.interrupt("cancelled")
            elif self._is_cancel_due:
                self.context.database.reactor.soon(self.interrupt, "cancelled")

        keys = {(w.kind, w.name, w.occurrence): w for w in record.writes}
        ended = {key for key, w in keys.items() if w.status or w.cancelled_after is not None}
        self._undoable |= {key for key, write in keys.items() if write.undo}
        (sent := self.requests.record(record)).add_done_callback(note_stored)
        return sent

    def _to_stays(self, message: port.Watch | port.Resume, sent: Future[Any]) -> None:
        if self.has_ended:
            return
        if isinstance(message, port.Watch):
            self.context.stays.watch(self, message, sent)
            if self._is_cancel_due:
                self.interrupt("cancelled")
        else:
            self.context.stays.resume(self, sent)

    def _note(self, message: object) -> None:
        match message:
            case port.Pledged(transaction, what):
                self.pledges = {**self.pledges, transaction: what}
            case port.CoolDown(token, duration) if grant := (self._grants or {}).get(token):
                grant.cool_down(duration)

    async def _release(self, token: int) -> bool:
        if (grant := (self._grants or {}).get(token)) is None:
            return False
        released = grant.release()
        # An interrupted handler has to end on time even with the database out of reach, and is not
        # stopped twice. The completer then waits for the release in its place.
        if not self.interruption:
            await result_of(released)
            if self._grants:
                self._grants.pop(token, None)
        return not grant.lost
