"""A job and its history, as the TaskResult that Django's API promises."""

import builtins
import contextlib
import inspect
import re
from dataclasses import replace
from datetime import datetime
from typing import Any

import msgspec
from django.conf import settings
from django.utils import timezone

from towpath.integrations.django.framework import (
    AnyResult,
    AnyTask,
    InvalidTask,
    TaskError,
    TaskResult,
    TaskResultStatus,
)
from towpath.model.records import JobInfo, RunInfo
from towpath.model.signatures import signature_of
from towpath.model.tracebacks import without_log

_STATUSES = {
    "pending": TaskResultStatus.READY,
    "retrying": TaskResultStatus.READY,
    "processing": TaskResultStatus.RUNNING,
    "completed": TaskResultStatus.SUCCESSFUL,
    "dlq": TaskResultStatus.FAILED,
    "cancelled": TaskResultStatus.FAILED,
}
_GROUP = r"^  \| ((?:Base)?ExceptionGroup): (?!.*\(1 sub-exception\)$)"
CANCELLED = TaskError(
    exception_class_path="asyncio.exceptions.CancelledError", traceback="The job was cancelled."
)


class Arguments(msgspec.Struct, forbid_unknown_fields=True):
    """A Django task's payload."""

    args: list[Any] = []
    kwargs: dict[str, Any] = {}


def arguments_of(payload: object) -> Arguments:
    if isinstance(payload, dict) and payload.keys() == {"job_id"}:  # it is a failure hook
        return Arguments(kwargs=payload)
    return Arguments() if payload is None else msgspec.convert(payload, Arguments)


def bind(task: AnyTask, given: Arguments, *, follow_wrapped: bool) -> inspect.BoundArguments:
    """Raises TypeError if the task could not be called with these."""
    context = [None] * task.takes_context
    try:
        signature = signature_of(task.func, follow_wrapped=follow_wrapped)
        return signature.bind(*context, *given.args, **given.kwargs)
    except TypeError as error:
        raise TypeError(f"{task.module_path}(): {error}") from None


Record = tuple[JobInfo, list[RunInfo]]


def to_result(task: AnyTask, backend: str, record: Record) -> AnyResult:
    job, history = record
    # A run that was deferred or handed back is no attempt.
    runs = [run for run in history if run.outcome not in ("deferred", "released")]
    errors = [_error(run.error, run.traceback) for run in history if run.error]
    if job.status == "cancelled":
        # As when it expired. An error of its last run is among the errors already.
        is_reason = job.last_error and not any(run.error == job.last_error for run in history)
        errors.append(replace(CANCELLED, traceback=str(job.last_error)) if is_reason else CANCELLED)
    elif job.status == "dlq" and not errors:
        errors.append(_error(job.last_error or "The job is in the DLQ.", None))
    run_after = _local(job.scheduled_for) if job.scheduled_for != job.enqueued_at else None
    with contextlib.suppress(InvalidTask):  # as when its queue has since left QUEUES
        task = replace(
            task, backend=backend, priority=job.priority, queue_name=job.queue, run_after=run_after
        )
    arguments = Arguments()
    with contextlib.suppress(msgspec.ValidationError):  # its run will have said what is wrong
        arguments = arguments_of(job.payload)
    result: AnyResult = TaskResult(
        task=task,
        id=str(job.id),
        status=_STATUSES[job.status],
        enqueued_at=_local(job.enqueued_at),
        started_at=_local(history[0].started_at) if history else None,
        last_attempted_at=_local(history[-1].started_at) if history else None,
        finished_at=_local(job.ended_at) if job.ended_at else None,
        args=arguments.args,
        kwargs=arguments.kwargs,
        backend=backend,
        errors=errors,
        worker_ids=[str(run.worker_id) for run in runs],
    )
    return update(result, _return_value=job.result)


def as_enqueued(record: Record) -> Record:
    """Outside a transaction, a worker may take a job before its producer has read it back."""
    return replace(record[0], status="pending", result=None, ended_at=None), []


def unrecorded(task: AnyTask, backend: str, job_id: int, payload: object) -> AnyResult:
    arguments = arguments_of(payload)
    return TaskResult(
        task=task,
        id=str(job_id),
        status=TaskResultStatus.READY,
        enqueued_at=timezone.now(),
        started_at=None,
        last_attempted_at=None,
        finished_at=None,
        args=arguments.args,
        kwargs=arguments.kwargs,
        backend=backend,
        errors=[],
        worker_ids=[],
    )


def update(result: AnyResult, **changes: object) -> AnyResult:
    """It is frozen, and this is how Django's own backends change one."""
    for name, value in changes.items():
        object.__setattr__(result, name, value)
    return result


def _local(instant: datetime) -> datetime:
    return instant if settings.USE_TZ else timezone.make_naive(instant)


def _error(message: str, traceback: str | None) -> TaskError:
    traceback = without_log(traceback or "")
    path = _class_path(message, traceback)
    return TaskError(exception_class_path=path, traceback=traceback or message)


def _class_path(message: str, traceback: str) -> str:
    """The message begins with the class's bare name; the traceback puts its module before that."""
    # The message of a group of many is its first member's. Only the traceback names the group.
    last = traceback.rpartition("\n\n  + Exception Group Traceback")[2]
    if traceback.endswith("-\n") and (group := re.search(_GROUP, last, re.MULTILINE)):
        return f"builtins.{group[1]}"
    name = message.partition(":")[0]
    before = r"^(?: +\| )?((?:[\w<>]+\.)*)"
    # By the whole message, so that no line inside it can name a module for Django to import. The
    # last match is the exception itself, and any others are its causes.
    whole = re.escape(message.removesuffix(": (no message)"))
    modules = re.findall(f"{before}{whole}$", traceback, re.MULTILINE)
    if not modules and len(message) > 1000:  # both were cut, at different places
        modules = re.findall(before + re.escape(message[:1000]), traceback, re.MULTILINE)[:1]
    if modules and modules[-1]:
        return f"{modules[-1]}{name}"
    # What is not a class at all, such as a crash, goes by the most general one.
    return f"builtins.{name if isinstance(getattr(builtins, name, None), type) else 'Exception'}"
