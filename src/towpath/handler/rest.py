"""What a run does while it has a wait that is not over: it parks, or else stays in place."""

import asyncio
import threading
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from towpath.handler import awaiting
from towpath.handler.calls import Call, Scope
from towpath.handler.port import Departure, Heard, Resume, Watch
from towpath.handler.state import GRACE, RunState
from towpath.handler.verdict import PARKED
from towpath.runtime.clock import monotonic
from towpath.runtime.reporting import log

_BUSY_GRACE = 1.0  # before a run that is still busy beside its wait counts as staying


@dataclass
class _Survey:
    """What some tasks, and those that they await, are blocked on."""

    waits: set[object]  # the futures of the run's waits
    seen: set[asyncio.Task[Any]] = field(default_factory=set)
    busy: asyncio.Task[Any] | None = None  # one that is doing something else
    locked: asyncio.Task[Any] | None = None  # one that is at a semaphore or the like
    reaches_wait: bool = False
    has_timer: bool = False

    def add(self, first: asyncio.Task[Any]) -> None:
        pending = [first]
        while pending:
            if (task := pending.pop()) in self.seen:
                continue
            self.seen.add(task)
            awaited = awaiting.awaited_by(task)
            tasks = [each for each in awaited.futures if isinstance(each, asyncio.Task)]
            waits = sum(each in self.waits for each in awaited.futures)
            pending += tasks
            self.reaches_wait |= bool(waits)
            if awaited.is_on_primitive:
                self.locked = task
            elif not awaited.futures or len(tasks) + waits < len(awaited.futures):
                self.busy = task
                continue  # its timer is about its own work
            self.has_timer |= awaited.has_timer


