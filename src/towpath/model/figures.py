"""Records for operators. Durations are in seconds."""

from dataclasses import dataclass, field

from towpath.model.records import JobInfo


@dataclass(frozen=True, slots=True)
class TypeInfo:
    """Figures for the jobs of one type that are still stored. A time is None until one is known."""

    type: str
    pending: int
    processing: int
    retrying: int
    completed: int
    dlq: int
    cancelled: int
    failures: int
    """Runs that failed, timed out or crashed."""
    mean_run: float | None
    """In seconds, over the runs that completed."""
    longest_run: float | None
    mean_wait: float | None
    """In seconds, from being due to the first start."""
    longest_wait: float | None
    spent: dict[str, dict[str, int | float]] = field(default_factory=dict)
    """By quota and unit."""
    mean_failed_run: float | None = None
    """In seconds, over the runs that `failures` counts."""
    longest_failed_run: float | None = None
    mean_quota_wait: float | None = None
    """In seconds, in quotas' lines, over the jobs that have asked for one."""
    longest_quota_wait: float | None = None


@dataclass(frozen=True, slots=True)
class Branch:
    """A row of a family's tree. The counts are of the jobs that its joins wait for."""

    job: JobInfo
    depth: int
    shown: int  # of its children, in the rows that follow
    children: int
    completed: int
    dlq: int
    cancelled: int
