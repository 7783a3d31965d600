"""The worker's half on the reactor: starts its parts, and stops them in order."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import Future
from typing import Any

from towpath.errors import TowpathError
from towpath.handler.run import Context, Run
from towpath.model import checks
from towpath.model.words import counted
from towpath.runtime.blocking import promise
from towpath.runtime.clock import monotonic
from towpath.runtime.reactor import wait_for
from towpath.runtime.reporting import log
from towpath.storage.calls import work
from towpath.storage.transport.listener import Listener
from towpath.storage.transport.outage import Outage, once_admitted
from towpath.worker import heartbeat
from towpath.worker.dispatcher import Dispatcher
from towpath.worker.fetching import fetcher
from towpath.worker.fetching.exchange import Exchange
from towpath.worker.maintenance import Maintenance
from towpath.worker.runner import Runner

_GRACE = 2  # for interrupted handlers to stop, and then again for the last words to the database


class Engine:
    def __init__(self, context: Context, child_setup: Callable[[], Callable[[], object]]) -> None:
        settings, registry = context.settings, context.registry
        self._context = context
        self._database = context.database
        self._outage = Outage()
        self._outage.on_fatal = lambda: context.stop(0)
        self._spec = context.spec()
        self._maintenance = Maintenance(
            self._database,
            registry,
            context.policy,
            settings.recovery_interval,
            self._outage,
            settings.queues,
        )
        self._exchange = Exchange(context)
        self._heartbeat = heartbeat.Heartbeat(context, self._outage, self._spec)
        self.runner = Runner(context, self._exchange.completer.add, child_setup)
        self._dispatcher = Dispatcher(
            context, self._heartbeat, self.runner, lambda: self._exchange.claim_in_flight
        )
        self._fetcher = fetcher.Fetcher(
            context, self._outage, self._exchange, self._dispatcher, self._maintenance.backlog_found
        )
        self._listener = Listener(self._database, self._notified, self._catch_up)
        self._stopping = context.stopping
        self.started: Future[None] = promise()
        self.gave_up: Future[None] = promise()  # it stops waiting for handlers that will not stop

    def is_ready(self) -> bool:
        """Running, in touch with the database, and not shutting down."""
        failing = map(self._outage.is_failing, (fetcher.NAME, heartbeat.NAME))
        return self.started.done() and not self._stopping.is_set() and not any(failing)

    def is_stuck(self) -> bool:
        return self._heartbeat.is_stuck()

    async def run(self) -> None:
        reactor = self._database.reactor
        starting = reactor.spawn(once_admitted(self._register, self._outage))
        async with self._running(self._stopping.wait()) as (stopping,):
            await asyncio.wait([starting, stopping], return_when=asyncio.FIRST_COMPLETED)
        if starting.cancel():
            return
        starting.result()
        # What renews leases and records outcomes goes last.
        async with self._running(self._heartbeat.renew(), self._heartbeat.watch()):
            parts = (
                self._fetcher,
                self._listener,
                self._dispatcher.quarantine,
                self._dispatcher.watchdog,
            )
            stays = self._context.stays.run(self._context.settings.polling_interval)
            helpers = self._fetcher.complete_overflow(), self._poll_for_cancels(), stays
            async with self._running(*(part.run() for part in parts), *helpers):
                async with self._running(self._maintenance.run()):
                    log.info("Worker %d is running: %s", self._context.worker_id, self._summary())
                    self.started.set_result(None)
                    await self._stopping.wait()
                await self._drain()
        with contextlib.suppress(TowpathError, TimeoutError):
            async with asyncio.timeout(_GRACE):
                await self._database.execute(work.stop_worker(self._context.worker_id))
        if self._outage.fatal:
            raise self._outage.fatal
        log.info("Worker %d has stopped", self._context.worker_id)

    async def _register(self) -> None:
        await self._maintenance.begin()
        register = work.register_worker(None, self._spec)
        self._context.worker_id = await self._database.execute(register)

    def _summary(self) -> str:
        queues = self._spec.queues
        where = "all queues" if queues is None else "queues " + ", ".join(map(repr, queues))
        types = counted(len(self._spec.types), "job type")
        return f"{where}, concurrency {self._spec.concurrency}, {types}"

    @contextlib.asynccontextmanager
    async def _running(
        self, *parts: Coroutine[Any, Any, object]
    ) -> AsyncIterator[list[asyncio.Task[object]]]:
        """A part that fails takes the worker down with it, rather than leaving it half alive."""
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(part) for part in parts]
            yield tasks
            for task in tasks:
                task.cancel()

    async def _drain(self) -> None:
        held = self._context.held
        for run in self._dispatcher.quarantine.candidates:
            run.interrupt("shutdown")
        self._context.on_loop(self.runner.start_batches)
        if running := sum(not run.outcome for run in held):
            log.info("Waiting for %d running job(s) to finish", running)
        if await self._drained(lambda: self._context.give_up_at):
            return
        for run in held:
            run.interrupt("shutdown")
        grace_ends = monotonic() + _GRACE + max(map(self._own_grace, held), default=0)
        if await self._drained(lambda: grace_ends):
            return
        for run in held:
            fate = "could not be recorded" if run.outcome else "has not stopped"
            message = "%s %s. If this process ends now, it runs again once its lease expires."
            log.warning(message, run, fate, extra=run.log_fields)
        self.gave_up.set_result(None)
        await self._drained(lambda: float("inf"))

    def _own_grace(self, run: Run) -> float:
        handler = self._context.registry.handlers.get(run.claimed.type)
        return checks.seconds(handler.grace) if handler and handler.grace else 0

    async def _drained(self, deadline: Callable[[], float]) -> bool:
        while True:
            self._context.runs_closed.clear()
            now = monotonic()
            # With the database out of reach, an outcome is waited for only while its lease lasts.
            if not self._exchange.claim_in_flight and all(
                run.outcome and self._is_beyond_recording(run, now) for run in self._context.held
            ):
                return True
            if now >= deadline():
                return False
            await wait_for(self._context.runs_closed, min(deadline() - now, 0.25))

    def _is_beyond_recording(self, run: Run, now: float) -> bool:
        has_lapsed = self._outage.fatal is not None or self._heartbeat.lapses_at(run) < now
        return has_lapsed and self._outage.is_failing(fetcher.NAME)

    def _notified(self, kind: str, subject: str) -> None:
        queues = self._spec.queues
        if kind == "work" and (queues is None or subject in queues):
            self._fetcher.notify(subject)
        elif kind == "idle":
            self._fetcher.cooldown.announced(subject)
        elif kind == "cancel" and subject == str(self._context.worker_id):
            self._dispatcher.cancel_heard = self._exchange.claim_in_flight
            self._heartbeat.hurry()
        elif kind == "answer" and subject == str(self._context.worker_id):
            self._context.stays.notified.set()
        elif kind == "schedule":
            self._maintenance.schedules_changed.set()
        elif kind == "sweep":
            self._maintenance.sweep_begun.set()

    def _catch_up(self) -> None:
        self._fetcher.notify(None)
        self._context.stays.notified.set()
        self._maintenance.schedules_changed.set()
        self._heartbeat.hurry()

    async def _poll_for_cancels(self) -> None:
        while True:
            await asyncio.sleep(max(self._context.settings.polling_interval, 0.25))
            if self._context.held and not self._listener.listening:
                self._heartbeat.hurry()