class Rest:
    """Its methods are called under the flow's lock."""

    def __init__(self, flow: RunState) -> None:
        self._flow = flow
        self._since: float | None = None  # when it last began to do nothing but wait
        self._watch: Watch | None = None
        self._has_slot = True
        self._is_resuming = False
        self._eviction: Departure | None = None
        self._timer: asyncio.TimerHandle | None = None

    def has_slot(self) -> bool:
        """Asks for it back, if the run has given it up."""
        self._since = None
        if not self._has_slot and not self._is_resuming:
            self._resume()
        return self._has_slot

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._watch = None

    def consider(self) -> None:
        flow = self._flow
        if flow.journal.is_busy or self._is_resuming:
            return
        if not flow.waits:
            self._since = None
            if self._watch or not self._has_slot:
                self._resume()
            return
        inside = [step for call in flow.waits for step in call.around if step in flow.running]
        is_answering = any(
            call not in flow.waits and call.wake and call.wake.done() for call in flow.blocked
        )
        if len(set(inside)) < len(flow.running) or is_answering:
            self._since = None
            self._stay()
            return
        self._since = self._since or monotonic()
        self._park_or_stay(inside[0] if inside else None, monotonic() - self._since)

    def _park_or_stay(self, step: Call | Scope | None, lasted: float) -> None:
        flow = self._flow
        if any(self._would_pay_again(call) for call in flow.waits):
            self._stay("it would pay again for a spend that no stored step covers", True, True)
            self._look_again(1)
            return
        own, others = self._survey()
        reason = self._obstacle(step, own, others.has_timer)
        straggler = self._straggler(others)
        is_patient = lasted < GRACE
        is_busy = bool(own.busy or straggler)
        if reason is None and straggler and is_patient:
            reason = f"{straggler} has not ended"
        elif reason is None and straggler:
            message = (
                "Job %d parks, though %s has not ended. If that calls the job, it is cancelled."
            )
            log.warning(message, flow.port.fence.job_id, straggler)
        if reason is None or self._must_leave(
            own.has_timer or others.has_timer, is_busy, is_patient
        ):
            flow.close(PARKED)
            return
        if is_busy and lasted < _BUSY_GRACE and self._eviction is None:
            self._stay()
        elif untold := [call for call in flow.waits if call.lines and not call.has_told]:
            for call in untold:  # it asks again, so as not to stand behind jobs that cannot start
                call.has_told = call.is_called = True
            flow.changed()
        else:
            # Work needs a slot, but a join's children may need the same one.
            is_joining = any(not c.lines and c.entry.kind == "join" for c in flow.waits)
            is_working = own.busy is not None and not (own.reaches_wait or own.locked)
            self._stay(reason, own.busy is not None and not is_joining, not is_working)
        self._look_again(
            min(0.005 + lasted / 4, 1)
        )  # nothing says when a task's other work is done

    def _would_pay_again(self, call: Call) -> bool:
        """Leases are left out, since two jobs may want two of them in opposite orders."""
        return any(kind == "quota" for kind, _ in call.lines) and self._flow.would_pay_again(call)

    def _look_again(self, delay: float) -> None:
        flow = self._flow
        if flow.loop and flow.loop.is_running() and any(call.task for call in flow.waits):
            if self._timer:
                self._timer.cancel()
            self._timer = flow.loop.call_later(delay, flow.changed)

    def _survey(self) -> tuple[_Survey, _Survey]:
        """Of the handler's own task with all that it awaits, and of its other tasks."""
        flow = self._flow
        waits: set[object] = {call.wake for call in flow.waits}
        own = _Survey(waits)
        if not any(call.task for call in flow.waits):
            return own, own
        if isinstance(flow.home, asyncio.Task):
            own.add(flow.home)
        others = _Survey(waits, own.seen)
        for task in flow.tasks.live if flow.tasks else ():
            if not task.done():
                others.add(task)
        if flow.waits_with_helpers:
            own.locked = others.locked = None
        return own, others

    def _obstacle(self, step: Call | Scope | None, own: _Survey, has_timer: bool) -> str | None:
        """Why the run cannot park, in words for `explain`."""
        flow = self._flow
        if isinstance(step, Call):
            return f"that is inside the step {step.entry.name!r}"
        if lease := self._lease():
            return f"it holds the lease {lease!r}"
        for call in flow.waits:
            if call.pin:
                return call.pin
            if _is_replayed_cancel(call):
                return f"it has yet to cancel {call.entry.name!r}, as an earlier run did"
            if (
                not isinstance(flow.home, asyncio.Task)
                if call.task
                else call.thread is not flow.home
            ):
                return "that is on another thread or event loop than the handler's own"
        if own.has_timer or has_timer:
            return "an asyncio timeout is pending"
        if own.locked:
            return f"{_name(own.locked)} is at a semaphore, a lock or a queue"
        return f"{_name(own.busy)} is awaiting something else" if own.busy else None

    def _lease(self) -> str | None:
        return next((s.lease for s in self._flow.scopes if s.lease and s.is_open), None)

    def _straggler(self, others: _Survey) -> str | None:
        if task := others.busy or others.locked:
            return _name(task)
        flow = self._flow
        waiting = {call.thread for call in flow.waits}
        for each in flow.callers:
            is_other = isinstance(each, threading.Thread) and each is not flow.home
            if is_other and each.is_alive() and each not in waiting:  # type: ignore[union-attr]
                return f"its thread {each.name!r}"  # type: ignore[union-attr]
        return None

    def _must_leave(self, has_timer: bool, is_busy: bool, is_patient: bool) -> bool:
        """Whether it parks in spite of an obstacle, because staying could last for ever."""
        waits = self._flow.waits
        if any(call.blocks_loop for call in waits):
            return True
        if self._flow.home is None:  # it is one of a batch, and would hold up its other jobs
            return not any(map(_is_replayed_cancel, waits))
        if any(map(_is_replayed_cancel, waits)) or (is_busy and is_patient):
            return False
        if has_timer:  # which ends the wait anyway, and would start anew
            return self._eviction == "finished" and not is_patient
        if self._lease():  # two jobs may want two leases in opposite orders
            wants_lease = any(kind == "lease" for call in waits for kind, _ in call.lines)
            return wants_lease or self._eviction == "finished"
        return self._eviction is not None

    def _stay(
        self, reason: str | None = None, keeps_slot: bool = True, stops_clock: bool = False
    ) -> None:
        if keeps_slot and not self._has_slot:
            self._resume()
            return
        lines = sorted({line for call in self._flow.waits for line in call.lines})
        is_in_step, refusals = bool(self._flow.running), self._flow.refusals
        watch = Watch(lines, reason, keeps_slot, stops_clock, self._eviction, is_in_step, refusals)
        if watch != self._watch:
            self._watch, self._has_slot = watch, keeps_slot
            self._flow.port.send(watch).add_done_callback(lambda sent: self._hear(watch, sent))

    def _hear(self, watch: Watch, sent: Future[Heard]) -> None:
        flow = self._flow
        with flow.lock:
            if watch is self._watch:
                self._watch = None
                heard = Heard() if sent.exception() else sent.result()
                self._eviction = heard.eviction
                if heard.answered:
                    flow.journal.look()
                for line in heard.called:
                    call_first_in(flow, line)
            flow.changed()

    def _resume(self) -> None:
        def resumed(_: object) -> None:
            with self._flow.lock:
                self._has_slot, self._is_resuming = True, False
                self._flow.changed()

        self._watch, self._is_resuming, self._eviction = None, True, None
        self._flow.port.send(Resume()).add_done_callback(resumed)


def call_first_in(flow: RunState, line: tuple[str, str]) -> None:
    """A run has one place in a line, which its calls use one after the other."""
    if call := next((it for it in flow.waits if line in it.lines and not it.is_called), None):
        call.is_called = True


def _is_replayed_cancel(call: Call) -> bool:
    return not call.lines and call.entry.cancelled_after is not None


def _name(task: asyncio.Task[Any]) -> str:
    code = getattr(task.get_coro(), "cr_code", None)
    is_ours = code is None or "towpath" in code.co_filename.split("/")[-3:-1]
    return "the handler" if is_ours else f"its task {code.co_qualname}()"  # type: ignore[union-attr]
