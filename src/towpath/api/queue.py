"""The Queue, which is all that most programs touch, and its blocking twin.

Each method checks its arguments and makes a call or two. The work is done in the other packages.
"""

import contextlib
from collections.abc import AsyncIterator, Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timedelta, tzinfo
from typing import Any, ParamSpec, Self, TypedDict, TypeVar, Unpack, overload

from towpath.api.core import Core, HasCore
from towpath.api.following import Follower
from towpath.diagnosis.doctor import findings
from towpath.diagnosis.explain import sentence
from towpath.errors import InvalidInput, WrongStatus, no_such_job
from towpath.handler.batch import jobs_in
from towpath.handler.job import Job
from towpath.handler.lease import Lease, QueueGrantor, check_lease
from towpath.handler.registry import Batching, Executor, Handler, Hook, add_hook, is_async
from towpath.handler.spending import QueueAccount, Spending
from towpath.handler.verdict import RetryOn, check_retry_on
from towpath.model import checks, filters
from towpath.model.backoff import Retry, check_retry, default_backoff
from towpath.model.checks import Duration
from towpath.model.family import Family, StepInfo
from towpath.model.figures import TypeInfo
from towpath.model.filters import DlqFilter, JobFilter, Narrowing
from towpath.model.keys import JobRef
from towpath.model.options import (
    UNSET,
    JobOptions,
    NewJob,
    Rate,
    Unset,
    given_only,
    hook_type,
    job_list,
)
from towpath.model.policy import Policy, WorkerOptions
from towpath.model.quota import Amount, Quota, QuotaInfo, check_rates, check_spelling
from towpath.model.records import (
    Enqueued,
    Finding,
    JobInfo,
    LaneInfo,
    LeaseInfo,
    Page,
    QueueInfo,
    Resealed,
    RunInfo,
    ScheduleInfo,
    Stats,
    Status,
    Update,
    WorkerInfo,
)
from towpath.model.recurrence import CatchUp, Recurrence
from towpath.model.sealed import Cipher
from towpath.runtime.blocking import SyncBase, blocking, must_await, run_blocking
from towpath.runtime.reporting import log
from towpath.storage import resealing, selection
from towpath.storage.calls import diagnose, manage, quotas, read, schedules, types, waits
from towpath.storage.calls.manage import Action, Changes
from towpath.storage.locate.settings import Address, Settings
from towpath.storage.schema.script import check_name
from towpath.tasks import declaring
from towpath.tasks.calls import Call
from towpath.tasks.task import BatchOptions, BatchTask, DeclaredTask, Task, TaskOptions

P = ParamSpec("P")
R = TypeVar("R")
Item = TypeVar("Item")
Function = TypeVar("Function", bound=Callable[..., Any])
HandlerFunction = TypeVar("HandlerFunction", bound=Callable[[Job], Any])


# Compared by identity, to tell a program that passes seven days from one that passes nothing.
_DEFAULT_RETENTION = timedelta(days=7)
_WAITS_IN_JOB = (
    "A handler that calls queue.wait keeps its worker's slot, which that job may need. Use "
    "job.join, which gives the slot up."
)


class JobChanges(TypedDict, total=False):
    """What `update` can change. What is left out stays as it is."""

    payload: Any
    priority: int
    queue: str
    run_at: datetime


