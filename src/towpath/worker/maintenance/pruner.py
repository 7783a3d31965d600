"""Prunes old jobs, folds the counts, and drops what has expired."""

import asyncio
from functools import partial

from towpath.model.policy import Policy
from towpath.storage.calls import maintenance
from towpath.storage.transport.database import Database
from towpath.storage.transport.grant import Grant
from towpath.worker.maintenance.batches import Batches, Step
from towpath.worker.maintenance.declarations import own_retention

_IDLE_LANE_GRACE = 2


class Pruner(Batches):
    def __init__(self, database: Database, policy: Policy) -> None:
        steps: dict[Step, int] = {
            maintenance.fold_tally: 10_000,
            partial(maintenance.drop_idle_lanes, _IDLE_LANE_GRACE): 1000,
            maintenance.drop_expired: 1000,
            maintenance.drop_unused_queues: 1000,
            maintenance.drop_unused_quotas: 100,  # each takes a lock
            partial(
                maintenance.prune_jobs, own_retention(policy), given=policy.retention_given
            ): 2000,
        }
        super().__init__(database, steps)

    async def perform(self) -> float | None:
        # Two pruners at once would be safe, but would get in each other's way.
        grant = Grant(self._database, "towpath:pruner", 30, None)
        if (await grant.acquire(1, None)).token is None:
            return None
        try:
            return await super().perform()
        finally:
            # Briefly, since a shutdown may be waiting.
            await asyncio.wait([asyncio.wrap_future(grant.release())], timeout=1)
