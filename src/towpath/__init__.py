"""A job queue on plain PostgreSQL, with per-key order, exact fleet-wide caps and fencing."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from towpath.api.queue import Queue
    from towpath.api.scheduler import Scheduler
    from towpath.errors import (
        ChildFailed,
        ConfigurationError,
        DatabaseUnavailable,
        Fatal,
        InvalidInput,
        JobNotFound,
        LeaseHeld,
        LeaseLost,
        QuotaExhausted,
        SchemaError,
        TowpathError,
        WrongStatus,
    )
    from towpath.handler.batch import Batch, current_batch
    from towpath.handler.job import Job, current_job
    from towpath.handler.joined import Joined
    from towpath.handler.lease import Lease
    from towpath.handler.spending import Spending
    from towpath.handler.steps import Step
    from towpath.model.family import Family, StepInfo
    from towpath.model.figures import TypeInfo
    from towpath.model.keys import JobKey
    from towpath.model.options import Dedup, NewJob, Ordering, Rate
    from towpath.model.quota import Quota, QuotaInfo, QuotaLane
    from towpath.model.records import (
        Enqueued,
        Finding,
        JobInfo,
        LaneInfo,
        LeaseInfo,
        Page,
        QueueInfo,
        Resealed,
        RunInfo,
        ScheduleInfo,
        Stats,
        Update,
        WorkerInfo,
    )
    from towpath.tasks.task import BatchTask, DeclaredTask, Task
else:
    # Names load on first use, so that `towpath --help` pays for none of them and a producer never
    # imports the worker. The modules go from cheap to dear.
    _MODULES = (
        *("errors", "model.options", "model.records", "model.family", "model.quota"),
        *("model.keys", "model.figures", "handler.lease", "handler.job", "handler.batch"),
        *("tasks.task", "api.queue", "api.scheduler"),
    )

    def __getattr__(name):
        if name in __all__:
            for module in _MODULES:
                if found := getattr(import_module(f"towpath.{module}"), name, None):
                    globals()[name] = found
                    return found
        raise AttributeError(f"module 'towpath' has no attribute {name!r}")

    def __dir__():
        return __all__


__all__ = [
    "Batch",
    "BatchTask",
    "ChildFailed",
    "ConfigurationError",
    "DatabaseUnavailable",
    "DeclaredTask",
    "Dedup",
    "Enqueued",
    "Family",
    "Fatal",
    "Finding",
    "InvalidInput",
    "Job",
    "JobInfo",
    "JobKey",
    "JobNotFound",
    "Joined",
    "LaneInfo",
    "Lease",
    "LeaseHeld",
    "LeaseInfo",
    "LeaseLost",
    "NewJob",
    "Ordering",
    "Page",
    "Queue",
    "QueueInfo",
    "Quota",
    "QuotaExhausted",
    "QuotaInfo",
    "QuotaLane",
    "Rate",
    "Resealed",
    "RunInfo",
    "ScheduleInfo",
    "Scheduler",
    "SchemaError",
    "Spending",
    "Stats",
    "Step",
    "StepInfo",
    "Task",
    "TowpathError",
    "TypeInfo",
    "Update",
    "WorkerInfo",
    "WrongStatus",
    "current_batch",
    "current_job",
]
