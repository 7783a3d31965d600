"""Listing a test's jobs, and running them."""

import asyncio
import contextlib
import functools
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from towpath import under_test
from towpath.api.core import Core, core_of
from towpath.api.queue import Queue
from towpath.errors import TowpathError
from towpath.handler import writes
from towpath.model import checks
from towpath.model.policy import WorkerSettings
from towpath.model.records import JobInfo, Status
from towpath.runtime import clock
from towpath.runtime.blocking import (
    as_not_blocking,
    is_blocking,
    must_await,
    run_blocking,
)
from towpath.runtime.platform import running_loop
from towpath.runtime.threads import in_thread, outlast
from towpath.storage.calls import testing
from towpath.storage.transport import borrowed
from towpath.storage.transport.lent import Enclosing
from towpath.tasks.task import Enqueuer
from towpath.testing.inline import inline_worker

P = ParamSpec("P")
T = TypeVar("T")

_DEEPEST = 50  # jobs that `eager` runs inside each other

# Found before `.sync` starts its event loop, from which a framework's transaction cannot be seen.
_enclosing: ContextVar[Enclosing | None] = ContextVar("towpath.test_transaction", default=None)
_depth: ContextVar[int] = ContextVar("towpath.eager_depth", default=0)


class _WithSync(Generic[P, T]):
    """An async function that has a `.sync`, as everything else does."""

    def __init__(self, function: Callable[Concatenate[Queue, P], Coroutine[Any, Any, T]]) -> None:
        self._function = must_await(function)
        functools.update_wrapper(self, function)

    def __call__(self, queue: Queue, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, T]:
        return self._function(queue, *args, **kwargs)

    def sync(self, queue: Queue, *args: P.args, **kwargs: P.kwargs) -> T:
        if running_loop():
            raise TowpathError("This test is async: leave out `.sync` and await the call.")
        token = _enclosing.set(run_blocking(core_of(_checked(queue)).enclosing()))
        try:
            # With a factory, the runner leaves the thread's own event loop as it was.
            with asyncio.Runner(loop_factory=clock.Loop) as runner:
                return runner.run(self._function(queue, *args, **kwargs))
        finally:
            _enclosing.reset(token)


@contextlib.asynccontextmanager
async def _inside(core: Core, connection: object) -> AsyncIterator[None]:
    """Has the queue work in that connection's transaction, or else in a framework's."""
    enclosing = _enclosing.get() or await core.enclosing()
    _enclosing.set(None)  # it is not its handlers'
    with contextlib.ExitStack() as stack:
        if enclosing and (connection is None or borrowed.is_djangos(connection)):
            connection = stack.enter_context(enclosing.lend())
        elif borrowed.is_djangos(connection) and not borrowed.is_in_transaction(connection):
            connection = None
        if connection is None or core.lent:
            yield
            return
        connection = await borrowed.outermost(connection)
        stack.enter_context(writes.ignoring_transaction_of(connection))
        async with core.lending(borrowed.for_any_thread(connection)):
            yield


@_WithSync
async def enqueued(
    queue: Queue,
    type: str | Enqueuer[...] | None = None,
    *,
    status: Status | None = None,
    connection: object = None,
) -> list[JobInfo]:
    """Every job, oldest first, or only those of one type or task. With `connection`, also those
    that its transaction has yet to commit.
    """
    name = type.name if isinstance(type, Enqueuer) else type
    async with _inside(core_of(_checked(queue)), connection):
        jobs = list(page := await queue.get_jobs(1000, type=name, status=status))
        while page.next:
            jobs += (page := await queue.get_jobs(1000, page.next, type=name, status=status))
    return jobs[::-1]


