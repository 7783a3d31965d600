"""The background work that every worker and every Scheduler does. Any number may do it at once."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field

from towpath.errors import ConfigurationError
from towpath.handler.registry import Registry
from towpath.model.policy import Policy
from towpath.runtime.reactor import wait_for
from towpath.storage.calls import maintenance, read
from towpath.storage.failures import ReadOnly
from towpath.storage.transport.database import Database
from towpath.storage.transport.outage import MAINTENANCE_TIMEOUT, Outage
from towpath.worker.maintenance.batches import Batches
from towpath.worker.maintenance.cron import Cron
from towpath.worker.maintenance.declarations import DeclaredRetention, DeclaredSchedules
from towpath.worker.maintenance.pruner import Pruner
from towpath.worker.maintenance.rescuer import Rescuer
from towpath.worker.maintenance.stager import Stager

_LONGEST_TURN = 0.25
_LONGEST_START = 3


@dataclass(eq=False)
class _Service:
    name: str
    perform: Callable[[], Awaitable[float | None]]  # returns a pause, if shorter than the usual one
    wake: asyncio.Event = field(default_factory=asyncio.Event)
    after: "_Service | None" = None  # at the start, since it acts on what that one has done
    runs_at_start: bool = True
    pause: float | None = 0


class Maintenance:
    """Lives on the reactor. `queues` are the ones that its worker serves, or None for all; and
    `dedicated` says that it has no worker.
    """

    def __init__(
        self,
        database: Database,
        registry: Registry,
        policy: Policy,
        interval: float,
        outage: Outage,
        queues: list[str] | None = None,
        *,
        dedicated: bool = False,
    ) -> None:
        self._database = database
        self._interval = interval
        self._outage = outage
        self._dedicated = dedicated
        self._turns = asyncio.Lock()
        self.schedules_changed = asyncio.Event()
        self.backlog_found = asyncio.Event()
        self.sweep_begun = asyncio.Event()

        declared = DeclaredSchedules(database, registry, dedicated, self.schedules_changed.set)
        cron = Cron(database, declared.stored)
        follow_up = Batches(database, {maintenance.follow_up: 1000})
        self._services = [
            _Service("Storing the retention", DeclaredRetention(database, policy, queues).perform),
            store := _Service("Storing schedules", declared.perform),
            _Service("Firing schedules", cron.perform, self.schedules_changed, after=store),
            rescue := _Service("Rescuing jobs", Rescuer(database).perform),
            _Service(
                "Staging due jobs", Stager(database).perform, self.backlog_found, after=rescue
            ),
            expire := _Service(
                "Expiring jobs", Batches(database, {maintenance.expire: 1000}).perform
            ),
            _Service("Following up on families", follow_up.perform, self.sweep_begun, after=expire),
            _Service("Pruning", Pruner(database, policy).perform, runs_at_start=False),
        ]

    async def begin(self) -> None:
        """Runs before the first fetch, so that even a burst worker sees the effects. A service that
        fails or is slow is left to `run`.
        """
        await self._database.execute(read.now(), timeout=MAINTENANCE_TIMEOUT)
        first_runs: dict[_Service, asyncio.Task[Exception | None]] = {}

        async def run_once(service: _Service) -> Exception | None:
            if service.after:
                await first_runs[service.after]
            return await self._perform(service)

        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LONGEST_START), asyncio.TaskGroup() as group:
                for service in self._services:
                    if service.runs_at_start:
                        first_runs[service] = group.create_task(run_once(service))
        for task in first_runs.values():
            # A scheduler makes no other calls, from which it could learn of a wrong role or server.
            failure = None if task.cancelled() else task.result()
            if self._dedicated and isinstance(failure, ConfigurationError | ReadOnly):
                raise failure

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            for service in self._services:
                group.create_task(self._repeat(service))

    async def _repeat(self, service: _Service) -> None:
        while True:
            pause = self._interval if service.pause is None else min(service.pause, self._interval)
            await wait_for(service.wake, pause)
            service.wake.clear()
            await self._perform(service)

    async def _perform(self, service: _Service) -> Exception | None:
        try:
            async with self._turn():
                service.pause = await service.perform()
        except Exception as error:
            service.pause = self._outage.failed(service.name, error)
            return error
        self._outage.succeeded(service.name)
        return None

    @contextlib.asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        """Services take turns, so that they share one connection. After a while, one that is slow
        or stuck lets the next begin beside it.
        """
        await self._turns.acquire()
        with contextlib.ExitStack() as turn:
            turn.callback(self._turns.release)
            turn.callback(asyncio.get_running_loop().call_later(_LONGEST_TURN, turn.close).cancel)
            yield
