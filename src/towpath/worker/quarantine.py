"""Finds a poison job, which is one that kills its worker, without blaming the jobs beside it.

A crash takes every running job with it, so two crashes prove nothing against a job. They make it a
*candidate*. A crash counts against a job only while it is *quarantined*, which means that the
worker runs nothing else.

Candidates run in a fixed order and in groups. A group that finishes is cleared, so after a crash
the poison job is near the front. The first group is half of the candidates. After each further
crash it is a quarter of that size, until it is one job, which is then quarantined. Each group is
twice the size of the one before, so healthy jobs are through in a few rounds. Except during a
quarantine, the worker goes on with other jobs.

Each wait is bounded, so that one long job cannot block the worker. The bound starts at the worker's
lease and doubles with each further crash, so a job that takes long to crash is caught too.
"""

import asyncio
import random
from collections.abc import Callable

from towpath.handler.run import Context, Run
from towpath.runtime.clock import monotonic
from towpath.runtime.reporting import log
from towpath.worker.heartbeat import Heartbeat

_CRASHES_OF_A_CANDIDATE = 2
_FEW = 3


class Quarantine:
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
        self.candidates: set[Run] = set()  # not started yet
        self.blocks_claims = False  # a job is quarantined, or is about to be

    def hold_back(self, runs: list[Run]) -> list[Run]:
        """Keeps the candidates, and returns the rest."""
        candidates = [run for run in runs if run.claimed.crashes >= _CRASHES_OF_A_CANDIDATE]
        if not candidates:
            return runs
        self.candidates.update(candidates)
        self.blocks_claims |= not self._arrived.is_set()
        self._arrived.set()
        return [run for run in runs if run.claimed.crashes < _CRASHES_OF_A_CANDIDATE]

    async def run(self) -> None:
        while await self._arrived.wait():
            size = 0
            while ordered := self._in_order():
                further = min(ordered[0].claimed.crashes - _CRASHES_OF_A_CANDIDATE, 16)
                patience = self._context.settings.lease * 2**further
                size = size * 2 or max(len(ordered) // (2 * 4**further), 1)
                if len(group := ordered[:size]) == 1:
                    await self._run_alone(group[0], patience)
                    continue
                self._resume_claims()
                self._release(group)
                await self._until(lambda: False, group, patience)
            self._arrived.clear()
            self._resume_claims()

    def _in_order(self) -> list[Run]:
        ordered = sorted(self.candidates, key=lambda run: (-run.claimed.crashes, run.claimed.id))
        worst = [run for run in ordered if run.claimed.crashes == ordered[0].claimed.crashes]
        if len(worst) <= _FEW:  # at random, or a long job that is healthy could always go first
            ordered[: len(worst)] = random.sample(worst, len(worst))
        return ordered

    def _resume_claims(self) -> None:
        self.blocks_claims = False
        self._context.wake.set()

    async def _run_alone(self, candidate: Run, patience: float) -> None:
        held = self._context.held

        def is_alone() -> bool:
            return held <= self.candidates and not self._claim_in_flight()

        self.blocks_claims = True
        await self._until(is_alone, [candidate], patience)
        if candidate in self.candidates and not is_alone():
            self._release(list(self.candidates))
        if candidate not in self.candidates:
            return
        await self._record(candidate, quarantined=True)
        if candidate in self.candidates:
            message = "%s was running in %d crashes in a row, so it now runs on its own"
            log.warning(message, candidate, candidate.claimed.crashes, extra=candidate.log_fields)
            self._release([candidate])
            await self._until(lambda: False, [candidate], patience)
        await self._record(candidate, quarantined=False)
        if candidate in held and not candidate.interruption:
            self._release(list(self.candidates))  # none of them can be alone beside it

    async def _record(self, candidate: Run, *, quarantined: bool) -> None:
        def is_recorded() -> bool:
            return (candidate in self._heartbeat.quarantine_stored) == quarantined

        candidate.quarantined = quarantined
        self._heartbeat.hurry()
        await self._until(is_recorded, [candidate], float("inf"))

    def _release(self, runs: list[Run]) -> None:
        self.candidates.difference_update(runs)
        if runs:
            self._start(runs)

    async def _until(
        self, condition: Callable[[], bool], group: list[Run], patience: float
    ) -> None:
        """Or until all of the group have been completed."""
        give_up_at = monotonic() + patience
        held = self._context.held
        while not held.isdisjoint(group) and not condition() and monotonic() < give_up_at:
            # One that is interrupted goes to the runner, which gives it back without running it.
            self._release([run for run in self.candidates if run.interruption])
            await asyncio.sleep(0.01)
