"""How a Queue's workers and schedulers treat its jobs, and how one worker runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self, TypedDict

from towpath.errors import InvalidInput
from towpath.model import checks
from towpath.model.backoff import Retry
from towpath.model.checks import Duration


@dataclass(frozen=True, slots=True)
class Policy:
    retry: Retry
    retention: float | None
    unhandled_timeout: float
    retention_given: bool = False  # by the program; otherwise `retention` is only the default
    has_app: bool = True  # False in a scheduler that was given no Queue, and so has no opinions


class WorkerOptions(TypedDict, total=False):
    queues: Sequence[str] | None
    concurrency: int
    polling_interval: Duration
    lease_duration: Duration
    heartbeat_interval: Duration | None
    global_concurrency: int | None
    recovery_interval: Duration
    burst: bool
    max_jobs_per_child: int | None
    max_child_memory_mb: int | None


@dataclass(frozen=True, slots=True)
class WorkerSettings:
    queues: list[str] | None  # sorted, which is the order that they are locked in
    concurrency: int
    polling_interval: float
    lease: float
    heartbeat_interval: float
    global_concurrency: int | None
    recovery_interval: float
    burst: bool
    max_jobs_per_child: int | None
    max_child_memory_mb: int | None

    @classmethod
    def check(cls, options: WorkerOptions) -> Self:
        def count(option: str, value: int | None) -> int | None:
            return None if value is None else checks.integer(option, value, 1)

        checks.known_options(options, tuple(WorkerOptions.__annotations__))
        queues = _check_queues(options.get("queues"))
        lease = checks.duration(
            "lease_duration", options.get("lease_duration", 30), checks.SHORTEST_LEASE
        )
        given = options.get("heartbeat_interval")
        beat = lease / 3 if given is None else checks.positive_duration("heartbeat_interval", given)
        if beat >= lease:
            raise InvalidInput(
                f"heartbeat_interval ({beat:g} s) must be shorter than lease_duration ({lease:g} "
                "s), or leases would expire before their renewal. A third of it is a good choice."
            )
        cap = count("global_concurrency", options.get("global_concurrency"))
        if cap and queues is None:
            raise InvalidInput(
                'global_concurrency is stored with a queue, so name it, as in queues=["emails"].'
            )
        return cls(
            queues=queues,
            concurrency=checks.integer("concurrency", options.get("concurrency", 1), 1, 100_000),
            polling_interval=checks.positive_duration(
                "polling_interval", options.get("polling_interval", 1)
            ),
            lease=lease,
            heartbeat_interval=beat,
            global_concurrency=cap,
            recovery_interval=checks.positive_duration(
                "recovery_interval", options.get("recovery_interval", 5)
            ),
            burst=checks.flag("burst", options.get("burst", False)),
            max_jobs_per_child=count("max_jobs_per_child", options.get("max_jobs_per_child", 1000)),
            max_child_memory_mb=count("max_child_memory_mb", options.get("max_child_memory_mb")),
        )


def _check_queues(queues: object) -> list[str] | None:
    if queues is None:
        return None
    if not isinstance(queues, list | tuple | set | frozenset) or not queues:
        checks.refuse("queues", 'a list of names, as in ["emails"], or None for all', queues)
    names = sorted({checks.name("queues", name) for name in queues})
    if pattern := next((name for name in names if "*" in name), None):
        raise InvalidInput(
            f"queues has {pattern!r}, but a queue is named in full, with no patterns. To serve all "
            "of them, name none."
        )
    return names