class Queue(HasCore):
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
        cipher: Seals payloads, results and all other text of the application's that is stored. It
            has `encrypt(bytes)` and `decrypt(bytes)`, as the `cryptography` package's Fernet does.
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
        cipher: Cipher | None = None,
    ) -> None:
        address = Address(database_url)
        del database_url  # an error tracker would report it with any error below
        check_retry(retry)
        if password is not None and not callable(password):
            # Not checks.refuse, which would show the value.
            raise InvalidInput(
                "password must be a function that returns one. Put a fixed password in the URL."
            )
        if cipher is not None and not all(hasattr(cipher, it) for it in ("encrypt", "decrypt")):
            del cipher  # it may be a key
            raise InvalidInput("cipher must have encrypt and decrypt, as Fernet(key) does.")
        policy = Policy(
            retry=default_backoff if retry is None else retry,
            retention=None if retention is None else checks.duration("retention", retention),
            retention_given=retention is not _DEFAULT_RETENTION,
            unhandled_timeout=checks.duration("unhandled_timeout", unhandled_timeout),
        )
        settings = Settings(
            address,
            schema=check_name(schema),
            migrate=checks.flag("migrate", migrate),
            pool_size=checks.integer("pool_size", pool_size, 1),
            timeout=checks.positive_duration("database_timeout", database_timeout),
            password=password,
            cipher=cipher,
        )
        self._core = Core(settings, policy, imports)
        if on_failure is not None:
            self._core.registry.on_failure = hook_type(on_failure)

    @property
    def sync(self) -> "SyncQueue":
        """The same operations as blocking calls."""
        return SyncQueue(self)

    def configure(self, database_url: str) -> None:
        """Names the database after the queue was made, as an app factory must, before first use."""
        address = Address(database_url)
        del database_url  # an error tracker would report it with any error below
        self._core.configure(address)

    @must_await
    async def migrate(self, *, connection: object = None) -> bool:
        """Installs or upgrades the schema. Returns whether there was anything to do.

        With `connection` it is part of that transaction, whose settings it leaves as they were.
        """
        return await self._core.migrate(connection)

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

    # Declaring handlers, tasks and middleware

    @overload
    def register(
        self,
        type: str,
        *,
        retry: Retry | None = None,
        retry_on: RetryOn | None = None,
        executor: Executor | None = None,
        grace: Duration | None = None,
        **defaults: Unpack[JobOptions],
    ) -> Callable[[HandlerFunction], HandlerFunction]: ...

    @overload
    def register(
        self,
        type: str,
        handler: HandlerFunction,
        *,
        retry: Retry | None = None,
        retry_on: RetryOn | None = None,
        executor: Executor | None = None,
        grace: Duration | None = None,
        **defaults: Unpack[JobOptions],
    ) -> HandlerFunction: ...

    def register(
        self,
        type: str,
        handler: HandlerFunction | None = None,
        *,
        retry: Retry | None = None,
        retry_on: RetryOn | None = None,
        executor: Executor | None = None,
        grace: Duration | None = None,
        **defaults: Unpack[JobOptions],
    ) -> HandlerFunction | Callable[[HandlerFunction], HandlerFunction]:
        """Makes a function of one Job the handler of `type`.

        An async one runs on the worker's event loop, a plain one in a thread, and either kind in
        a child process with executor="process". Job options become defaults for this type.

        Args:
            retry_on: The exceptions that are worth another attempt. Any other goes to the DLQ.
            grace: How long an interrupted child process has to clean up before it is killed.
        """
        if callable(type):
            raise InvalidInput(
                'register needs the type\'s name, as in @queue.register("send-email").'
            )
        given, listed = given_only(defaults), check_retry_on(retry_on)

        def add(function: HandlerFunction) -> HandlerFunction:
            handler = Handler(
                function, is_async(function), retry, executor, given, retry_on=listed, grace=grace
            )
            self._core.registry.add(type, handler)
            return function

        return add if handler is None else add(handler)

    @overload
    def task(self, function: Callable[P, R], /, **options: Unpack[TaskOptions]) -> Task[P, R]: ...

    @overload
    def task(self, /, **options: Unpack[TaskOptions]) -> Callable[[Callable[P, R]], Task[P, R]]: ...

    def task(
        self, function: Callable[P, R] | None = None, /, **options: Unpack[TaskOptions]
    ) -> Task[P, R] | Callable[[Callable[P, R]], Task[P, R]]:
        """Makes a function a Task, whose jobs carry its arguments.

        It takes the options of `register`, and those of `schedule` to make the task recur. A job
        option may be a function of the task's named arguments.
        """

        def add(function: Callable[P, R]) -> Task[P, R]:
            return Task(self, self._declare(function, options))

        return add if function is None else add(function)

    @overload
    def declare(
        self, function: Callable[P, R], /, **options: Unpack[TaskOptions]
    ) -> DeclaredTask[P, R]: ...

    @overload
    def declare(
        self, /, **options: Unpack[TaskOptions]
    ) -> Callable[[Callable[P, R]], DeclaredTask[P, R]]: ...

    def declare(
        self, function: Callable[P, R] | None = None, /, **options: Unpack[TaskOptions]
    ) -> DeclaredTask[P, R] | Callable[[Callable[P, R]], DeclaredTask[P, R]]:
        """Makes a Task of a signature and the options of `task`, which is all that a producer
        needs. The worker's code gives it a body with `@the_task.implement`.
        """

        def add(function: Callable[P, R]) -> DeclaredTask[P, R]:
            call = self._declare(function, options, has_body=False)
            return DeclaredTask(self, call, self._core.registry)

        return add if function is None else add(function)

    def batch_task(
        self,
        *,
        size: int,
        wait: Duration = 0.5,
        key: Callable[[Any], Hashable] | None = None,
        **options: Unpack[BatchOptions],
    ) -> Callable[[Callable[[list[Item]], R]], BatchTask[Item, R]]:
        """Makes a function of a list a task whose jobs are one item each. A worker calls it when
        it holds `size` of them, or when the first has waited for `wait`.

        It returns a result for each item, or None. An exception in that list fails its job alone.
        With `key`, a function of the item, only items with equal keys share a batch.
        """
        checks.known_options(options, tuple(BatchOptions.__annotations__))
        if key is not None and (not callable(key) or is_async(key)):
            checks.refuse(
                "key", "a plain function of the item, as in lambda item: item.tenant", key
            )
        size, seconds = checks.integer("size", size, 1, 100_000), checks.duration("wait", wait)
        batching = Batching(size, seconds, key)

        def add(function: Callable[[list[Item]], R]) -> BatchTask[Item, R]:
            call = declaring.declare(self._core.registry, function, options, batching=batching)
            return BatchTask(self, call)

        return add

    def _declare(
        self, function: Callable[..., Any], options: TaskOptions, has_body: bool = True
    ) -> Call:
        checks.known_options(options, tuple(TaskOptions.__annotations__))
        return declaring.declare(self._core.registry, function, options, has_body=has_body)

    def around_enqueue(self, hook: Function) -> Function:
        """Adds middleware: a plain generator that is given the list of NewJob, may replace its
        items, and yields once while they are stored.
        """
        if (added := Hook(hook)).is_async:
            raise InvalidInput(
                "Enqueue middleware also serves blocking calls: make it a plain def."
            )
        add_hook(self._core.registry.around_enqueue, added)
        return hook

    def around_run(self, hook: Function) -> Function:
        """Adds middleware: a generator that is given the Job, and yields once while it runs.

        An async one runs on the worker's event loop. A plain one runs inside those, in the
        handler's own thread, task or child process.
        """
        add_hook(self._core.registry.around_run, Hook(hook))
        return hook

    def around_worker(self, hook: Function) -> Function:
        """Adds a generator that runs up to its yield before a worker takes jobs, and on from there
        after the last. A mapping that it yields is added to `job.resources`.
        """
        add_hook(self._core.registry.around_worker, Hook(hook))
        return hook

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
    async def send_event(
        self, job_id: JobRef, name: str, value: Any = None, *, connection: object = None
    ) -> bool:
        """Gives a JSON value to the job's `wait_for(name)`, now or when it asks.

        Returns whether this event is the one that counts: the first of its name, and not after
        that wait has timed out. Raises WrongStatus if the job has ended.
        """
        core = self._core
        connection = await core.joined(connection)
        job_id = await core.id_of(job_id, connection)
        is_first = await core.call(waits.send_event(job_id, name, value), connection)
        if core.after_work_added:
            await core.after_work_added([job_id], connection)
        return is_first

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

    def lease(self, name: str, *, limit: int = 1, ttl: Duration | None = None) -> Lease:
        """A named lease outside a job. If it is taken, entering it raises LeaseHeld."""
        seconds = checks.duration("ttl", 30 if ttl is None else ttl, checks.SHORTEST_LEASE)
        name, limit = check_lease(name, limit)
        return Lease(QueueGrantor(self._core), name, limit, seconds)

    def spend(self, quota: Quota | Sequence[Quota], /, **amounts: Amount) -> Spending:
        """As `job.spend`, outside a job. If there is no room, entering it raises QuotaExhausted."""
        return Spending(QueueAccount(self._core.database), quota, amounts)

    # One job

    async def get_job(self, job_id: JobRef) -> JobInfo | None:
        """The job as it is now, or None if there is none with this id or key."""
        connection = await self._core.application_transaction()  # which may have enqueued it
        id = await self._core.find(job_id, connection)
        return None if id is None else await self._core.call(read.get_job(id), connection)

    async def history(self, job_id: JobRef) -> list[RunInfo]:
        """The job's runs, oldest first."""
        return await self._core.call(read.history(await self._core.id_of(job_id)))

    async def explain(self, job_id: JobRef) -> str:
        """Says in a sentence why the job is not running, or else what has become of it."""
        return sentence(await self._core.call(diagnose.job_facts(await self._core.id_of(job_id))))

    async def get_family(self, job_id: JobRef) -> Family:
        """Counts the job and its descendants by status. It reads each of them."""
        return await self._core.call(waits.get_family(await self._core.id_of(job_id)))

    async def get_steps(self, job_id: JobRef) -> list[StepInfo]:
        """The job's steps and waits, oldest first, with their values."""
        return await self._core.call(waits.get_whole_steps(await self._core.id_of(job_id)))

    async def follow(self, job_id: JobRef, after: int = 0) -> AsyncIterator[Update]:
        """What the job has emitted past the number `after`, then what comes, and last its ending.

        It has no gap and no repeat, and waits outages out. A "restarted" update makes the earlier
        output of its `step` void.
        """
        follower = Follower(self._core, job_id, after)
        while not follower.has_ended:
            for update in await follower.read():
                yield update

    async def wait(self, job_id: JobRef, timeout: Duration | None = 10) -> JobInfo:
        """The job once it has ended, in whichever way, or else TimeoutError."""
        limit = float("inf") if timeout is None else checks.duration("timeout", timeout)
        job_id = await self._core.id_of(job_id)
        if timeout is None and jobs_in():  # which would otherwise hang in silence
            with contextlib.suppress(TimeoutError):
                return await self.wait(job_id)
            log.warning("Job %d has not ended yet. %s", job_id, _WAITS_IN_JOB)
        is_inside = self._core.lent or await self._core.enclosing()
        if (seen := await self.get_job(job_id) if is_inside else None) and seen.ended_at:
            return seen
        job = read.get_job(job_id).decode(await self._core.wait(job_id, limit))
        if job is None and seen:
            raise InvalidInput(
                f"Job {job_id} is in a transaction that is still open, so no worker can see it. "
                "Wait after the commit, or in a test, call drain."
            )
        if job is None:
            raise no_such_job(job_id)
        if not job.ended_at:
            advice = f" {_WAITS_IN_JOB}" if jobs_in() else ""
            raise TimeoutError(f"Job {job_id} is still {job.status} after {limit:g} s.{advice}")
        return job

    @must_await
    async def cancel(self, job_id: JobRef, *, connection: object = None) -> bool:
        """Ends a waiting job, or interrupts a running one. Returns False if it had ended.

        With `connection` this happens when that transaction commits. Until then the job may start.
        """
        connection = await self._core.joined(connection)
        job_id = await self._core.id_of(job_id, connection)
        if connection is None:
            return await self._core.call(manage.on_job("cancel", job_id))
        unfinished = await self._core.call(manage.cancel_at_commit(job_id), connection)
        if unfinished is None:
            raise no_such_job(job_id)
        return unfinished

    @must_await
    async def run_now(self, job_id: JobRef) -> None:
        """Makes a delayed, deferred or retrying job due. Its lane and the caps still bind it."""
        await self._core.call(manage.on_job("run_now", await self._core.id_of(job_id)))

    @must_await
    async def replay(self, job_id: JobRef) -> None:
        """Puts a job from the DLQ at the back of its lane, with its history and new attempts."""
        await self._core.call(manage.on_job("replay", await self._core.id_of(job_id)))

    @must_await
    async def rerun(self, job_id: JobRef, from_step: str | None = None) -> Enqueued:
        """Enqueues an ended job again, as a new job with the same payload and options.

        It keeps the answers that came before the step or wait `from_step`, but none from the
        earliest undone step on. With no `from_step` it keeps none.
        """
        core = self._core
        [added] = await core.call(manage.rerun(await core.id_of(job_id), from_step))
        if core.after_work_added:
            await core.after_work_added([added.id], await core.joined(None))
        return added

    @must_await
    async def purge(self, job_id: JobRef) -> None:
        """Deletes a job that is not processing, and its history."""
        await self._core.call(manage.on_job("purge", await self._core.id_of(job_id)))

    @must_await
    async def update(self, job_id: JobRef, **changes: Unpack[JobChanges]) -> None:
        """Changes a job that is pending, retrying or in the DLQ. It keeps its id, its history and
        its place in its lane. In another queue it joins the back of the lane with the same key.
        """
        updatable = selection.STATUSES["update"]
        stored, job_id = selection.stored_changes(changes), await self._core.id_of(job_id)
        if not await selection.change_one(self._core, "update", job_id, updatable, changes=stored):
            found = await self._core.call(read.get_briefly([job_id]))
            if not found:
                raise no_such_job(job_id)
            status = "was running just then" if found[0].status in updatable else None
            raise WrongStatus(
                f"Job {job_id} {status or f'is {found[0].status}'}. Only a job that is pending, "
                "retrying or in the DLQ can be updated."
            )

    # Many jobs

    async def get_jobs(
        self,
        limit: int = 100,
        after: str | None = None,
        *,
        queue: str | None = None,
        type: str | None = None,
        status: Status | None = None,
        lane: str | None = None,
        error: str | None = None,
        **more: Unpack[Narrowing],
    ) -> Page[JobInfo]:
        """Newest first. It reads on until the page is full, which for a rare match means reading
        every job.
        """
        only = {"queue": queue, "type": type, "status": status, "lane": lane, "error": error}
        stored = filters.stored({**only, **more})
        return await selection.fill_page(self._core, read.get_jobs, stored, limit, after)

    async def get_dlq(
        self,
        limit: int = 100,
        after: str | None = None,
        *,
        queue: str | None = None,
        type: str | None = None,
        lane: str | None = None,
        error: str | None = None,
        **more: Unpack[Narrowing],
    ) -> Page[JobInfo]:
        """Latest to die first. `error` is an exception's class name, or an error's first line."""
        only = {"queue": queue, "type": type, "lane": lane, "error": error}
        stored = filters.stored({**only, **more})
        return await selection.fill_page(self._core, read.get_dlq, stored, limit, after)

    async def count_jobs(self, **only: Unpack[JobFilter]) -> int:
        """How many stored jobs match. It reads them, so for a queue's totals `stats` is quicker."""
        matches = selection.matches(self._core, filters.stored(only))
        return sum([len(ids) async for ids in matches])

    async def get_types(
        self, queue: str | None = None, *, since: datetime | None = None
    ) -> list[TypeInfo]:
        """Counts, failures, run and wait times and spend for each type, by name, over the jobs that
        are still stored and were enqueued `since` then. It reads every job.
        """
        stretches = [await self._core.call(types.measure(queue, since, None))]
        while (before := stretches[-1].next) is not None:
            stretches.append(await self._core.call(types.measure(queue, since, before)))
        return types.add_up(stretches)

    @must_await
    async def update_all(self, changes: JobChanges, /, **only: Unpack[JobFilter]) -> int:
        """Updates the jobs that match and that `update` would take, oldest first. Returns how many.
        An empty filter is refused.
        """
        return await self._change("update", only, selection.stored_changes(changes))

    @must_await
    async def cancel_all(self, **only: Unpack[JobFilter]) -> int:
        """Cancels the unfinished jobs that match, as `cancel` does. Returns how many. An empty
        filter is refused.
        """
        if (connection := await self._core.application_transaction()) is not None:
            stored = selection.filter_for("cancel", only)
            return await selection.cancel_at_commit(self._core, stored, connection)
        return await self._change("cancel", only)

    @must_await
    async def replay_all(self, **only: Unpack[DlqFilter]) -> int:
        """Replays the jobs that `get_dlq` lists for this filter, oldest first. Returns how many."""
        return await self._change("replay", only)

    @must_await
    async def purge_all(self, **only: Unpack[DlqFilter]) -> int:
        """Deletes the jobs that `get_dlq` lists for this filter. Returns how many."""
        return await self._change("purge", only)

    @must_await
    async def erase(self, **only: Unpack[JobFilter]) -> int:
        """Cancels and deletes the jobs that match, with their descendants, reruns, undos, hooks and
        keys, and starts no hook or undo. Returns how many are gone. An empty filter is refused.
        """
        core = self._core
        selected = await selection.select(core, "erase", selection.filter_for("erase", only))
        if own := {job.id for job in jobs_in()}:  # a job that erased itself would stop halfway
            selected = await selection.sparing(core, selected, own)
        return (await selection.change(core, selected)).done

    async def _change(
        self, action: Action, given: Mapping[str, Any], changes: Changes | None = None
    ) -> int:
        selected = await selection.select(self._core, action, selection.filter_for(action, given))
        return (await selection.change(self._core, selected, changes)).done

    # Schedules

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

    async def get_schedules(self, limit: int = 100, after: str | None = None) -> Page[ScheduleInfo]:
        """The recurring jobs, by name. One that was deleted from the code is `retired`."""
        return await self._core.call(read.get_schedules(limit, after))

    @must_await
    async def pause_schedule(self, name: str) -> bool:
        """Gives its ticks no job until `resume_schedule`, through deploys too.

        Returns False if it was paused already. Jobs that it has enqueued stay.
        """
        return await self._core.call(schedules.pause(await self._stored_schedule(name)))

    @must_await
    async def resume_schedule(self, name: str) -> bool:
        """Goes on from its next tick; those of the pause are not caught up.

        Returns False if it was not paused.
        """
        name = await self._stored_schedule(name)
        while True:
            seen = await self._core.call(schedules.get_timing(name))
            now = await self._core.call(read.now())
            next_at = seen.recurrence().next_after(now) if seen else None
            resumed = await self._core.call(schedules.resume(name, seen, next_at))
            if resumed is not None:
                return resumed

    @must_await
    async def run_schedule(self, name: str) -> Enqueued:
        """Enqueues its job now, as an extra tick, even while it is paused.

        If its dedup key or `overlap=False` forbids another job, `created` is False.
        """
        return await self._core.call(schedules.run(await self._stored_schedule(name)))

    async def _stored_schedule(self, name: str) -> str:
        """Stores one that this program declares, if no worker has done so yet."""
        name = checks.name("A schedule's name", name)
        core, registry = self._core, self._core.registry
        if name in registry.schedules and await core.call(schedules.get_timing(name)) is None:
            job, recurrence = registry.schedules[name]
            spec, now = registry.scheduled_spec(job), await core.call(read.now())
            await core.call(schedules.set_schedule(name, spec, recurrence, now, in_code=True))
        return name

    # Queues, lanes, quotas and workers

    async def stats(self, queue: str | None = None) -> Stats:
        """The counts of one queue, or of all."""
        return await self._core.call(read.stats(queue))

    async def get_queues(self, limit: int = 100, after: str | None = None) -> Page[QueueInfo]:
        """Every queue that has a setting, or has had a job lately, by name."""
        return await self._core.call(read.get_queues(limit, after))

    async def get_lanes(
        self,
        limit: int = 100,
        after: str | None = None,
        *,
        queue: str | None = None,
        prefix: str | None = None,
    ) -> Page[LaneInfo]:
        """The lanes that have jobs or settings, by queue and key."""
        return await self._core.call(read.get_lanes(queue, prefix, None, limit, after))

    async def get_workers(self, limit: int = 100, after: str | None = None) -> Page[WorkerInfo]:
        """Newest first. One that has gone offline stays listed for a day."""
        return await self._core.call(read.get_workers(limit, after, online_first=False))

    async def get_leases(self, limit: int = 100, after: str | None = None) -> Page[LeaseInfo]:
        """The named leases that are held or cooling down, by name."""
        return await self._core.call(read.get_leases(limit, after))

    async def get_quotas(self, limit: int = 100, after: str | None = None) -> Page[QuotaInfo]:
        """Every quota that is set, or was spent lately, by name, with its use and its line."""
        return await self._core.call(quotas.get_quotas(limit, after))

    @must_await
    async def reseal(self) -> Resealed:
        """Rewrites all that is stored under the cipher's newest key, beside running workers."""
        return await resealing.reseal(self._core)

    async def check(self) -> list[str]:
        """Verifies the stored invariants, and describes each breach. It reads every job."""
        return await self._core.call(read.check())

    async def doctor(self, check: bool = False) -> list[Finding]:
        """Looks for the known design mistakes, in samples of the jobs that have not ended.

        With `check`, the breaches that `check()` finds are added, at the cost of reading every job.
        """
        breaches = await self.check() if checks.flag("check", check) else []
        return findings(await self._core.call(diagnose.signs()), breaches)

    @must_await
    async def set_queue(
        self,
        name: str,
        *,
        global_concurrency: int | Unset | None = UNSET,
        rate: Rate | Unset | None = UNSET,
        require_ordering: bool | Unset = UNSET,
        retention: Duration | Unset | None = UNSET,
    ) -> None:
        """Changes the settings that are given. None clears one.

        Clearing `global_concurrency` brings back the cap that a worker stored. If no worker that
        asks for one is online, the queue is left with none. `retention` wins over the Queue's.
        """
        changes = manage.limits("global_concurrency", global_concurrency, rate)
        if require_ordering is not UNSET:
            changes["require_ordering"] = checks.flag("require_ordering", require_ordering)
        if retention is not UNSET:
            changes["retention"] = (
                None if retention is None else checks.duration("retention", retention)
            )
        if not changes:
            raise InvalidInput(
                "set_queue needs global_concurrency, rate, require_ordering or retention."
            )
        await self._core.call(manage.set_queue(name, changes))

    @must_await
    async def set_lane(
        self,
        key: str,
        *,
        queue: str = "default",
        concurrency: int | Unset | None = UNSET,
        rate: Rate | Unset | None = UNSET,
    ) -> None:
        """Overrides what the lane's jobs ask for, until None clears the override."""
        if not (changes := manage.limits("concurrency", concurrency, rate)):
            raise InvalidInput("set_lane needs concurrency or rate. None clears an override.")
        await self._core.call(manage.set_lane(queue, key, changes))

    @must_await
    async def set_quota(self, name: str, /, **rates: Rate | None) -> None:
        """Overrides the limits that the code declares for these units, until None clears one."""
        if not rates:
            raise InvalidInput("set_quota needs a unit, as in tokens=Rate(90_000, per=60).")
        check_rates(given_only(rates))
        if known := await self._core.call(quotas.get_quota(name)):
            check_spelling(given_only(rates), known.limits)
        await self._core.call(quotas.set_quota(name, rates))

    @must_await
    async def pause(self, queue: str = "default", *, lane: str | None = None) -> None:
        """Lets no job of the queue, or of one of its lanes, start. Running jobs go on."""
        await self._set_paused(queue, lane, True)

    @must_await
    async def resume(self, queue: str = "default", *, lane: str | None = None) -> None:
        """Ends a pause, also one that a job in the DLQ caused."""
        await self._set_paused(queue, lane, False)

    async def _set_paused(self, queue: str, lane: str | None, paused: bool) -> None:
        if lane is None:
            await self._core.call(manage.set_queue(queue, {"paused": paused}))
        else:
            await self._core.call(manage.set_lane(queue, lane, {"paused": paused}))


