"""Blocks a run's calls, and lets each on when its turn has come.

On an event loop it acts only once the handler's tasks have stopped moving, and then does one thing:
it gives the next answer (turns.py), lets steps begin, or parks the run (rest.py). Calls from other
threads are served as soon as they can be.
"""

import asyncio
import contextlib
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from towpath.errors import DatabaseUnavailable
from towpath.handler import awaiting
from towpath.handler.calls import Call, current_task, wake
from towpath.handler.eviction import Eviction
from towpath.handler.failures import Failures
from towpath.handler.port import Message, Port
from towpath.handler.rest import Rest
from towpath.handler.state import Home, RunState
from towpath.handler.tasks import TaskTree
from towpath.handler.turns import Turns
from towpath.handler.verdict import RELEASED, UNOPENED, Closing
from towpath.model import sealed
from towpath.runtime.blocking import is_blocking, promise, result_of
from towpath.runtime.clock import monotonic
from towpath.runtime.platform import running_loop
from towpath.runtime.threads import Waker, waker_of
from towpath.storage.calls.journal import Entry, Recorded

T = TypeVar("T")

_QUIET_TURNS = 4  # of the loop with no move; a result crosses a `gather` in two
_MOST_TURNS = 1000  # for a task that never stops moving
_HOLD = 2  # seconds that a call waits for the job's other calls, or for a task's cleanup


