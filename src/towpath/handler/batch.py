"""The jobs that one call of a batch task serves."""

from collections.abc import Hashable, Sequence
from contextvars import Context, ContextVar
from typing import Any, Protocol, Self, runtime_checkable

from towpath.errors import TowpathError
from towpath.handler.job import Job, lease_for, running_job, spend_for
from towpath.handler.lease import Lease
from towpath.handler.spending import Spending
from towpath.model.checks import Duration
from towpath.model.quota import Amount, Quota


@runtime_checkable
class BatchFunction(Protocol):
    """The function of a Handler that has `batching`."""

    def load(self, payload: object) -> Any:
        """A job's item. Raises Fatal if the payload does not fit."""

    def __call__(self, items: Any) -> Any: ...


class Batch:
    """What `current_batch()` returns. `jobs` are in the order of the function's items, and `key`
    is what the task's key function gave for each of them, or None.
    """

    __slots__ = ("_lead", "jobs", "key")

    def __init__(self, jobs: Sequence[Job]) -> None:
        self.jobs = list(jobs)
        self.key: Any = batch_key.get()
        # It acts for all. A named lease must last as long as the longest of their own.
        self._lead = max(jobs, key=lambda job: job._port.lease_duration)

    def __repr__(self) -> str:
        return f"<Batch of {len(self.jobs)} {self._lead.type!r}>"

    @property
    def sync(self) -> Self:
        """The batch itself, since its blocks are entered with `with` as well as `async with`."""
        return self

    def lease(self, name: str, *, limit: int = 1, ttl: Duration | None = None) -> Lease:
        """One named lease for the whole batch. If it is taken, every job waits for its turn."""
        others = [job._port for job in self.jobs if job is not self._lead]
        return lease_for(self._lead, others, name, limit, ttl)

    def spend(self, quota: Quota | Sequence[Quota], /, **amounts: Amount) -> Spending:
        """Takes these amounts once, and shares them among the jobs. If they do not fit, every
        job waits for its turn.
        """
        return spend_for(self.jobs, quota, amounts)


batch_key: ContextVar[Hashable] = ContextVar("towpath.batch_key", default=None)
running_batch: ContextVar[Batch] = ContextVar("towpath.batch")


def current_batch() -> Batch:
    """The batch whose function is running, from anywhere in that function's calls."""
    try:
        return running_batch.get()
    except LookupError:
        raise TowpathError("current_batch() was called outside a batch task's run.") from None


def jobs_in(variables: Context | None = None) -> Sequence[Job]:
    """The jobs that code with these context variables, or else the caller, is working for."""
    if job := running_job.get(None) if variables is None else variables.get(running_job):
        return (job,)
    batch = running_batch.get(None) if variables is None else variables.get(running_batch)
    return batch.jobs if batch else ()
