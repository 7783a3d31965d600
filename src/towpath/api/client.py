"""The half of a Queue that looks at jobs and steers them. It needs no handlers."""

import contextlib
import logging
from collections.abc import Sequence

from towpath.api.fleet import Fleet, SyncFleet
from towpath.api.many import ManyJobs, SyncManyJobs
from towpath.api.quotas import Quotas, SyncQuotas
from towpath.api.schedules import Schedules, SyncSchedules
from towpath.api.waits import SyncWaits, Waits
from towpath.diagnosis.explain import sentence
from towpath.errors import InvalidInput, JobNotFound
from towpath.handler.batch import jobs_in
from towpath.handler.lease import Lease, QueueGrantor
from towpath.handler.spending import Spending
from towpath.model import checks
from towpath.model.checks import Duration
from towpath.model.quota import Amount, Quota
from towpath.model.records import (
    JobInfo,
    RunInfo,
)
from towpath.runtime.blocking import SyncBase, blocking, must_await
from towpath.storage.calls import cancelling, diagnose, manage, read
from towpath.storage.locate.secrecy import HidingFrames

log = logging.getLogger("towpath")

_WAITS_IN_JOB = (
    "A handler that calls queue.wait keeps its worker's slot, which that job may need. Use "
    "job.join, which gives the slot up."
)


def _not_found(job_id: int) -> JobNotFound:
    return JobNotFound(f"There is no job {job_id}. Check the id and the database.")


class Client(ManyJobs, Fleet, Schedules, Waits, Quotas):
    def configure(self, database_url: str) -> None:
        """Names the database after the queue was made, as an app factory must, before first use."""
        secret = [database_url]
        del database_url
        with HidingFrames():
            self._core.configure(secret.pop())

    @must_await
    async def migrate(self, *, connection: object = None) -> bool:
        """Installs or upgrades the schema. Returns whether there was anything to do.

        With `connection` it is part of that transaction, whose settings it leaves as they were.
        """
        return await self._core.migrate(connection)

    def lease(self, name: str, *, limit: int = 1, ttl: Duration | None = None) -> Lease:
        """A named lease outside a job. If it is taken, entering it raises LeaseHeld."""
        seconds = checks.duration("ttl", 30 if ttl is None else ttl, checks.SHORTEST_LEASE)
        return Lease(QueueGrantor(self._core), name, limit, seconds)

    async def get_job(self, job_id: int) -> JobInfo | None:
        """The job as it is now, or None if there is none with this id."""
        found = await self._core.enclosing()  # whose transaction may have enqueued it
        connection = found.connection if found and not found.is_test else None
        return await self._core.call(read.get_job(job_id), connection)

    async def history(self, job_id: int) -> list[RunInfo]:
        """The job's runs, oldest first."""
        return await self._core.call(read.history(job_id))

    async def explain(self, job_id: int) -> str:
        """Says in a sentence why the job is not running, or else what has become of it."""
        return sentence(await self._core.call(diagnose.job_facts(job_id)))

    async def wait(self, job_id: int, timeout: Duration | None = 10) -> JobInfo:
        """The job once it has ended, in whichever way, or else TimeoutError."""
        limit = float("inf") if timeout is None else checks.duration("timeout", timeout)
        if timeout is None and jobs_in():  # which would otherwise hang in silence
            with contextlib.suppress(TimeoutError):
                return await self.wait(job_id)
            log.warning("Job %d has not ended yet. %s", job_id, _WAITS_IN_JOB)
        is_inside = self._core.lent or await self._core.enclosing()
        if (seen := await self.get_job(job_id) if is_inside else None) and seen.ended_at:
            return seen
        job = read.get_job(job_id).decode(await self._core.wait(job_id, limit))
        if job is None and seen:
            raise InvalidInput(
                f"Job {job_id} is in a transaction that is still open, so no worker can see it. "
                "Wait after the commit, or in a test, call drain."
            )
        if job is None:
            raise _not_found(job_id)
        if not job.ended_at:
            hint = f" {_WAITS_IN_JOB}" if jobs_in() else ""
            raise TimeoutError(f"Job {job_id} is still {job.status} after {limit:g} s.{hint}")
        return job

    @must_await
    async def cancel(self, job_id: int, *, connection: object = None) -> bool:
        """Ends a waiting job, or interrupts a running one. Returns False if it had ended.

        With `connection` this happens when that transaction commits. Until then the job may start.
        """
        if (connection := await self._core.joined(connection)) is None:
            return await self._core.call(manage.on_job("cancel", job_id))
        unfinished = await self._core.call(cancelling.at_commit(job_id), connection)
        if unfinished is None:
            raise _not_found(job_id)
        return unfinished

    @must_await
    async def run_now(self, job_id: int) -> None:
        """Makes a delayed, deferred or retrying job due. Its lane and the caps still bind it."""
        await self._core.call(manage.on_job("run_now", job_id))

    @must_await
    async def replay(self, job_id: int) -> None:
        """Puts a job from the DLQ at the back of its lane, with its history and new attempts."""
        await self._core.call(manage.on_job("replay", job_id))

    @must_await
    async def purge(self, job_id: int) -> None:
        """Deletes a job that is not processing, and its history."""
        await self._core.call(manage.on_job("purge", job_id))


class SyncClient(SyncBase[Client], SyncManyJobs, SyncFleet, SyncSchedules, SyncWaits, SyncQuotas):
    __slots__ = ()

    migrate = blocking(Client.migrate)
    get_job = blocking(Client.get_job)
    history = blocking(Client.history)
    explain = blocking(Client.explain)
    wait = blocking(Client.wait)
    cancel = blocking(Client.cancel)
    run_now = blocking(Client.run_now)
    replay = blocking(Client.replay)
    purge = blocking(Client.purge)

    def lease(self, name: str, *, limit: int = 1, ttl: Duration | None = None) -> Lease:
        """A named lease outside a job, to enter with `with`."""
        return self._owner.lease(name, limit=limit, ttl=ttl)

    def spend(self, quota: Quota | Sequence[Quota], /, **amounts: Amount) -> Spending:
        """As `job.spend`, outside a job, to enter with `with`."""
        return self._owner.spend(quota, **amounts)
