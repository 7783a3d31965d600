"""A worker's runs that are in a wait and have not parked: their news, and their slots."""

import asyncio
import contextlib
import math
from collections.abc import Callable
from concurrent.futures import Future
from typing import Protocol

from towpath.errors import TowpathError
from towpath.handler.port import Departure, Heard, Watch
from towpath.handler.verdict import Interruption
from towpath.runtime.reactor import wait_for
from towpath.storage.calls import waits
from towpath.storage.calls.wire import Fence
from towpath.storage.transport.database import Database

MOST = 1000  # runs that may stay without a slot
MOST_IN_CHILDREN = 20  # of those, the ones that each keep a process
# The jobs that have all the slots may be blocked by a run that wants one back. So it goes on
# without one if some are seen to be at a semaphore or a lock, or else after this many seconds.
_PATIENCE = 10
_STALL_LOOK = 0.05
_SHORTEST_POLL = 0.005


class Staying(Protocol):
    """The parts of a Run that this needs."""

    @property
    def fence(self) -> Fence: ...

    @property
    def interruption(self) -> Interruption | None: ...

    @property
    def is_in_child(self) -> bool: ...

    def interrupt(self, reason: Interruption) -> bool: ...

    def set_clock(self, is_running: bool) -> None: ...


class Stays:
    """Lives on the reactor."""

    def __init__(
        self,
        database: Database,
        room: Callable[[], int],
        count_stalled: Callable[[Callable[[int], None]], object],
        wake: asyncio.Event,
    ) -> None:
        """`room` gives the slots that are not taken, and `wake` is set when that may have changed.
        `count_stalled` calls back, on the reactor, with how many runs are at a semaphore or a lock.
        """
        self._count_stalled = count_stalled
        self._database = database
        self._room = room
        self._wake = wake
        self._watches: dict[Staying, tuple[Watch, Future[Heard]]] = {}
        self._evictions: dict[Staying, Departure] = {}
        self._patience: asyncio.TimerHandle | None = None
        self._is_stopping = False
        self.away: set[Staying] = set()  # they have given up their slots
        self.returning: dict[Staying, Future[None]] = {}  # those of them that want one back
        self.notified = asyncio.Event()

    def is_resting(self, run: Staying) -> bool:
        """Whether it only waits, and has been told all there is."""
        return run in self._watches and self._watches[run][0].stays is not None

    def is_between_steps(self, run: Staying) -> bool:
        """Whether it is as good as parked, so that stopping it cuts nothing off."""
        watch = self._watches[run][0] if run in self._watches else None
        return (
            watch is not None and watch.stops_clock and not (watch.keeps_slot or watch.is_in_step)
        )

    def has_lines(self) -> bool:
        return any(watch.lines for watch, _ in self._watches.values())

    def watch(self, run: Staying, watch: Watch, heard: Future[Heard]) -> None:
        self._tell(run, Heard())
        self._watches[run] = watch, heard
        run.set_clock(not watch.stops_clock)
        if not watch.keeps_slot and self._is_stopping:
            run.interrupt("shutdown")
        elif not watch.keeps_slot and run not in self.away:
            if self._is_crowded(run):
                self._evictions[run] = "crowded"
            else:
                self.away.add(run)
                self.admit()
        if run.interruption or self._evictions.get(run) != watch.eviction:
            self._tell(run, Heard())
        self.notified.set()
        self._wake.set()

    def _is_crowded(self, run: Staying) -> bool:
        if run.is_in_child and sum(each.is_in_child for each in self.away) >= MOST_IN_CHILDREN:
            return True
        return len(self.away) >= MOST

    def evict(self, eviction: Departure) -> None:
        """Asks all that only wait to park, as far as they can."""
        for run in [*filter(self.is_resting, self._watches)]:
            if self._evictions.get(run) != eviction:
                self._evictions[run] = eviction
                self._tell(run, Heard())

    def stop(self) -> None:
        """A stopping worker hands them back at once, since their waits may last for days."""
        self._is_stopping = True
        idle = [run for run, (watch, _) in self._watches.items() if not watch.keeps_slot]
        for run in {*self.away, *idle}:
            run.interrupt("shutdown")

    def resume(self, run: Staying, resumed: Future[None]) -> None:
        self._evictions.pop(run, None)
        self._tell(run, Heard())
        self.returning[run] = resumed
        if run not in self.away or run.interruption:
            self._let_in(run)
        self.admit()

    def admit(self) -> None:
        while self.returning and self._room() > 0:
            self._let_in(next(iter(self.returning)))
        if self.returning and self._patience is None:
            self._look_later(0)

    def _look_later(self, waited: float) -> None:
        def decide(stalled: int) -> None:
            if self._patience is not timer:
                return
            if self._room() + stalled > 0 or waited + pause >= _PATIENCE:
                self._let_in(next(iter(self.returning)))
                self.admit()
            else:
                self._look_later(waited + pause)

        pause = max(_STALL_LOOK, waited / 2)
        loop = self._database.reactor.loop
        self._patience = timer = loop.call_later(pause, self._count_stalled, decide)

    def _let_in(self, run: Staying) -> None:
        if self._patience:
            self._patience.cancel()
        self._patience = None
        self.away.discard(run)
        run.set_clock(True)
        self.returning.pop(run).set_result(None)

    def release(self, run: Staying) -> None:
        """It is interrupted or has ended, so nothing of its may block here."""
        self._tell(run, Heard())
        self._evictions.pop(run, None)
        if run in self.returning:
            self._let_in(run)
            self.admit()

    def _tell(self, run: Staying, heard: Heard) -> None:
        if run in self._watches:
            heard.eviction = self._evictions.get(run)
            self._watches.pop(run)[1].set_result(heard)

    async def poll(self) -> tuple[bool, float]:
        """Returns whether any run had news, and in how many seconds the next wait is due."""
        watches = dict(self._watches)
        if not watches:
            return False, math.inf
        asked = waits.news([(run.fence, watch.stays) for run, (watch, _) in watches.items()])
        replies = await self._database.execute(asked, timeout=10)
        has_told = False
        for (run, watched), news in zip(watches.items(), replies, strict=True):
            if self._watches.get(run) is not watched:
                continue
            watch = watched[0]
            called = [line for line in news.called if line in watch.lines]
            if news.holds_cap and watch.stays:
                self._evictions.setdefault(run, "crowded")
            if news.answered or called or self._evictions.get(run) != watch.eviction:
                has_told = True
                self._tell(run, Heard(news.answered, called))
        return has_told, min((n.due_in for n in replies if n.due_in is not None), default=math.inf)

    async def run(self, polling_interval: float) -> None:
        while True:
            self.notified.clear()
            due_in = math.inf
            with contextlib.suppress(TowpathError):  # the worker's other parts report an outage
                _, due_in = await self.poll()
            # A call for many runs costs more, so there are fewer of them.
            await asyncio.sleep(_SHORTEST_POLL + len(self._watches) / 10_000)
            await wait_for(self.notified, min(due_in, polling_interval) if self._watches else None)
