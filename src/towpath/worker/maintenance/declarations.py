"""Stores what this program's code says, for every process to go by."""

import math
from collections.abc import Callable

from towpath.handler.registry import Registry
from towpath.model.policy import Policy
from towpath.storage.calls import maintenance, read, schedules
from towpath.storage.transport.database import Database
from towpath.storage.transport.outage import MAINTENANCE_TIMEOUT

_BATCH = 200


def own_retention(policy: Policy) -> float | None:
    """In seconds, and infinite for good. A process with no app has none."""
    if not policy.has_app:
        return None
    return math.inf if policy.retention is None else policy.retention


class DeclaredRetention:
    def __init__(self, database: Database, policy: Policy, queues: list[str] | None) -> None:
        self._database = database
        self._store = None
        if (seconds := own_retention(policy)) is not None:
            self._store = maintenance.store_retention(queues, seconds, policy.retention_given)

    async def perform(self) -> None:
        if self._store:
            await self._database.execute(self._store, timeout=MAINTENANCE_TIMEOUT)
            self._store = None


class DeclaredSchedules:
    """Stores each once, and again if it has been removed."""

    def __init__(
        self, database: Database, registry: Registry, dedicated: bool, on_stored: Callable[[], None]
    ) -> None:
        self._database = database
        self._dedicated = dedicated
        self._on_stored = on_stored
        self._declared = {
            name: (registry.scheduled_spec(job), recurrence)
            for name, (job, recurrence) in registry.schedules.items()
        }
        self._to_store = list(self._declared)
        # Until then the database may have an earlier deploy's job or timing, which is not fired.
        self.stored: set[str] = set()

    async def perform(self) -> None:
        execute = self._database.execute
        if self._declared and not self._to_store:
            look = schedules.missing(list(self._declared))
            self._to_store = await execute(look, timeout=MAINTENANCE_TIMEOUT)
        while names := self._to_store[:_BATCH]:
            store = schedules.set_schedules(
                {name: self._declared[name] for name in names},
                await execute(read.now(), timeout=MAINTENANCE_TIMEOUT),
                in_code=True,
                by_scheduler=self._dedicated,
            )
            await execute(store, timeout=MAINTENANCE_TIMEOUT)
            del self._to_store[:_BATCH]
            self.stored.update(names)
            self._on_stored()
