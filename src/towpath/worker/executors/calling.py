"""Calls a handler for some jobs, in the same way in every executor. One job is a batch of one."""

import asyncio
import contextlib
import contextvars
import inspect
import threading
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence, Set
from functools import partial
from typing import Any, Protocol, cast

from towpath.errors import InvalidInput
from towpath.handler.batch import Batch, BatchFunction, batch_key, running_batch
from towpath.handler.job import (
    Job,
    finish_middleware,
    make_home,
    note_ending,
    resume_middleware,
    running_job,
)
from towpath.handler.registry import Handler, Hook
from towpath.handler.run import Run
from towpath.handler.verdict import RELEASED, Closing, Interruption
from towpath.model import checks
from towpath.model.tracebacks import real_errors
from towpath.runtime.blocking import run_blocking
from towpath.runtime.threads import Ending
from towpath.worker import forks


class Executor(Protocol):
    async def execute(self, handler: Handler, jobs: list[Job]) -> list[Ending]:
        """Returns how the call ended for each job. Meanwhile it gives each job's run a `stop`,
        calls its `begin`, and gives it a `thread` if the call would outlive a cancellation of this
        task.
        """


def runs_of(jobs: list[Job]) -> list[Run]:
    return cast("list[Run]", [job._port for job in jobs])


def attempt(function: Callable[..., Any], *arguments: object) -> Ending:
    pid = forks.pid
    try:
        ending = Ending(function(*arguments))
    except BaseException as error:  # SystemExit too: no handler may end the worker
        ending = Ending(error=error)
    forks.exit_if_forked(pid, ending.error)
    return ending


def bind(function: Callable[[Any], Any], is_batch: bool, jobs: list[Job]) -> Callable[[], Any]:
    if not is_batch:
        return partial(function, jobs[0])
    return lambda: function([cast(BatchFunction, function).load(job.payload) for job in jobs])


async def call_awaited(jobs: list[Job], call: Callable[[], Awaitable[Any]]) -> Ending:
    """In the current task. The call is over once the steps that it began are."""
    task, pid = asyncio.current_task(), forks.pid
    assert task
    # No job of a batch has the task to itself, so none of them may cancel it.
    home = task if running_job.get(None) else None
    for job in jobs:
        make_home(job, home)
    try:
        ending = Ending(await call())
    except BaseException as error:
        ending = Ending(error=error)
    forks.exit_if_forked(pid, ending.error)
    for job in jobs:
        note_ending(job, task.cancelling() > 0)
        if job._flow:
            await job._flow.finish(ending.error)
    return ending


def call_blocking(jobs: list[Job], call: Callable[[], Any]) -> Ending:
    """The same in the current thread. A result that is awaitable is the caller's to go on with."""
    home = threading.current_thread() if running_job.get(None) else None
    for job in jobs:
        make_home(job, home)
    ending = attempt(call)
    if not inspect.isawaitable(ending.result):
        for job in jobs:
            note_ending(job, False)
            if job._flow:
                run_blocking(job._flow.finish(ending.error))
    return ending


def in_middleware(
    hooks: Sequence[Hook], jobs: list[Job], call: Callable[[list[Job]], list[Ending]]
) -> list[Ending]:
    """Enters plain middleware for each job, and shows it that job's own ending. A job whose
    middleware fails before its yield is left out of the call.
    """
    if not hooks:
        return call(jobs)
    if running_job.get(None) is None and batch_key.get() is None:
        # The jobs of a batch with no key may be of different tenants, so it runs as none of them.
        call = partial(_call_in, contextvars.copy_context(), call)
    stacks = {job: contextlib.ExitStack() for job in jobs}
    endings = {job: attempt(_enter, hooks, job, stack) for job, stack in stacks.items()}
    if admitted := [job for job in jobs if endings[job].error is None]:
        called = attempt(call, admitted)
        endings.update(zip(admitted, called.result or [called] * len(admitted), strict=True))
    for job in reversed(jobs):
        endings[job] = attempt(_leave, job, stacks[job], endings[job])
    return list(endings.values())


def _call_in(
    variables: contextvars.Context, call: Callable[[list[Job]], list[Ending]], jobs: list[Job]
) -> list[Ending]:
    return variables.run(call, jobs)


def _enter(hooks: Sequence[Hook], job: Job, stack: contextlib.ExitStack) -> None:
    running_job.set(job)
    make_home(job, thread := threading.current_thread())
    stack.callback(lambda: run_blocking(finish_middleware(job, thread)))
    for hook in hooks:
        hook.enter(stack, job)


def _leave(job: Job, stack: contextlib.ExitStack, ending: Ending) -> Any:
    running_job.set(job)
    resume_middleware(job, threading.current_thread())
    with stack:
        if ending.error is not None:
            raise ending.error
        return ending.result
    return None  # middleware swallowed the handler's exception


def batch_variables(jobs: list[Job]) -> contextvars.Context:
    """The caller's context variables, with a current batch in place of a current job."""
    variables = contextvars.Context()
    for variable, value in contextvars.copy_context().items():
        if variable is not running_job:
            variables.run(variable.set, value)
    variables.run(running_batch.set, Batch(jobs))
    return variables


def share_out(whole: Ending, jobs: list[Job]) -> list[Ending]:
    """What a batch function's ending means for each of its jobs."""
    results, count = whole.result, len(jobs)
    if results is None:
        _close_others(whole.error, jobs)
        return [whole] * count
    if not isinstance(results, Collection) or isinstance(results, str | bytes | Mapping | Set):
        problem = f"it returned {checks.show(results)}"
    elif len(results) != count:
        problem = f"it returned {len(results)} for {count} items"
    else:
        return [Ending(error=it) if isinstance(it, BaseException) else Ending(it) for it in results]
    wanted = "A batch task must return a list with one result for each item, in order, or None"
    return [Ending(error=InvalidInput(f"{wanted}, but {problem}."))] * count


def _close_others(error: BaseException | None, jobs: list[Job]) -> None:
    """When the end of one job's run has ended the call, a deferral puts the others off for as long,
    and anything else hands them back.
    """
    first = next((job._port.closing for job in jobs if job._port.closing), None)
    if first is None or error is None:
        return
    if any(
        isinstance(each, asyncio.CancelledError) or each is first.error
        for each in real_errors(error)
    ):
        same = (
            Closing("deferred", first.delay, first.until) if first.kind == "deferred" else RELEASED
        )
        for job in jobs:
            if job._port.closing is None:
                job._port.close(same)


def must_stop(runs: Sequence[Run]) -> Interruption | None:
    """Why the call that serves these runs has to stop, if it has. Then all of them are interrupted:
    those with no reason of their own are handed back. A cancel stops only a call that serves no
    other job.
    """
    reasons = {run.interruption for run in runs}
    reason = next((each for each in _STOP_ALL if each in reasons), None)
    if reason is None:
        return None if None in reasons else "cancelled"
    passed = max(
        (run.claimed.timeout or 0 for run in runs if run.interruption == "timed_out"), default=0
    )
    for run in runs:
        if run.interruption:
            continue
        if run.claimed.timeout and run.claimed.timeout <= passed:  # its own timer is just behind
            run.interruption = "timed_out"
        else:
            run.interruption = "lease_lost" if reason == "lease_lost" else "shutdown"
    return reason


_STOP_ALL: tuple[Interruption, ...] = ("lease_lost", "timed_out", "shutdown")
