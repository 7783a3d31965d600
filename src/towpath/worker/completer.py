"""Holds runs whose handlers have stopped, until the next exchange has stored their outcomes."""

import asyncio
from collections import deque
from concurrent.futures import Future

from towpath.handler.run import Context, Run
from towpath.runtime.reporting import log
from towpath.storage.calls.wire import Exchanged, Fate, Outcome
from towpath.worker import outcomes

_BATCH_BYTES = 32 * 1024 * 1024


class Batch:
    """The runs that one exchange completes."""

    def __init__(self, runs: list[Run]) -> None:
        self.runs = runs
        self.completed: list[Run] = []
        self.others: list[Run] = []
        for run in runs:
            (self.completed if outcome_of(run).outcome == "completed" else self.others).append(run)


class Completer:
    """Lives on the reactor; `add` is for any thread."""

    def __init__(self, context: Context, full_at: int) -> None:
        self._context = context
        self._full_at = full_at
        self._full = asyncio.Event()
        self._reactor = context.database.reactor
        self._runs: deque[Run] = deque()
        self._announced = False

    def __len__(self) -> int:
        return len(self._runs)

    def add(self, run: Run) -> None:
        if releases := run.release_leases():
            # Whoever runs the job next must find its leases free.
            self._reactor.submit(self._add_after(run, releases))
            return
        self._runs.append(run)
        if not self._announced:
            self._announced = True
            self._reactor.soon(self._context.wake.set)
        if len(self._runs) == self._full_at:
            self._reactor.soon(self._full.set)

    async def _add_after(self, run: Run, releases: list[Future[None]]) -> None:
        await asyncio.wait(map(asyncio.wrap_future, releases))
        self.add(run)

    async def until_full(self) -> None:
        while len(self._runs) < self._full_at:
            await self._full.wait()
            self._full.clear()

    def take(self, limit: int) -> Batch:
        self._announced = False  # first, or a run that is added meanwhile could go unnoticed
        taken: list[Run] = []
        size = 0
        while self._runs and len(taken) < limit and size < _BATCH_BYTES:
            taken.append(run := self._runs.popleft())
            outcome = outcome_of(run)
            size += len(outcome.result or outcome.cursor or "")
        return Batch(taken)

    def put_back(self, batch: Batch) -> None:
        self._runs.extendleft(reversed(batch.runs))

    def close(self, batch: Batch, reply: Exchanged) -> None:
        refused = set(reply.refused or ())
        is_quiet = not outcomes.reports_completions(self._context.registry)
        for place, run in enumerate(batch.completed, 1):
            if place in refused:
                self._close(run, "refused")
            else:
                self._close(run, "completed", is_quiet)
        for run, fate in zip(batch.others, reply.fates or (), strict=False):
            self._close(run, fate)
        self._context.stays.admit()

    def _close(self, run: Run, fate: Fate, is_quiet: bool = False) -> None:
        if fate == "busy":  # another transaction has its row for a moment
            self._reactor.loop.call_later(0.1, self.add, run)
            return
        run.fate = fate
        run.forget()
        if is_quiet:
            return
        try:
            outcomes.report(run, fate)
        except Exception:  # from an observer; the rest of the batch must still be closed
            log.exception("%s could not be reported", run)


def outcome_of(run: Run) -> Outcome:
    assert run.outcome
    return run.outcome
