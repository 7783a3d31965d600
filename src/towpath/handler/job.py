"""The job that a handler is given."""

import asyncio
import builtins
import threading
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any, NoReturn, ParamSpec, TypeVar, overload

from towpath.errors import InvalidInput, LeaseLost, TowpathError
from towpath.handler import pledges, waits, writes
from towpath.handler.flow import Flow
from towpath.handler.joined import Joined
from towpath.handler.lease import Lease, RunGrantor
from towpath.handler.port import (
    BeginCompletion,
    Checkpoint,
    Execute,
    Port,
    Seal,
)
from towpath.handler.spending import RunAccount, Spending
from towpath.handler.state import Home
from towpath.handler.steps import Step, StepRun
from towpath.handler.tasks import Node
from towpath.handler.verdict import RELEASED, Closing, Interruption, RunOver, Verdict, judge
from towpath.model import checks, codec
from towpath.model.checks import Duration
from towpath.model.options import UNSET, NewJob, job_list
from towpath.model.quota import Amount, Quota
from towpath.model.records import Enqueued
from towpath.runtime.blocking import SyncBase, blocking, must_await, run_blocking
from towpath.storage.calls import work
from towpath.storage.calls.waits import dependencies
from towpath.storage.calls.wire import Claimed, Fence
from towpath.storage.calls.work import set_progress
from towpath.storage.failures import ConnectionLost
from towpath.storage.transport import borrowed

P = ParamSpec("P")
T = TypeVar("T")

_first_use = threading.Lock()


