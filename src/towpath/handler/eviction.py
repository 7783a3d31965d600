"""Unwinding a run that is over, as a cancellation does.

It cancels the handler's own task and those that have called the job. Others are left alone, since
one may be the keeper of a connection pool that later jobs share.
"""

import asyncio

from towpath.handler import awaiting
from towpath.handler.calls import current_task, wake
from towpath.handler.state import GRACE, RunState
from towpath.handler.verdict import RELEASED
from towpath.runtime.clock import monotonic


class Eviction:
    def __init__(self, run: RunState) -> None:
        self._run = run
        self._since = monotonic()
        self._has_cancelled_root = False

    def spare_root(self) -> None:
        """The handler has ended, and its task goes on with the worker's or a test's own code."""
        if self._has_cancelled_root and isinstance(self._run.home, asyncio.Task):
            self._run.home.uncancel()
        self._has_cancelled_root = False

    def proceed(self) -> None:
        """Once its steps have ended, unwinds the handler and the tasks that have called the job."""
        run = self._run
        # A step that is blocked in a call of its own would never end, since no more are answered.
        waiting = {each for call in run.blocked if not call.outlasts_run for each in call.around}
        if run.port.interruption:
            # Until then the worker's own cancel is on its way, but not to a batch's shared call.
            if run.has_ended or run.home is None:
                self.evict_callers()
        elif not all(step in waiting for step in run.running):
            return
        elif self._evict_root():
            run.changed()  # so that a TaskGroup cancels its own members first
        else:
            self.evict_callers()

    def _evict_root(self) -> bool:
        run = self._run
        root, closing = run.home, run.port.closing
        if not isinstance(root, asyncio.Task) or run.has_ended or self._has_cancelled_root:
            return False
        if root in run.unwinding or root.done():
            return False
        assert closing
        # One that is busy with something else may be in its cleanup already.
        awaited = awaiting.awaited_by(root)
        is_busy = not awaited.is_on_primitive and not any(
            isinstance(future, asyncio.Task) or any(call.wake is future for call in run.blocked)
            for future in awaited.futures
        )
        if is_busy and closing.kind != "parked" and monotonic() < self._since + GRACE:
            root.get_loop().call_later(0.1, run.changed)
            return False
        self._has_cancelled_root = True
        root.cancel()
        return True

    def evict_callers(self) -> None:
        run = self._run
        cut_off = run.has_ended and run.port.interruption
        inside = {scope.task for scope in run.scopes}
        for task in run.callers | inside:
            if not isinstance(task, asyncio.Task) or task is run.home or task.done():
                continue
            # With no task of its own, as in a batch, the run unwinds only what is in its calls.
            if not isinstance(run.home, asyncio.Task) and not run.has_ended:
                continue
            if task is current_task() or task.cancelling() or task in run.unwinding:
                continue
            if cut_off and any(step.task is task for step in run.running):
                run.port.close(RELEASED)
            run.unwinding.add(task)
            task.cancel()
        for call in list(run.blocked):
            if not call.outlasts_run:
                wake(call)
