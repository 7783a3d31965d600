"""The Queue: declare handlers, enqueue jobs, run a worker."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from datetime import timedelta, tzinfo
from typing import Any, Self, Unpack

from towpath.api.client import SyncClient
from towpath.api.core import Core
from towpath.api.declarations import Declarations
from towpath.errors import InvalidInput
from towpath.model import checks
from towpath.model.backoff import Retry, check_retry, default_backoff
from towpath.model.checks import Duration
from towpath.model.options import JobOptions, NewJob, hook_type, job_list
from towpath.model.policy import Policy, WorkerOptions
from towpath.model.records import Enqueued
from towpath.model.recurrence import CatchUp, Recurrence
from towpath.runtime.blocking import blocking, must_await, run_blocking
from towpath.storage.calls import read, schedules
from towpath.storage.schema.script import check_name
from towpath.storage.transport.database import Settings
from towpath.tasks.task import Task

# Compared by identity, so that a program which names seven days is known to have named them.
_DEFAULT_RETENTION = timedelta(days=7)


class Queue(Declarations):
    """Connects on first use, so it can live at module level. Any thread, loop or fork may use it.

    Args:
        database_url: By default `TOWPATH_DATABASE_URL`. `"embedded"` is a private server.
        schema: The PostgreSQL schema, which towpath needs to itself.
        migrate: Whether first use installs that schema, or upgrades it if that stops nobody.
        retry: The wait before another attempt, as a duration or a function of the failed attempt
            and, if it takes a second argument, of the exception.
        retention: How long completed and cancelled jobs are kept. None keeps them for good.
        unhandled_timeout: How long a job may find no worker with its handler before the DLQ.
        pool_size: The most connections for enqueueing and reading. A worker has up to five more.
        database_timeout: The deadline for each call to the database.
        password: A function that is called for each new connection, for tokens that expire.
        imports: Modules that workers, schedulers and child processes import, and producers do not.
        on_failure: The default for that job option, below a task's own: a type's name, or a task.
    """

    def __init__(
        self,
        database_url: str | None = None,
        *,
        schema: str = "towpath",
        migrate: bool = True,
        retry: Retry | None = None,
        retention: Duration | None = _DEFAULT_RETENTION,
        unhandled_timeout: Duration = timedelta(hours=1),
        pool_size: int = 5,
        database_timeout: Duration = 30,
        password: Callable[[], str] | None = None,
        imports: Sequence[str] = (),
        on_failure: str | Task[..., Any] | None = None,
    ) -> None:
        address = Settings(database_url, "", False, 0, 0)
        del database_url  # an error tracker would report it with any error below
        check_retry(retry)
        if password is not None and not callable(password):
            # Not checks.refuse, which would show the value.
            raise InvalidInput(
                "password must be a function that returns one. Put a fixed password in the URL."
            )
        policy = Policy(
            retry=default_backoff if retry is None else retry,
            retention=None if retention is None else checks.duration("retention", retention),
            retention_given=retention is not _DEFAULT_RETENTION,
            unhandled_timeout=checks.duration("unhandled_timeout", unhandled_timeout),
        )
        settings = replace(
            address,
            schema=check_name(schema),
            migrate=checks.flag("migrate", migrate),
            pool_size=checks.integer("pool_size", pool_size, 1),
            timeout=checks.positive_duration("database_timeout", database_timeout),
            password=password,
        )
        self._core = Core(settings, policy, imports)
        if on_failure is not None:
            self._core.registry.on_failure = hook_type(on_failure)

    @property
    def sync(self) -> "SyncQueue":
        """The same operations as blocking calls."""
        return SyncQueue(self)

    # Enqueueing

    @must_await
    async def enqueue(
        self,
        type: str,
        payload: Any = None,
        *,
        connection: object = None,
        **options: Unpack[JobOptions],
    ) -> Enqueued:
        """Returns once the job is committed; with `connection`, it commits when that does."""
        return (await self._submit([NewJob(type, payload, **options)], connection))[0]

    @must_await
    async def enqueue_many(
        self, jobs: Iterable[NewJob], *, connection: object = None
    ) -> list[Enqueued]:
        """Enqueues all of the jobs or none, in the order given."""
        listed = job_list("jobs", jobs)
        return await self._submit(listed, connection) if listed else []

    async def _submit(self, jobs: list[NewJob], connection: object) -> list[Enqueued]:
        core = self._core
        connection = await core.joined(connection)
        added = await core.registry.submit(jobs, lambda specs: core.enqueue(specs, connection))
        if core.after_work_added:
            await core.after_work_added([each.id for each in added], connection)
        return added

    @must_await
    async def schedule(
        self,
        name: str,
        job: NewJob,
        *,
        cron: str | None = None,
        every: Duration | None = None,
        timezone: str | tzinfo = "UTC",
        catch_up: CatchUp = "latest",
        overlap: bool = True,
    ) -> None:
        """Has `job` enqueued at each tick, until `unschedule`. It replaces a schedule of that name.

        Args:
            catch_up: Which missed ticks get a job: the "latest", "all" (the last 100), or "none".
            overlap: If False, a tick is skipped while the previous tick's job is unfinished.
        """
        name = checks.name("A schedule's name", name)
        recurrence = Recurrence(cron, every, timezone, catch_up, overlap)
        spec = self._core.registry.scheduled_spec(job)
        if name in self._core.registry.schedules:
            raise InvalidInput(f"The schedule {name!r} is declared in code. Change it there.")
        now = await self._core.call(read.now())
        await self._core.call(schedules.set_schedule(name, spec, recurrence, now, in_code=False))

    @must_await
    async def unschedule(self, name: str) -> bool:
        """Returns whether there was such a schedule. Jobs that it has enqueued stay."""
        if checks.name("A schedule's name", name) in self._core.registry.schedules:
            raise InvalidInput(f"The schedule {name!r} is declared in code. Remove it there.")
        return await self._core.call(schedules.unschedule(name))

    # Working

    @must_await
    async def start_worker(self, **options: Unpack[WorkerOptions]) -> None:
        """Starts a worker in this process, and returns once it is running.

        Async handlers run on the calling event loop, or through `.sync` on a loop of their own.
        """
        await self._core.new_worker(options).start()

    @must_await
    async def stop_worker(self, timeout: Duration | None = None) -> None:
        """Stops claiming and waits for running jobs. After `timeout` they are handed back."""
        seconds = None if timeout is None else checks.duration("timeout", timeout)
        if self._core.worker:
            await self._core.worker.stop(seconds)

    @must_await
    async def run_worker(
        self, *, shutdown_timeout: Duration | None = None, **options: Unpack[WorkerOptions]
    ) -> None:
        """Runs a worker until SIGINT or SIGTERM, which drains it. A second one hands jobs back."""
        seconds = None
        if shutdown_timeout is not None:
            seconds = checks.duration("shutdown_timeout", shutdown_timeout)
        await self._core.new_worker(options).run(seconds)

    @must_await
    async def close(self) -> None:
        """Drains the worker, if any, and closes the connections. Later use reopens them."""
        try:
            await self.stop_worker()
        finally:
            await self._core.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        run_blocking(self.close())


def queue_without_app() -> Queue:
    """For a process that was given no Queue, and must not act on a default one's policy."""
    queue = Queue()
    queue._core.policy = replace(queue._core.policy, has_app=False)
    return queue


class SyncQueue(SyncClient):
    """A Queue's operations as blocking calls."""

    __slots__ = ()

    enqueue = blocking(Queue.enqueue)
    enqueue_many = blocking(Queue.enqueue_many)
    schedule = blocking(Queue.schedule)
    unschedule = blocking(Queue.unschedule)
    start_worker = blocking(Queue.start_worker)
    stop_worker = blocking(Queue.stop_worker)
    run_worker = blocking(Queue.run_worker)
    close = blocking(Queue.close)