class Job:
    """One run of a job. `attempt` counts from 1; `cursor` is None until a run has stored one."""

    __slots__ = (
        "__weakref__",
        "_attempt_at_cursor",
        "_claimed",
        "_flow",
        "_has_seen_interruption",
        "_home",
        "_port",
        "attempt",
        "cursor",
        "id",
        "payload",
        "queue",
        "type",
    )

    def __init__(self, claimed: Claimed, port: Port) -> None:
        assert claimed.payload is not None
        self._claimed = claimed
        self._port = port
        self._flow: Flow | None = None  # made on first use, so that other jobs pay nothing
        self._home: Home = None
        self._has_seen_interruption = False
        self.id = claimed.id
        self.type = claimed.type
        self.queue = claimed.queue
        self.attempt = self._attempt_at_cursor = claimed.attempts + 1
        self.payload: Any = codec.decode("payload", claimed.payload)
        self.cursor: Any = claimed.cursor and codec.decode("cursor", claimed.cursor)

    def __repr__(self) -> str:
        return f"<Job {self.id} {self.type!r}, attempt {self.attempt}>"

    @property
    def worker_id(self) -> int:
        """The worker that runs it, as `get_workers` lists it."""
        return self._port.fence.worker_id

    @property
    def max_attempts(self) -> int:
        """How many failed attempts send it to the DLQ."""
        return self._claimed.max_attempts

    @property
    def deferrals(self) -> int:
        """How many of its earlier runs ended by being put off."""
        return self._claimed.deferrals

    @property
    def runs(self) -> int:
        """How many runs it has had before this one, however they ended."""
        return self._claimed.runs

    @property
    def enqueued_at(self) -> datetime:
        """When it was enqueued, by the database's clock."""
        return datetime.fromtimestamp(self._claimed.enqueued_at, UTC)

    @property
    def scheduled_for(self) -> datetime:
        """When it was first due: for a recurring job, its tick. Retries do not change it."""
        return datetime.fromtimestamp(self._claimed.scheduled_for or self._claimed.enqueued_at, UTC)

    @property
    def headers(self) -> Mapping[str, str]:
        """What its producer, or enqueue middleware, gave as `headers`."""
        headers: dict[str, str] = codec.decode("headers", self._claimed.headers or "{}")
        return headers

    @property
    def resources(self) -> Mapping[str, Any]:
        """What this worker's `around_worker` hooks yielded."""
        return self._port.resources

    @property
    def interrupted(self) -> Interruption | None:
        """Why this run should stop. Nothing can stop a thread, so a long plain handler checks.

        A handler that has seen a reason here has not finished, even if it then returns.
        """
        if reason := self._port.interruption:
            self._has_seen_interruption = True
        return reason

    @property
    def sync(self) -> "SyncJob":
        """The same operations as blocking calls, for a plain handler."""
        return SyncJob(self)

    def move_to_delayed(self, when: datetime | Duration, *, cursor: Any = UNSET) -> NoReturn:
        """Ends this run, and has the job go on at an instant or after a duration.

        It uses no attempt, and takes effect even if the handler catches what it raises.
        """
        text = None if cursor is UNSET else codec.encode("cursor", cursor)
        if isinstance(when, datetime):
            closing = Closing("deferred", until=checks.instant("when", when), cursor=text)
        else:
            closing = Closing("deferred", delay=checks.duration("when", when), cursor=text)
        if self._flow:
            self._flow.defer(closing)
        self._port.close(closing)
        raise RunOver

    def lease(self, name: str, *, limit: int = 1, ttl: Duration | None = None) -> Lease:
        """A named lease. If it is taken, entering it waits for this job's turn."""
        return lease_for(self, (), name, limit, ttl)

    def spend(self, quota: Quota | Sequence[Quota], /, **amounts: Amount) -> Spending:
        """A block that takes these amounts from each quota, or from none.

        If they do not fit, entering it waits for this job's turn, with no attempt used. It raises
        QuotaExhausted if that would take longer than a quota's `max_wait`.
        """
        return spend_for([self], quota, amounts)

    @must_await
    async def checkpoint(
        self,
        cursor: Any,
        *,
        enqueue: Iterable[NewJob] = (),
        group: str | None = None,
        connection: object = None,
    ) -> list[Enqueued]:
        """Stores the cursor and enqueues the jobs in one commit. A new cursor renews the attempts.

        With `group` they are this job's children, which a later `join(group)` waits for. Once a
        run has reached that join, the pages of later runs are ignored. With `connection`, that one
        commit is the connection's own.
        """
        text, flow = codec.encode("cursor", cursor), flow_of(self)
        self._check_may_write()
        await flow.store_output()
        if group is not None:
            group = await waits.open_group(flow, checks.name("group", group))
            if group is None:
                self.cursor = cursor
                return []
        jobs = job_list("enqueue", enqueue)
        if connection is not None and self._port.schema:
            borrowed.check(connection)
            added = await pledges.pledge_checkpoint(flow, connection, text, jobs, group)
        elif connection is None and writes.has_uncommitted():
            flow.refuse(
                "A checkpoint was made while the handler had writes uncommitted. It is stored on "
                "its own, so after a rollback the job would go on without them. Commit first, or "
                "give checkpoint connection= to store it in that transaction."
            )
        else:
            try:
                added = await flow.request(Checkpoint(text, jobs, group))
            except ConnectionLost:
                flow.stop(RELEASED)  # only the cursor of the next run can tell whether it committed
            self.attempt = self._attempt_at_cursor if text == self._claimed.cursor else 1
        flow.grants = {}  # the next run goes on from here
        if flow.journal.output and text != self._claimed.cursor:
            flow.journal.output.end_replay()
        self.cursor = cursor
        return added

    def _check_may_write(self) -> None:
        """A handler that a shutdown has interrupted may still save what it has done."""
        port = self._port
        if port.interruption == "lease_lost" or port.has_ended:
            self._has_seen_interruption = True
            raise LeaseLost(f"This run of job {self.id} no longer holds its lease.")
        if port.interruption != "shutdown" or (port.closing or RELEASED).kind != "released":
            flow_of(self).check()

    # A handler that waits does what it would do if these calls simply blocked. Its run may be
    # parked in one, and the handler then starts again from the top and is given the same answers.

    @overload
    async def step(
        self,
        name: str | Step,
        function: Callable[P, Awaitable[T]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T: ...

    @overload
    async def step(
        self, name: str | Step, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...

    @must_await
    async def step(
        self, name: str | Step, function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Calls the function and stores its value or its exception, which later runs get without
        calling it. A retry calls it again if the handler has begun no step or wait since it failed.

        The value comes back as the function's annotated type. A plain function runs in a thread.
        A new value renews this job's attempts.
        """
        watch_writes()
        step = StepRun(flow_of(self), name, function, args, kwargs)
        value = await step.result()
        if step.is_new:
            self.attempt = self._attempt_at_cursor = 1
        return value

    @must_await
    async def join(
        self,
        name: str,
        jobs: Iterable[NewJob] | None = None,
        *,
        allow_failures: bool = False,
        timeout: Duration | datetime | None = None,
        fail_fast: bool = False,
    ) -> Joined:
        """Enqueues `jobs` as children, once, and waits until all of that name have ended.

        Raises ChildFailed if any of them did not complete, unless failures are allowed. With
        `fail_fast` the first failure is enough, and after `timeout` it raises TimeoutError. Both
        cancel the children that are left, and raise once those have ended.
        """
        return await waits.join(flow_of(self), name, jobs, allow_failures, timeout, fail_fast)

    async def dependencies(self) -> Joined:
        """The jobs that this one was enqueued `after`, all of which have ended."""
        flow = flow_of(self)
        return Joined(flow, "", await flow.request(Execute(dependencies(self.id))))

    @overload
    async def wait_for(
        self, name: str, timeout: Duration | datetime | None = None, *, type: builtins.type[T]
    ) -> T: ...

    @overload
    async def wait_for(
        self, name: str, timeout: Duration | datetime | None = None, *, type: Any = None
    ) -> Any: ...

    @must_await
    async def wait_for(
        self, name: str, timeout: Duration | datetime | None = None, *, type: Any = None
    ) -> Any:
        """The value of the first event of this name that is sent to this job, as `type`.

        Raises TimeoutError if none has come by the timeout, which the first call fixes.
        """
        return await waits.wait_for(flow_of(self), name, timeout, type)

    @must_await
    async def sleep(self, name: str, duration: Duration | datetime) -> None:
        """Waits for a duration from the first call, or until an instant, and holds no worker."""
        await waits.sleep(flow_of(self), name, duration)

    @must_await
    async def emit(self, value: Any) -> None:
        """Appends any JSON value to this job's output, for `queue.follow` to give.

        It returns before the commit. All of it is stored before the step or the run that made it.
        """
        await flow_of(self).emit(codec.encode("output", value))

    @must_await
    async def progress(self, value: Any) -> None:
        """Stores any JSON value, for `get_job(...).progress` to show."""
        report = set_progress(self._port.fence, codec.encode("progress", value, 64 * 1024))
        # A missed report is no reason to fail the work that it reports on.
        request = Execute(report, skip_in_outage=True)
        await (self._flow.request(request) if self._flow else self._port.call(request))

    @must_await
    async def complete(self, result: Any = None, *, connection: object) -> None:
        """Completes the job when `connection`'s transaction commits, and only if it does.

        If this run has lost its lease by then, that commit fails.
        """
        port, text = self._port, codec.encode_result(result)
        run = borrowed.runner(connection) if port.schema else None
        try:
            self._check_may_write()
        except BaseException:
            if run:  # with no token, so that the commit fails even if the handler goes on to it
                await run(port.schema, work.complete_at_commit(Fence(self.id, 0, 0), None))
            raise
        if self._flow:
            await self._flow.store_output()
        await port.call(BeginCompletion(text))
        if run and not await run(
            port.schema, await port.call(Seal(work.complete_at_commit(port.fence, text)))
        ):
            raise LeaseLost(
                f"This run of job {self.id} no longer holds its lease. Roll the transaction back: "
                "it cannot commit."
            )


class SyncJob(SyncBase[Job]):
    """A Job's operations as blocking calls."""

    __slots__ = ()

    checkpoint = blocking(Job.checkpoint)
    emit = blocking(Job.emit)
    progress = blocking(Job.progress)
    complete = blocking(Job.complete)
    join = blocking(Job.join)
    dependencies = blocking(Job.dependencies)
    wait_for = blocking(Job.wait_for)
    sleep = blocking(Job.sleep)

    @overload
    def step(
        self,
        name: str | Step,
        function: Callable[P, Awaitable[T]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T: ...

    @overload
    def step(
        self, name: str | Step, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...

    def step(
        self, name: str | Step, function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Calls the function and stores its value, which later runs get without calling it."""
        return run_blocking(self._owner.step(name, function, *args, **kwargs))

    def move_to_delayed(self, when: datetime | Duration, *, cursor: Any = UNSET) -> NoReturn:
        """Ends this run, and has the job go on at an instant or after a duration."""
        self._owner.move_to_delayed(when, cursor=cursor)

    def lease(self, name: str, *, limit: int = 1, ttl: Duration | None = None) -> Lease:
        """A named lease, to enter with `with`."""
        return self._owner.lease(name, limit=limit, ttl=ttl)

    def spend(self, quota: Quota | Sequence[Quota], /, **amounts: Amount) -> Spending:
        """A block that takes these amounts from each quota, to enter with `with`."""
        return self._owner.spend(quota, **amounts)


def lease_for(
    job: Job, others: Sequence[Port], name: str, limit: int, ttl: Duration | None
) -> Lease:
    """The job holds it. If it is taken, the others join its line too."""
    shortest = job._port.lease_duration
    seconds = shortest if ttl is None else checks.duration("ttl", ttl)
    if seconds < shortest:
        raise InvalidInput(
            f"ttl is {seconds:g} s, shorter than this job's own lease of {shortest:g} s, so "
            "it could pass to another while this job is still running. Leave ttl out."
        )
    lease = Lease(grantor := RunGrantor(flow := flow_of(job), others), name, limit, seconds)
    flow.unentered[grantor] = f"lease({name!r})"
    return lease


def spend_for(
    jobs: Sequence[Job], quota: Quota | Sequence[Quota], amounts: dict[str, Amount]
) -> Spending:
    """One request for all the jobs, which share what it costs and wait together."""
    flow = flow_of(jobs[0])
    account = RunAccount(flow, [job._port for job in jobs[1:]], jobs[0].cursor)
    spending = Spending(account, quota, amounts)
    flow.unentered[account] = "spend(...)"
    return spending


def flow_of(job: Job) -> Flow:
    if job._flow is None:
        with _first_use:  # by a plain handler's threads, all at once
            # A claim leaves `scheduled_for` out only for a job that has never run.
            is_first_run = job._claimed.scheduled_for is None
            job._flow = job._flow or Flow(job._port, job._home, is_first_run)
    return job._flow


def new_task_of(job: Job | None, loop: asyncio.AbstractEventLoop) -> Node | None:
    """For a task that is being started with this job in its context."""
    if job is None or job._port.has_ended or not isinstance(home := job._home, asyncio.Task):
        return None
    if home.get_loop() is not loop:
        return None
    if (flow := flow_of(job)).loop is not loop:
        flow.use_loop(loop)
    return flow.tree().new_node()


def make_home(job: Job, home: Home) -> None:
    """The task or the thread in which its handler is about to be called."""
    job._home = home
    if job._flow:
        job._flow.move_to(home)


def resume_middleware(job: Job, home: Home) -> None:
    """After its handler. If the run is not over, middleware may have steps and waits of its own."""
    port = job._port
    if not (port.closing or port.interruption) and (job._flow is None or job._flow.has_ended):
        make_home(job, home)


async def finish_middleware(job: Job, home: Home) -> None:
    if (flow := job._flow) and flow.home is home and not flow.has_ended:
        await flow.finish(None)


def note_ending(job: Job, was_cancelled: bool) -> None:
    """As its handler ends. One that has seen its interruption has not finished."""
    if job._port.interruption and (was_cancelled or job._has_seen_interruption):
        job._port.close(RELEASED)


def judge_job(job: Job, error: BaseException | None) -> Verdict:
    """What its worker will make of this run, if the handler ends with `error`."""
    port, is_last = job._port, job.attempt >= job.max_attempts
    was_cancelled = isinstance(job._home, asyncio.Task) and job._home.cancelling() > 0
    has_seen = port.interruption and (was_cancelled or job._has_seen_interruption)
    closing = port.closing or (RELEASED if has_seen else None)
    verdict = judge(port.interruption, closing, error, is_last, port.retry_on)
    if job._claimed.on_crash == "dlq" and verdict.outcome == "timed_out":
        return Verdict("timed_out", True)
    return verdict


def failure_of(job: Job) -> Exception | None:
    """What its run fails of, whatever its handler has caught."""
    return job._port.closing.error if job._port.closing else None


def interruption_of(job: Job) -> Interruption | None:
    """For towpath's own code, whose look does not count as the handler's."""
    return job._port.interruption


def watch_writes() -> None:
    writes.watch_libraries(_is_in_job)


def _is_in_job() -> bool:
    return running_job.get(None) is not None


running_job: ContextVar[Job] = ContextVar("towpath.job")


def current_job() -> Job:
    """The job whose handler is running, from anywhere in that handler's calls."""
    try:
        return running_job.get()
    except LookupError:
        raise TowpathError("current_job() was called outside a handler.") from None
