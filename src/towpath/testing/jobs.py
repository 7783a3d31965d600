"""Listing a test's jobs, and running them."""

import asyncio
import functools
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Generic, ParamSpec, TypeVar

from towpath.api.core import core_of
from towpath.api.queue import Queue
from towpath.errors import TowpathError
from towpath.model import checks
from towpath.model.policy import WorkerSettings
from towpath.model.records import JobInfo, Status
from towpath.runtime.blocking import must_await
from towpath.tasks.task import Enqueuer
from towpath.testing.inline import inline_worker

P = ParamSpec("P")
T = TypeVar("T")


class _WithSync(Generic[P, T]):
    """An async function that has a `.sync`, as everything else does."""

    def __init__(self, function: Callable[P, Coroutine[Any, Any, T]]) -> None:
        self._function = must_await(function)
        functools.update_wrapper(self, function)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, T]:
        return self._function(*args, **kwargs)

    def sync(self, *args: P.args, **kwargs: P.kwargs) -> T:
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            pass
        else:
            raise TowpathError("This test is async: leave out `.sync` and await the call.")
        # With a factory, the runner leaves the thread's own event loop as it was.
        with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
            return runner.run(self._function(*args, **kwargs))


@_WithSync
async def enqueued(
    queue: Queue, type: str | Enqueuer[...] | None = None, *, status: Status | None = None
) -> list[JobInfo]:
    """Every committed job, oldest first, or only those of one type or task."""
    name = type.name if isinstance(type, Enqueuer) else type
    page = await _checked(queue).get_jobs(1000, type=name, status=status)
    jobs = list(page)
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
) -> list[JobInfo]:
    """Runs jobs here, one at a time, until none can start. Returns them in the order they began.

    One that is still waiting is pending, and its `waiting_for` says for what. The jobs of a
    batch task that are next to each other in line run as one batch.

    Args:
        skip_delays: Does not stop at delays, backoff, deferrals, sleeps, rates or cool-downs.
        skip_timeouts: When nothing else can run, lets the next wait that has a timeout time out.
        raise_errors: Raises what a handler raised, once that run has been recorded.
        max_runs: Raises if jobs are still coming after this many runs.
    """
    __tracebackhide__ = True
    settings = WorkerSettings.check({"queues": queues})
    checks.flag("skip_delays", skip_delays)
    checks.flag("skip_timeouts", skip_timeouts)
    checks.flag("raise_errors", raise_errors)
    checks.integer("max_runs", max_runs, 1)
    ran: list[int] = []
    error: BaseException | None = None
    async with inline_worker(core_of(_checked(queue)), settings) as worker:
        while error is None:
            runs = await worker.claim(skip_delays, skip_timeouts)
            if not (runs or worker.has_runs):
                break
            if runs and len(ran) >= max_runs:
                error = TowpathError(
                    f"Jobs are still coming after {max_runs:,} runs. {runs[0]} is next. Look for a "
                    "job that defers or enqueues itself without end, or raise max_runs."
                )
            elif runs and runs[0].claimed.type not in core_of(queue).registry.handlers:
                error = TowpathError(
                    f"{runs[0]} has no handler on this queue. Import the module that declares it, "
                    "or leave its queue out of `queues`."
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


def _checked(queue: Queue) -> Queue:
    if not isinstance(queue, Queue):
        checks.refuse("queue", "your Queue object", queue)
    return queue
