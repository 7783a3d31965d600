"""Finds which job kills its worker, by running the suspects in groups.

A crash takes every running job with it, so crashing twice proves nothing against a job. Only a
crash while it is on trial counts, and it is on trial only while nothing else runs.

Suspects go in a fixed order, and a group that ends is cleared, so after a crash the culprit is
near the front. The first group is half of them, and a quarter of that after each further crash,
until it is one job, which is a trial. Each group is twice the size of the one before, so sound jobs
are through in a few rounds. Except during a trial, the worker goes on with other jobs.

Each wait is bounded, so that one long job cannot keep the worker from all others. The bound starts
at the worker's lease and doubles with each further crash, so even a slow killer is caught.
"""

import asyncio
import logging
import random
from collections.abc import Callable

from towpath.handler.run import Context, Run
from towpath.runtime.clock import monotonic
from towpath.worker.liveness.heartbeat import Heartbeat

log = logging.getLogger("towpath")

_CRASHES_BEFORE_TRIAL = 2
_FEW = 3


class Trials:
    """Lives on the reactor."""

    def __init__(
        self,
        context: Context,
        heartbeat: Heartbeat,
        start: Callable[[list[Run]], None],
        claim_in_flight: Callable[[], bool],
    ) -> None:
        self._context = context
        self._heartbeat = heartbeat
        self._start = start
        self._claim_in_flight = claim_in_flight
        self._arrived = asyncio.Event()
        self.suspects: set[Run] = set()  # not started yet
        self.in_session = False  # a trial is on, or may be about to be, so nothing is claimed

    def detain(self, runs: list[Run]) -> list[Run]:
        """Keeps the suspects, and returns the rest."""
        suspects = [run for run in runs if run.claimed.crashes >= _CRASHES_BEFORE_TRIAL]
        if not suspects:
            return runs
        self.suspects.update(suspects)
        self.in_session |= not self._arrived.is_set()
        self._arrived.set()
        return [run for run in runs if run.claimed.crashes < _CRASHES_BEFORE_TRIAL]

    async def run(self) -> None:
        while await self._arrived.wait():
            size = 0
            while line := self._line_up():
                further = min(line[0].claimed.crashes - _CRASHES_BEFORE_TRIAL, 16)
                patience = self._context.settings.lease * 2**further
                size = size * 2 or max(len(line) // (2 * 4**further), 1)
                if len(group := line[:size]) == 1:
                    await self._try(group[0], patience)
                    continue
                self._resume_claims()
                self._let_go(group)
                await self._until(lambda: False, group, patience)
            self._arrived.clear()
            self._resume_claims()

    def _line_up(self) -> list[Run]:
        line = sorted(self.suspects, key=lambda run: (-run.claimed.crashes, run.claimed.id))
        worst = [run for run in line if run.claimed.crashes == line[0].claimed.crashes]
        if len(worst) <= _FEW:  # at random, or a long job that is innocent could always go first
            line[: len(worst)] = random.sample(worst, len(worst))
        return line

    def _resume_claims(self) -> None:
        self.in_session = False
        self._context.wake.set()

    async def _try(self, suspect: Run, patience: float) -> None:
        held = self._context.held

        def is_alone() -> bool:
            return held <= self.suspects and not self._claim_in_flight()

        self.in_session = True
        await self._until(is_alone, [suspect], patience)
        if suspect in self.suspects and not is_alone():
            self._let_go(list(self.suspects))
        if suspect not in self.suspects:
            return
        await self._record(suspect, on_trial=True)
        if suspect in self.suspects:
            message = "%s was running in %d crashes in a row, so it now runs on its own"
            log.warning(message, suspect, suspect.claimed.crashes, extra=suspect.log_fields)
            self._let_go([suspect])
            await self._until(lambda: False, [suspect], patience)
        await self._record(suspect, on_trial=False)
        if suspect in held and not suspect.interruption:
            self._let_go(list(self.suspects))  # none of them can be alone beside it

    async def _record(self, suspect: Run, *, on_trial: bool) -> None:
        def is_recorded() -> bool:
            return (suspect in self._heartbeat.trials_recorded) == on_trial

        suspect.on_trial = on_trial
        self._heartbeat.hurry()
        await self._until(is_recorded, [suspect], float("inf"))

    def _let_go(self, runs: list[Run]) -> None:
        self.suspects.difference_update(runs)
        if runs:
            self._start(runs)

    async def _until(
        self, condition: Callable[[], bool], group: list[Run], patience: float
    ) -> None:
        """Or until all of the group have been handed in."""
        give_up_at = monotonic() + patience
        held = self._context.held
        while not held.isdisjoint(group) and not condition() and monotonic() < give_up_at:
            # One that is interrupted goes to the runner, which hands it in without running it.
            self._let_go([run for run in self.suspects if run.interruption])
            await asyncio.sleep(0.01)
