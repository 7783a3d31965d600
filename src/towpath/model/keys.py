"""Naming a job by its dedup key."""

from dataclasses import KW_ONLY, dataclass

from towpath.errors import JobNotFound
from towpath.model import checks


@dataclass(frozen=True, slots=True)
class JobKey:
    """Goes where a job's id does. It means the earliest unfinished job of this type and queue that
    has this dedup key, or else the latest.
    """

    type: str
    key: str
    _: KW_ONLY
    queue: str = "default"

    def __post_init__(self) -> None:
        checks.name("A JobKey's type", self.type)
        checks.name("A JobKey's key", self.key)
        checks.name("A JobKey's queue", self.queue)


JobRef = int | JobKey


def no_job_with(key: JobKey) -> JobNotFound:
    return JobNotFound(
        f"There is no job of type {key.type!r} with the dedup key {key.key!r} in the queue "
        f"{key.queue!r}. Check all three; ended jobs are pruned after a time."
    )