class SyncQueue(SyncBase[Queue]):
    """A Queue's operations as blocking calls."""

    __slots__ = ()

    migrate = blocking(Queue.migrate)
    close = blocking(Queue.close)
    enqueue = blocking(Queue.enqueue)
    enqueue_many = blocking(Queue.enqueue_many)
    send_event = blocking(Queue.send_event)
    start_worker = blocking(Queue.start_worker)
    stop_worker = blocking(Queue.stop_worker)
    run_worker = blocking(Queue.run_worker)
    get_job = blocking(Queue.get_job)
    history = blocking(Queue.history)
    explain = blocking(Queue.explain)
    get_family = blocking(Queue.get_family)
    get_steps = blocking(Queue.get_steps)
    wait = blocking(Queue.wait)
    rerun = blocking(Queue.rerun)
    erase = blocking(Queue.erase)
    cancel = blocking(Queue.cancel)
    run_now = blocking(Queue.run_now)
    replay = blocking(Queue.replay)
    purge = blocking(Queue.purge)
    update = blocking(Queue.update)
    get_jobs = blocking(Queue.get_jobs)
    get_dlq = blocking(Queue.get_dlq)
    count_jobs = blocking(Queue.count_jobs)
    get_types = blocking(Queue.get_types)
    update_all = blocking(Queue.update_all)
    cancel_all = blocking(Queue.cancel_all)
    replay_all = blocking(Queue.replay_all)
    purge_all = blocking(Queue.purge_all)
    schedule = blocking(Queue.schedule)
    unschedule = blocking(Queue.unschedule)
    get_schedules = blocking(Queue.get_schedules)
    pause_schedule = blocking(Queue.pause_schedule)
    resume_schedule = blocking(Queue.resume_schedule)
    run_schedule = blocking(Queue.run_schedule)
    stats = blocking(Queue.stats)
    get_queues = blocking(Queue.get_queues)
    get_lanes = blocking(Queue.get_lanes)
    get_workers = blocking(Queue.get_workers)
    get_leases = blocking(Queue.get_leases)
    get_quotas = blocking(Queue.get_quotas)
    reseal = blocking(Queue.reseal)
    check = blocking(Queue.check)
    doctor = blocking(Queue.doctor)
    set_queue = blocking(Queue.set_queue)
    set_lane = blocking(Queue.set_lane)
    set_quota = blocking(Queue.set_quota)
    pause = blocking(Queue.pause)
    resume = blocking(Queue.resume)

    def follow(self, job_id: JobRef, after: int = 0) -> Iterator[Update]:
        """What the job has emitted past the number `after`, what comes, and last its ending."""
        follower = Follower(self._owner._core, job_id, after)
        while not follower.has_ended:
            yield from run_blocking(follower.read())

    def lease(self, name: str, *, limit: int = 1, ttl: Duration | None = None) -> Lease:
        """A named lease outside a job, to enter with `with`."""
        return self._owner.lease(name, limit=limit, ttl=ttl)

    def spend(self, quota: Quota | Sequence[Quota], /, **amounts: Amount) -> Spending:
        """As `job.spend`, outside a job, to enter with `with`."""
        return self._owner.spend(quota, **amounts)


def queue_without_app() -> Queue:
    """For a process that was given no Queue, and must not act on a default one's policy."""
    queue = Queue()
    queue._core.policy = replace(queue._core.policy, has_app=False)
    return queue