@_WithSync
async def drain(
    queue: Queue,
    *,
    queues: Sequence[str] | None = None,
    skip_delays: bool = False,
    skip_timeouts: bool = False,
    raise_errors: bool = True,
    max_runs: int = 1000,
    connection: object = None,
) -> list[JobInfo]:
    """Runs jobs here, one at a time, until none can start. Returns them in the order they began.

    One that is still waiting is pending, and its `waiting_for` says for what. The jobs of a
    batch task that are next to each other in line run as one batch.

    Args:
        skip_delays: Does not stop at delays, backoff, deferrals, sleeps, rates or cool-downs.
        skip_timeouts: When nothing else can run, lets the next wait that has a timeout time out.
        raise_errors: Raises what a handler raised, once that run has been recorded.
        max_runs: Raises if jobs are still coming after this many runs.
        connection: Does it all in this connection's transaction, for the test to roll back. In a
            Django TestCase that is the default.
    """
    __tracebackhide__ = True
    settings = WorkerSettings.check({"queues": queues})
    checks.flag("skip_delays", skip_delays)
    checks.flag("skip_timeouts", skip_timeouts)
    checks.flag("raise_errors", raise_errors)
    checks.integer("max_runs", max_runs, 1)
    core = core_of(_checked(queue))
    ran: list[int] = []
    error: BaseException | None = None
    async with _inside(core, connection):
        await _refuse_foreign_jobs(core, settings.queues)
        async with inline_worker(core, settings) as worker:
            while error is None:
                runs = await worker.claim(skip_delays, skip_timeouts)
                if not (runs or worker.has_runs):
                    break
                if runs and len(ran) >= max_runs:
                    error = TowpathError(
                        f"Jobs are still coming after {max_runs:,} runs. {runs[0]} is next. Look "
                        "for a job that defers or enqueues itself without end, or raise max_runs."
                    )
                elif runs and runs[0].claimed.type not in core.registry.handlers:
                    error = TowpathError(
                        f"{runs[0]} has no handler on this queue. Import the module that declares "
                        "it, or leave its queue out of `queues`."
                    )
                else:
                    ran += [run.claimed.id for run in runs]
                    failure, runs = await worker.perform(runs), []
                    if raise_errors or isinstance(failure, KeyboardInterrupt):
                        error = failure
                if error is not None:
                    await worker.hand_back(runs)
        # Only now: worker hooks get to clean up, as they would after a failed job.
        if error is not None:
            raise error
        return [job for id in dict.fromkeys(ran) if (job := await queue.get_job(id))]


async def _refuse_foreign_jobs(core: Core, queues: list[str] | None) -> None:
    tests = under_test.current()
    age = under_test.now() - (tests.began if tests else under_test.IMPORTED_AT)
    if job_id := await core.call(testing.foreign_job(queues, age)):
        raise TowpathError(
            f"Job {job_id} was in this database before the tests began, so drain has run nothing. "
            'Give the test the fixture `towpath_db`, or use a database with "test" in its name.'
        )


@contextlib.contextmanager
def eager(
    queue: Queue, *, skip_delays: bool = False, raise_errors: bool = True, connection: object = None
) -> Iterator[None]:
    """Inside this block, each enqueue and each event is drained before its call returns. That is
    done in the transaction that the call has joined, if any, or else in `connection`'s.
    """

    turns: defaultdict[object, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def drain_now(ids: list[int], joined: object) -> None:
        if (depth := _depth.get()) >= _DEEPEST:
            raise TowpathError(f"Jobs have enqueued each other {_DEEPEST} deep, with no end.")
        arguments = (queue, ids if depth else None, joined, skip_delays, raise_errors)
        token = _depth.set(depth + 1)
        try:
            if not is_blocking():
                # Or one call would take another's job, and that would return before it has run.
                async with turns[asyncio.get_running_loop(), depth]:
                    await _drain_for(*arguments)
            elif running_loop():
                await outlast(in_thread(lambda: _drain_for.sync(*arguments)))
            else:
                as_not_blocking(_drain_for.sync, *arguments)
        finally:
            _depth.reset(token)

    core = core_of(_checked(queue))
    before = core.after_work_added, core.test_connection
    core.after_work_added, core.test_connection = drain_now, connection
    try:
        yield
    finally:
        core.after_work_added, core.test_connection = before


@_WithSync
async def _drain_for(
    queue: Queue, own: list[int] | None, connection: object, skip_delays: bool, raise_errors: bool
) -> None:
    """own: the jobs that a handler has added. Others must not run inside that handler, so if there
    are any, all are left to the drain around it.
    """
    __tracebackhide__ = True
    async with _inside(core := core_of(queue), connection):
        if own is None or not await core.call(testing.has_other_work(own, skip_delays)):
            await drain(
                queue, skip_delays=skip_delays, raise_errors=raise_errors, connection=connection
            )


def _checked(queue: Queue) -> Queue:
    if not isinstance(queue, Queue):
        checks.refuse("queue", "your Queue object", queue)
    return queue
