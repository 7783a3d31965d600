"""Lets one run's steps and waits take effect as they would if the waits simply blocked.

A step is `enter`, `begin`, its function, `end` and `answer`. A wait is `enter`, `ask` and `answer`.
If an earlier run has stored the call's outcome, it goes straight from `enter` to `answer`.
"""

import asyncio
import contextlib
import sys
import threading
from collections.abc import Callable
from typing import NoReturn, TypeVar

from towpath.errors import LeaseLost
from towpath.handler import output
from towpath.handler.calls import Call, Scope, current_task, enclosing
from towpath.handler.conductor import Conductor
from towpath.handler.failures import Failures
from towpath.handler.journal import MOST
from towpath.handler.port import Port, Request
from towpath.handler.state import GRACE, Home
from towpath.handler.tasks import TaskTree
from towpath.handler.verdict import BETWEEN_STEPS, RELEASED, Closing, Refused, RunOver
from towpath.runtime.clock import monotonic
from towpath.storage.calls.journal import Ask, Entry, PastOutput, Status, Undo

T = TypeVar("T")


class Flow(Conductor):
    """Its methods are for any thread."""

    lines_left = 0  # how often a grant has taken the run out of a line
    has_moved_on = False  # it has had a step, an answer or a grant that no earlier run has
    _handler: tuple[TaskTree | None, Home] | None = None  # where it ran, once it has ended

    def __init__(self, port: Port, home: Home, is_first_run: bool) -> None:
        super().__init__(port, home, is_first_run)
        self.began_at = monotonic()
        self.unentered: dict[object, str] = {}  # blocks, each with its call in words
        self._owing: set[object] = set()  # tasks, cancelled in a call that could not be
        self.pledges: dict[Entry, tuple[str, str, object]] = {}  # transaction, words and caller

    def check(self) -> None:
        """Raises if the caller may start nothing more."""
        port = self.port
        if port.has_ended:
            raise LeaseLost(f"This run of job {port.fence.job_id} is over, and holds no lease.")
        if port.interruption:
            self.stop(self._handing_back())
        if port.closing or self._is_left_behind():
            self.unwinding.add(current_task())
            raise RunOver

    def _handing_back(self) -> Closing:
        """It is between steps only if the next run would repeat no call that was paid for."""
        has_paid = any(not grant.is_open for grant in list(self.grants))
        return RELEASED if has_paid or Call(None).step else BETWEEN_STEPS

    async def _block(self, call: Call, line_up: Callable[[Call], None]) -> None:
        await super()._block(call, line_up)
        if not call.outlasts_run:
            self.check()

    def _is_left_behind(self) -> bool:
        """Whether the handler has ended, and the caller is something that it started."""
        if self._handler is None:
            return False
        tasks, home = self._handler
        if task := current_task():
            return tasks is not None and task in tasks.live
        is_in_later_step = not self.has_ended and any(c in self.running for c in enclosing.get())
        return not (threading.current_thread() in (home, self.home) or is_in_later_step)

    def stop(self, closing: Closing) -> NoReturn:
        """Closes the run, and unwinds the caller."""
        self.unwinding.add(current_task())
        self.close(closing)
        raise closing.error or RunOver

    def refuse(self, message: str) -> NoReturn:
        self.stop(Closing("failed", error=Refused(message)))

    def defer(self, closing: Closing) -> NoReturn:
        if self._is_left_behind():
            raise RunOver
        handling = (
            self.failures and not self.is_over and self.failures.final_behind(sys.exception())
        )
        if handling:
            self.refuse(
                f"move_to_delayed was called while handling the failure of the {handling.kind} "
                f"{handling.name!r}. A step or a wait has begun since, so every later run would "
                "meet that failure and defer again. Defer first, or use job.sleep and call it "
                "again."
            )
        self.stop(closing)

    async def finish(self, error: BaseException | None) -> None:
        """When the handler has returned or raised. Its run lasts until its steps have ended, all is
        stored, and the tasks that are still inside its calls and blocks have left them.
        """
        self.has_ended, self._handler = True, self._handler or (self.tasks, self.home)
        if self._eviction:
            self._eviction.spare_root()
        if error is None:
            self.refuse_unentered()
        self.unentered.clear()
        if error is not None and self.failures:
            self.failures.remark_on(error)
        if self.blocked or self.running or self.scopes or not self.journal.is_flushed():
            await self.outlast(self._is_finished)
        elif self.tasks and self.tasks.live:
            self._evicting().evict_callers()
        if self._rest:
            self._rest.stop()
        # These refer back to the flow, which would then last until the collector's next full pass.
        self.failures = self._rest = self._eviction = None
        self.grants = {}

    def refuse_unentered(self) -> None:
        if self.unentered and not self.port.closing:
            what = next(iter(self.unentered.values()))
            message = (
                f"The handler called {what} and never entered it, so that limited nothing. Put the "
                f"work in a block: `async with job.{what}:`, or `with` in a plain handler."
            )
            self.port.close(Closing("failed", error=Refused(message)))

    def abandon(self) -> None:
        """For a stand-in job, whose block can wait for nothing as it ends."""
        with self.lock:
            self._evicting().spare_root()
            if self.port.closing:
                self.has_ended = True
                self._evicting().evict_callers()

    def _is_finished(self) -> bool:
        me = self.home
        return (
            not self.running
            and (self._is_broken or self.journal.is_flushed())
            and not any(s.task and s.task is not me and not s.task.done() for s in self.scopes)
            and not any(call.task and not call.outlasts_run for call in self.blocked)
        )

    async def load(self, call: Call) -> None:
        with self.lock:
            self.journal.load()
            self._loading += [call] if call.task else []
        await self.until(call, lambda: self.journal.is_loaded)

    async def enter(self, kind: str, name: str, *, pledges: bool = False) -> Call:
        """Begins a step or a wait. `pledges`: it may be a step that a rollback has undone."""
        if self.port.closing and kind == "step":
            self._refuse_if_late(name)
        self.check()
        call = self.new_call()
        while not self.journal.is_loaded:
            try:
                await self.load(call)
            except asyncio.CancelledError:
                self.check()
                call.owes_cancel = True
        with self.lock:
            self._take_entry(call, kind, name, pledges)
            if call.task or call.step is None:
                self.callers.add(call.task or call.thread)
            if self.failures:
                call.handling = sys.exception()
                self._entering.append(call)
        entry = call.entry
        if call.owes_cancel and not (entry.given or entry.cancelled_after is not None):
            self.cancelled(call, cancel := asyncio.CancelledError())
            raise cancel
        if call.owes_cancel:
            self._owing.add(call.task)
        return call

    def _take_entry(self, call: Call, kind: str, name: str, pledges: bool) -> None:
        journal = self.journal
        if latest := journal.latest(kind, name):
            if pledges and latest in self.pledges:
                journal.take_back(latest)
                call.is_second = True
            elif not journal.may_repeat(latest):
                self.refuse_name(kind, name)
        step = call.step
        call.entry = journal.next(kind, name, step.entry if step else None)
        if journal.is_over_limit(kind):
            what = "step" if kind == "step" else "wait"
            self.refuse(
                f"The {what} {name!r} is over the limit of {MOST:,} {what}s for one job. Hand the "
                "work to children with job.join, or go on in a new job."
            )

    def refuse_name(self, kind: str, name: str) -> NoReturn:
        self.refuse(
            f"The name {name!r} is used for a second {kind} in one run, which is allowed only "
            "after "
            f'a failure or a timeout. In a loop, number them, as in f"{name}-{{n}}".'
        )

    def _refuse_if_late(self, name: str) -> None:
        """Nothing shows that a plain handler has queued work in a pool, until that work begins."""
        closing, home = self.port.closing, self.home
        is_parked = closing is not None and closing.kind == "parked"
        is_elsewhere = isinstance(home, threading.Thread) and threading.current_thread() is not home
        if is_parked and is_elsewhere and threading.current_thread() not in self.callers:
            self.refuse(
                f"Another thread began the step {name!r} after the handler had parked in a wait, "
                "so the step would never run. Collect the thread's result before the wait."
            )

    async def spend_entry(self, name: str) -> Entry | None:
        """None inside a step, which stands for all that its function spends."""
        if enclosing.get() and self.new_call().step:
            return None
        if not self.journal.is_loaded:
            await self.load(self.new_call())
        with self.lock:
            return self.journal.next("spend", name, None)

    async def begin(self, call: Call) -> None:
        """Blocks until the step's function may run."""
        await self.until_safe(call)
        if self.port.is_draining and call.step is None:
            self.stop(self._handing_back())
        with self.lock:
            self.check()
            self.running[call] = None
            self.has_moved_on = True
            if self.journal.output:
                self.journal.output.begin_step(call.entry.name)
                self._flush()
            if self._rest:
                self.changed()

    async def record_beginning(self, call: Call) -> None:
        """For a step that can be undone, so that it is known of even if its run is lost."""
        with self.lock:
            call.entry.undo = Undo()
            self.journal.mark(call.entry)
        # As a call inside the step, so that a run which ends meanwhile does not wait for the step.
        await self.until(self.new_call(), self.journal.is_safe_to_act)

    async def emit(self, text: str) -> None:
        if self.port.interruption and not self.port.has_ended:
            self.stop(RELEASED)  # it is not between steps, since a run cannot park here
        self.check()
        if not self.journal.is_loaded:
            await self.load(self.new_call())
        step = Call(None).step if enclosing.get() else None
        with self.lock:
            emitted = self.journal.output = self.journal.output or output.Output(PastOutput())
            fits = emitted.add(step.entry.name if step else None, text, self.has_moved_on)
            self._flush()
        if not fits:
            self.refuse(
                f"The job's output is over the limit of {output.MOST:,} entries or "
                f"{output.MOST_BYTES >> 20} MiB. Emit fewer or smaller values, or store them "
                "elsewhere."
            )
        if emitted.backlog > output.LONGEST_BACKLOG:
            await self.until(self.new_call(), lambda: emitted.backlog <= output.LONGEST_BACKLOG)

    async def store_output(self) -> None:
        """Before something that goes by another way than the journal, and must not overtake it."""
        if emitted := self.journal.output:
            last = emitted.last
            await self.outlast(lambda: self._is_broken or emitted.stored_to >= last)

    async def until_safe(self, call: Call) -> None:
        """Until all that the call could be acting on is stored."""
        if self._entering or not (self._is_alone(call) and self._may_begin()):
            await self.until(call, self._may_begin)

    def take_back(self, call: Call) -> None:
        """It was turned down before it did anything, so it counts as never made."""
        with self.lock:
            self.journal.take_back(call.entry)

    def _may_begin(self) -> bool:
        return self.journal.is_safe_to_act() and self._has_slot()

    def end(self, call: Call, status: Status | None = None, value: str = "") -> None:
        """The step's function has ended. With no status there is nothing to store."""
        with self.lock:
            if status and (status == "ok" or not self.is_over):
                self._store(call, status, value)
            del self.running[call]
            if self.grants:
                self.grants = {grant: s for grant, s in self.grants.items() if s is not call}
            if call.wake is not None or not status or call.is_cut_off or self.is_over:
                self.changed()

    def _store(self, call: Call, status: Status, value: str) -> None:
        entry = call.entry
        # With nothing beside it, its answer is as good as given, which saves writing that later.
        entry.given = not call.is_cut_off and self._is_alone(call)
        self.journal.store(entry, status, value)
        self.note_stored(call, status)

    def note_stored(self, call: Call, status: Status) -> None:
        for scope in call.around:
            if isinstance(scope, Scope) and scope.is_open:
                scope.after_step()
        if status == "ok":
            self.make_final(call.failures)

    def store_failure(self, call: Call, value: str) -> None:
        with self.lock:
            self.journal.store(call.entry, "failed", value)

    def ask(self, call: Call, ask: Ask) -> None:
        with self.lock:
            self.journal.ask(call.entry, ask)

    async def answer(self, call: Call) -> str:
        """Blocks until it is this call's turn, and returns its entry's value."""
        entry = call.entry
        if entry.cancelled_after is not None:
            await self._cancel_again(call)
        was_given = entry.given and entry.turn is not None
        while True:
            try:
                await self._block(call, self._line_up)
                break
            except asyncio.CancelledError:
                self.check()
                if not was_given:
                    raise
                self._owing.add(call.task)
        with self.lock:
            self._turns.last = max(self._turns.last, entry.turn or 0)
            if not entry.given:
                # This is stored before the next step begins. Otherwise, after a crash in that step,
                # a timer could cancel this call as it is replayed, and lead down another branch.
                entry.given = self.has_moved_on = True
                self.journal.mark(entry)
                if self.journal.output and entry.kind != "step" and self._is_alone(call):
                    self.journal.output.end_replay()
            value, entry.value = entry.value or "null", ""
        return value

    async def _cancel_again(self, call: Call) -> NoReturn:
        """An earlier run cancelled this call, so it blocks until this run does so too."""
        entry = call.entry
        timer: asyncio.TimerHandle

        def refuse() -> None:
            nonlocal timer
            if any(each.lines for each in self.waits):  # what cancels it may be behind that
                timer = loop.call_later(GRACE, refuse)
            elif not self.is_over:
                self.close(Closing("failed", error=Refused(message)))

        def expect(call: Call) -> None:
            self._turns.expect_cancel(call)
            self.waits[call] = None

        message = (
            f"An earlier run cancelled the {entry.kind} {entry.name!r} and went on, but this run "
            "has not cancelled it. Keep the timeout or the race around it, or give it a new name."
        )
        if call.task is None:
            self.refuse(message)
        # A timer that fired early was passed over by a call that could not be cancelled.
        is_owed = call.task in self._owing and call.task.cancelling()
        self._owing.discard(call.task)
        if not is_owed:
            loop = call.task.get_loop()
            timer = loop.call_later((entry.cancelled_at or 0) + GRACE, refuse)
            try:
                await self._block(call, expect)
            except asyncio.CancelledError:
                self.check()
                if self._turns.is_due(call):
                    raise
            finally:
                timer.cancel()
        while True:
            with contextlib.suppress(asyncio.CancelledError):
                await self._block(call, self._line_up)
                break
            self.check()
        raise asyncio.CancelledError

    def fail(self, call: Call, error: BaseException) -> NoReturn:
        with self.lock:
            self._note_failure(call, error)
        raise error

    def cancelled(self, call: Call, error: asyncio.CancelledError) -> None:
        """If it was the handler that cancelled the call, that counts as its failure."""
        with self.lock:
            entry = call.entry
            if self.is_over or error is call.error:
                return
            if entry.cancelled_after is None:
                entry.cancelled_after = self._turns.last
                entry.cancelled_at = monotonic() - self.began_at
                self.journal.mark(entry)
            self._note_failure(call, error)
            self.changed()

    def _note_failure(self, call: Call, error: BaseException) -> None:
        self.failures = self.failures or Failures()
        self.failures.add(call, error, self.tree() if call.task else None)

    def add_scope(self, scope: Scope) -> None:
        scope.task = self.new_call().task
        with self.lock:
            self.scopes[scope] = None

    def remove_scope(self, scope: Scope) -> None:
        with self.lock:
            del self.scopes[scope]
            if self.blocked:
                self.changed()

    async def request(self, request: Request[T]) -> T:
        with self.holding():
            return await self.port.call(request)

    def is_called(self, call: Call) -> bool:
        return call.is_called and self._has_slot()
