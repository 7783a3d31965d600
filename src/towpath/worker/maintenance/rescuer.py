"""Takes back the jobs of workers that have stopped renewing their leases."""

from towpath.errors import DatabaseUnavailable
from towpath.runtime.clock import monotonic
from towpath.runtime.reporting import log
from towpath.storage.calls import maintenance, read
from towpath.storage.failures import ConnectionLost, ReadOnly, Unreachable
from towpath.storage.transport.database import Database
from towpath.storage.transport.outage import MAINTENANCE_TIMEOUT, BatchSize

_GRACE = 5  # more than a worker's longest wait between tries to reconnect


class Rescuer:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._batch = BatchSize(500)
        self._was_cut_off = False
        self._not_before = 0.0

    async def perform(self) -> float | None:
        if self._was_cut_off:
            # Live workers were probably cut off too, and should get to renew first.
            await self._database.execute(read.now(), timeout=MAINTENANCE_TIMEOUT)
            self._was_cut_off, self._not_before = False, monotonic() + _GRACE
        if (wait := self._not_before - monotonic()) > 0:
            return wait
        limit = self._batch.size
        try:
            recovered = await self._database.execute(
                maintenance.recover(limit), timeout=MAINTENANCE_TIMEOUT
            )
        except DatabaseUnavailable as error:
            self._was_cut_off = isinstance(error, ConnectionLost | Unreachable | ReadOnly)
            self._batch.failed()
            raise
        self._batch.succeeded()
        for job in recovered:
            log.warning(
                "Job %d (%r) was abandoned by worker %d, and is now %s",
                job.id,
                job.type,
                job.worker_id,
                "in the DLQ" if job.status == "dlq" else job.status,
                extra={"job_id": job.id, "job_type": job.type},
            )
        return 0 if len(recovered) == limit else None
