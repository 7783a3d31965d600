"""Moves due jobs and signalled lanes along in every queue, whether or not it has a free worker."""

from towpath.storage.calls import maintenance, work
from towpath.storage.transport.database import Database
from towpath.storage.transport.outage import MAINTENANCE_TIMEOUT


class Stager:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def perform(self) -> float | None:
        execute = self._database.execute
        more = [await execute(work.follow_clock(), timeout=MAINTENANCE_TIMEOUT)]
        for queue in await execute(work.due_queues(), timeout=MAINTENANCE_TIMEOUT):
            more.append(await execute(maintenance.advance(queue), timeout=MAINTENANCE_TIMEOUT))
        return 0 if any(more) else None