class Conductor(RunState):
    """Its public methods are for any thread."""

    failures: Failures | None = None
    _waker: Waker
    _rest: Rest | None = None
    _eviction: Eviction | None = None
    _is_settling = False
    _is_broken = False  # the journal can take no more
    _requests = 0  # on their way, and so keeping a task from its next step or wait
    _staging = 0  # steps that have taken a turn and are not yet in line for it
    _held_since: float | None = None
    _unwinding_since: float | None = None
    _look_again: asyncio.TimerHandle | None = None

    def __init__(self, port: Port, home: Home, is_first_run: bool) -> None:
        super().__init__(port, home, is_first_run)
        self._gated: dict[Call, None] = {}  # the blocked calls that have a condition
        self._asking: dict[Entry, Call] = {}  # those whose entries have no turn yet
        self._entering: list[Call] = []  # they may be acting on a failure
        self._loading: list[Call] = []  # they are waiting for the journal
        self._turns = Turns()

    def new_call(self) -> Call:
        task = None if is_blocking() else current_task()
        if task and task.get_loop() is not self.loop:
            if self.loop and self.loop.is_running():
                task = None  # a second loop is served as another thread is
            else:
                self.use_loop(task.get_loop())
        call = Call(task)
        if task is None:
            call.blocks_loop = is_blocking() and current_task() is not None
        elif task is not self.home:
            self.tree().adopt(task)
        return call

    def use_loop(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop, self._waker, self.tasks, self._is_settling = loop, waker_of(loop), None, False

    def move_to(self, home: Home) -> None:
        """From middleware to the handler, or back. What the one has begun is not the other's."""
        with self.lock:
            if home is not self.home or self.has_ended:
                self.home, self.tasks = home, None
                self.callers.clear()
                for scope in self.scopes:
                    scope.task = None
            self.has_ended = False

    def tree(self) -> TaskTree:
        if self.tasks is None:
            self.tasks = TaskTree(self.home if isinstance(self.home, asyncio.Task) else None)
        return self.tasks

    def holding(self, *, turn: bool = False) -> "_Holding":
        """Around one of the job's own round trips, whose time must not decide a race. With `turn`,
        the caller takes a turn of its own meanwhile, and no later one may be given first.
        """
        return _Holding(self, turn)

    async def reply_to(self, message: Message[T]) -> T:
        """For a message that many runs send at once. They are woken with one system call."""
        with self.holding():
            sent = self.port.send(message)
            if not is_blocking() and self.loop is not None and running_loop() is self.loop:
                woken, waker = self.loop.create_future(), self._waker
                sent.add_done_callback(lambda _: waker.soon(partial(_set_done, woken)))
                await woken
            return sent.result() if sent.done() else await result_of(sent)

    async def until(self, call: Call, condition: Callable[[], bool]) -> None:
        def gate(call: Call) -> None:
            call.condition, self._gated[call] = condition, None
            if call.lines:
                self.waits[call] = None

        await self._block(call, gate)

    async def outlast(self, condition: Callable[[], bool]) -> None:
        """Blocks until it holds, even if the run is over or the caller is cancelled."""
        (call := self.new_call()).outlasts_run = True
        while not condition():
            with contextlib.suppress(asyncio.CancelledError):
                await self.until(call, condition)

    async def _block(self, call: Call, line_up: Callable[[Call], None]) -> None:
        woken: Any = call.task.get_loop().create_future() if call.task else promise()
        try:
            with self.lock:
                call.wake, self.blocked[call] = woken, None
                line_up(call)
                if self._is_alone(call) and not self._entering and not self.is_over:
                    self._advance(is_settled=False)
                else:
                    self.changed()
            if call.task:
                await woken
            elif is_blocking():
                while not woken.done():  # in steps, since a thread has no timers to rest by
                    with contextlib.suppress(TimeoutError):
                        woken.result(1)
                    if not woken.done():
                        self.changed()
            else:
                await result_of(woken)
        finally:
            with self.lock:
                call.wake = call.condition = None
                del self.blocked[call]
                self._gated.pop(call, None)
                self.waits.pop(call, None)
                if self._asking and hasattr(call, "entry"):
                    self._asking.pop(call.entry, None)
                if self.blocked or self._rest:
                    self.changed()

    def _line_up(self, call: Call) -> None:
        entry = call.entry
        if entry.turn is None and entry.cancelled_after is None:
            self._asking[entry] = call
            if entry.kind not in ("step", "spend"):
                self.waits[call] = None
        elif call.task:
            self._turns.add(call)
        else:
            call.condition = lambda: self._has_value(entry) and self._has_slot()
            self._gated[call] = None

    def _is_alone(self, call: Call) -> bool:
        """Whether nothing else of the handler's can move, so that there is no race to keep."""
        return (
            (call.task or call.thread) is self.home
            and not (self.tasks and self.tasks.live)
            and len(self.callers) <= 1
        )

    def changed(self) -> None:
        with self.lock:
            self._serve_threads()
            if self.loop is None or not self.loop.is_running():
                return
            if running_loop() is self.loop:
                self._settle_soon()
            else:
                self._waker.soon(self._wake_up)

    def _wake_up(self) -> None:
        if self.tasks and self.tasks.live:
            self._settle_soon()
        else:
            self._advance()

    def _settle_soon(self) -> None:
        if self.tasks:
            self.tasks.moves += 1
        if not self._is_settling and self.loop:
            self._is_settling = True
            self.loop.call_soon(self._settle, -1, 0, 0)

    def _settle(self, moves: int, quiet: int, turns: int) -> None:
        """Lets the loop turn until none of the handler's tasks has moved for a few turns."""
        if (tasks := self.tasks) and self.loop and turns < _MOST_TURNS:
            root = tasks.root.task
            has_moved = tasks.moves != moves or (root is not None and awaiting.is_runnable(root))
            if (quiet := 0 if has_moved else quiet + 1) < _QUIET_TURNS:
                self.loop.call_soon(self._settle, tasks.moves, quiet, turns + 1)
                return
        self._is_settling = False
        self._advance()

    def _advance(self, is_settled: bool = True) -> None:
        """On the run's loop, or on the thread of a plain handler that is alone."""
        with self.lock:
            if self.is_over:
                self._flush()
                self._let_on([call for call in self._gated if call.outlasts_run])
                self._evicting().proceed()
                return
            is_held = self._act(on_loop=True)
            self._flush()
            if self._loading and self.journal.is_loaded:  # they may have the earliest turns
                loading, self._loading = self._loading, []
                self._let_on(loading)
                self.changed()
            elif call := self._turns.next():
                self._give(call)
            elif not self._gated or not self._let_on(
                [c for c in self._gated if not (is_held and c in self._entering)]
            ):
                if is_settled or self.loop is None:
                    self._consider_resting()
                elif self.waits and not self.journal.is_busy:
                    self._settle_soon()
            self._flush()

    def _serve_threads(self) -> None:
        threads = [call for call in self._gated if call.task is None] if self._gated else []
        if self.is_over:
            self._flush()
            threads = [call for call in self.blocked if call.task is None]
            self._let_on([call for call in threads if call.outlasts_run])
            for call in threads:
                if not call.outlasts_run:
                    wake(call)
            return
        if self._entering:
            self._act(on_loop=False)
        is_served_here = self.loop is None or not self.loop.is_running()
        if threads or is_served_here or (self._asking and self._is_thread_asking()):
            self._flush()
            if not self._let_on(threads) and (
                is_served_here or any(call.blocks_loop for call in self.waits)
            ):
                self._consider_resting()
            self._flush()

    def _is_thread_asking(self) -> bool:
        return any(call.task is None for call in self._asking.values())

    def _act(self, on_loop: bool) -> bool:
        """Makes final the failures that new calls could have seen. Returns whether that must wait,
        for a task that is closing a connection or the like on its way to dying of one.
        """
        if not (self._entering and self.failures):
            return False
        calls = [call for call in self._entering if on_loop or call.task is None]
        if on_loop and self.tasks and self.loop:
            nodes = [node for call in calls if (node := self.tasks.node_of(call.task))]
            if self.tasks.is_unwinding_besides(nodes):
                self._unwinding_since = self._unwinding_since or monotonic()
                if monotonic() < self._unwinding_since + _HOLD:
                    if self._look_again:
                        self._look_again.cancel()
                    self._look_again = self.loop.call_later(0.01, self._settle_soon)
                    return True
            self._unwinding_since = None
        self._entering = [] if on_loop else [call for call in self._entering if call.task]
        if calls := [call for call in calls if call.entry.cancelled_after is None or call.wake]:
            self.make_final(self.failures.acted_on_by(calls, self.tasks, self.home))
        return False

    def make_final(self, entries: tuple[Entry, ...] | list[Entry]) -> None:
        with self.lock:
            for entry in entries:
                if not entry.final:
                    entry.final = True
                    self.journal.mark(entry)

    def _give(self, call: Call) -> None:
        entry = call.entry
        if self._staging or (self._requests and entry.given and self._may_hold()):
            return
        if (entry.cancelled_after is not None or self._has_value(entry)) and self._has_slot():
            if self._held_since != 0:
                self._held_since = None
            wake(call)

    def _may_hold(self) -> bool:
        """Once a hold has run out, as beside a task that never stops calling, there are no more."""
        if self._held_since is None and self.loop:
            self._held_since = monotonic()
            self.loop.call_later(_HOLD, self._settle_soon)
        elif self._held_since and monotonic() - self._held_since >= _HOLD:
            self._held_since = 0
        return bool(self._held_since)

    def _has_value(self, entry: Entry) -> bool:
        if entry.value is None:
            self.journal.read(entry)
        return entry.value is not None

    def _has_slot(self) -> bool:
        return self._rest is None or self._rest.has_slot()

    def _let_on(self, calls: list[Call]) -> bool:
        due = [call for call in calls if call.condition and call.condition()]
        for call in due:
            wake(call)
        return bool(due)

    def _consider_resting(self) -> None:
        if self.waits and self._rest is None and not self.journal.is_busy:
            self._rest = Rest(self)
        if self._rest:
            self._rest.consider()

    def _flush(self) -> None:
        if self._is_broken or not self.journal.may_have_message():
            return
        message: Any = self.journal.next_message(self.port.fence, self.is_over)
        if message is not None:
            self.port.send(message).add_done_callback(self._receive)

    def _receive(self, sent: Future[Any]) -> None:
        with self.lock:
            error = sent.exception()
            if error or (isinstance(reply := sent.result(), Recorded) and reply.fate != "stored"):
                self._is_broken = True
                is_outage = isinstance(error, DatabaseUnavailable) and self.port.interruption
                is_own = isinstance(error, Exception) and not is_outage
                self.close(Closing("failed", error=error) if is_own else RELEASED)  # type: ignore[arg-type]
                return
            values = reply if isinstance(reply, list) else [it.value for it in reply.entries]
            if any(map(sealed.is_unopened, values)):
                self._is_broken = True
                self.close(UNOPENED)
                return
            for entry in self.journal.receive(reply):
                if call := self._asking.pop(entry, None):
                    self.waits.pop(call, None)
                    self._line_up(call)
            self.changed()

    def _evicting(self) -> Eviction:
        self._eviction = self._eviction or Eviction(self)
        return self._eviction


def _set_done(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


class _Holding:
    __slots__ = ("_flow", "_turn")

    def __init__(self, flow: Conductor, turn: bool) -> None:
        self._flow, self._turn = flow, turn

    def __enter__(self) -> None:
        with self._flow.lock:
            self._flow._requests += 1
            self._flow._staging += self._turn

    def __exit__(self, *_: object) -> None:
        with self._flow.lock:
            self._flow._requests -= 1
            self._flow._staging -= self._turn
            if self._flow.blocked:
                self._flow.changed()
