"""A process that does the workers' maintenance, and runs no jobs."""

import asyncio
from typing import Self

from towpath.api.core import core_of
from towpath.api.queue import Queue, queue_without_app
from towpath.errors import TowpathError
from towpath.model import checks
from towpath.model.checks import Duration
from towpath.runtime.blocking import SyncBase, blocking, must_await, result_of
from towpath.runtime.reporting import log
from towpath.storage.transport.outage import Outage, once_admitted
from towpath.worker.maintenance import Maintenance


class Scheduler:
    """Recovers abandoned jobs, fires schedules and prunes. Every worker does the same, so this is
    optional, and any number may run. It takes its database, its retention and its schedules from
    `queue`. Without one, it prunes only by the retention that workers have stored.
    """

    def __init__(self, queue: Queue | None = None, *, recovery_interval: Duration = 5) -> None:
        if queue is not None and not isinstance(queue, Queue):
            checks.refuse("queue", "a Queue, as in Scheduler(Queue(database_url))", queue)
        self._interval = checks.positive_duration("recovery_interval", recovery_interval)
        self._queue = queue or queue_without_app()
        self._owns_queue = queue is None
        self._task: asyncio.Task[None] | None = None
        self._failure: Exception | None = None

    @property
    def sync(self) -> "SyncScheduler":
        """The same operations as blocking calls."""
        return SyncScheduler(self)

    @must_await
    async def start(self) -> None:
        """Starts maintenance in the background, and returns once it is running."""
        if self._task and not self._task.done():
            raise TowpathError("This scheduler is running already.")
        core, outage = core_of(self._queue), Outage()
        core.import_modules()
        # Made here, since that runs the program's own code, which must not hold up the reactor.
        maintenance = Maintenance(
            core.database, core.registry, core.policy, self._interval, outage, dedicated=True
        )
        self._reactor = core.database.reactor
        await result_of(self._reactor.submit(self._start(maintenance, outage)))

    @must_await
    async def stop(self) -> None:
        """Stops maintenance. It is harmless when the scheduler is not running."""
        task, self._task = self._task, None
        if task and not task.done():
            await result_of(self._reactor.submit(self._stop(task)))
        if self._owns_queue:
            await self._queue.close()

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.stop()

    async def _start(self, maintenance: Maintenance, outage: Outage) -> None:
        await once_admitted(maintenance.begin, outage)
        self._task = task = self._reactor.spawn(self._run(maintenance))

        def give_up() -> None:
            if not (task.done() or task.cancelling()):
                self._failure = outage.fatal
                log.error("The scheduler has stopped. %s", outage.fatal)
                task.cancel()

        outage.on_fatal = give_up

    async def _run(self, maintenance: Maintenance) -> None:
        """A method, so that a scheduler which nobody refers to is not collected with its queue."""
        await maintenance.run()

    async def _stop(self, task: asyncio.Task[None]) -> None:
        task.cancel()
        await asyncio.wait([task])


def has_failed(scheduler: Scheduler) -> bool:
    """It has stopped by itself, and has logged why."""
    return scheduler._failure is not None


class SyncScheduler(SyncBase[Scheduler]):
    """A Scheduler's operations as blocking calls."""

    __slots__ = ()

    start = blocking(Scheduler.start)
    stop = blocking(Scheduler.stop)
