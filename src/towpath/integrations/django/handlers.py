"""Running a Django task as a job, with Django's context and signals."""

import contextlib
import inspect
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from traceback import format_exception
from typing import Any, Protocol

import msgspec
from asgiref.sync import sync_to_async
from django.utils import timezone

from towpath.api.core import core_of
from towpath.api.queue import Queue
from towpath.errors import DatabaseUnavailable, Fatal, LeaseLost
from towpath.handler.job import Job, failure_of, interruption_of, judge_job
from towpath.handler.registry import Handler
from towpath.handler.verdict import encode_result
from towpath.integrations.django import results
from towpath.integrations.django.framework import (
    AnyResult,
    AnyTask,
    TaskContext,
    TaskError,
    TaskResultStatus,
    normalize_json,
    task_backends,
    task_finished,
    task_started,
)
from towpath.integrations.django.options import Declared, translated
from towpath.integrations.django.results import bind
from towpath.model import codec
from towpath.model.options import NewJob
from towpath.runtime.blocking import run_blocking
from towpath.storage.calls import read


class Backend(Protocol):
    alias: str
    queue: Queue


def make_handler(
    backend: Backend, task: AnyTask, declared: Declared, shared: Mapping[str, Any]
) -> Handler:
    options = {**shared, **declared.options}
    fixed = {option: value for option, value in options.items() if not callable(value)}
    functions = {option: value for option, value in options.items() if callable(value)}

    # For when it is a failure hook. A job that is enqueued by its type's name alone takes neither.
    own = {"queue": task.queue_name, "priority": int(task.priority)}

    def computed(job: NewJob) -> dict[str, Any]:
        if not functions:
            return dict.fromkeys(own)
        bound = bind(task, results.arguments_of(job.payload), follow_wrapped=True)
        bound.apply_defaults()
        named: dict[str, Any] = {}
        for name, value in list(bound.arguments.items())[task.takes_context :]:
            is_rest = bound.signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
            named |= value if is_rest else {name: value}
        values = {option: function(**named) for option, function in functions.items()}
        return dict.fromkeys(own) | translated(values)

    is_async = inspect.iscoroutinefunction(task.func)
    function = (AsyncCaller if is_async else Caller)(backend, task, declared)
    return Handler(
        function,
        is_async,
        declared.retry,
        declared.executor,
        fixed | own,
        computed,
        retry_on=declared.retry_on,
        grace=declared.grace,
    )


@dataclass(frozen=True)
class Caller:
    backend: Backend
    task: AnyTask
    declared: Declared

    def __call__(self, job: Job) -> Any:
        result, args, kwargs = self._start(job)
        try:
            value = _stored_form(self.task.func(*args, **kwargs))
        except BaseException as error:
            self._finish(job, result, None, error)
            raise
        self._finish(job, result, value, None)
        return value

    @property
    def declaration(self) -> Callable[..., Any]:
        """What a parent that joins its jobs reads the type of their results from."""
        function: Callable[..., Any] = self.task.func
        return function

    def __reduce__(self) -> tuple[Any, ...]:
        return _find, (self.backend.alias, self.task.func.__module__, self.task.module_path)

    def _start(self, job: Job) -> tuple[AnyResult, list[Any], dict[str, Any]]:
        try:
            given = results.arguments_of(job.payload)
            bind(self.task, given, follow_wrapped=False)
        except (msgspec.ValidationError, TypeError) as error:
            raise Fatal(f"the payload does not fit the task: {error}") from None
        result = results.to_result(self.task, self.backend.alias, self._read(job))
        # Robust: a receiver's error is logged, and is no reason to run the task again.
        task_started.send_robust(type(self.backend), task_result=result)
        context: list[object] = [TaskContext(task_result=result)] * self.task.takes_context
        return result, [*context, *given.args], given.kwargs

    def _read(self, job: Job) -> results.Record:
        """Not on Django's connection, which a task that has no use for one should not open."""
        while not interruption_of(job):
            try:
                record = run_blocking(
                    core_of(self.backend.queue).call(read.job_with_history(job.id))
                )
            except DatabaseUnavailable:
                time.sleep(0.5)  # until the lease lapses, which costs no attempt
                continue
            if record:
                return record
            break
        raise LeaseLost(f"Job {job.id} was interrupted or removed before its task began.")

    def _finish(self, job: Job, result: AnyResult, value: Any, error: BaseException | None) -> None:
        """Sends task_finished, unless the job is going to run again."""
        verdict = judge_job(job, error)
        if not verdict.ends_job:
            return
        if verdict.outcome == "cancelled":
            result.errors.append(results.CANCELLED)
        elif verdict.outcome == "timed_out":
            result.errors.append(_describe(TimeoutError("the run passed its timeout")))
        elif error := failure_of(job) or error:
            result.errors.append(_describe(error))
        else:
            results.update(result, status=TaskResultStatus.SUCCESSFUL, _return_value=value)
        if result.status != TaskResultStatus.SUCCESSFUL:
            results.update(result, status=TaskResultStatus.FAILED)
        results.update(result, finished_at=timezone.now())
        task_finished.send_robust(type(self.backend), task_result=result)


class AsyncCaller(Caller):
    async def __call__(self, job: Job) -> Any:
        result, args, kwargs = await sync_to_async(self._start)(job)
        try:
            value = _stored_form(await self.task.func(*args, **kwargs))
        except BaseException as error:
            await sync_to_async(self._finish)(job, result, None, error)
            raise
        await sync_to_async(self._finish)(job, result, value, None)
        return value


def _stored_form(value: object) -> Any:
    """Django's JSON form, or else towpath's, which also takes dates and dataclasses."""
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        value = normalize_json(value)
    text = encode_result(value)
    return text and codec.decode("result", text)


def _describe(error: BaseException) -> TaskError:
    path = f"{type(error).__module__}.{type(error).__qualname__}"
    return TaskError(exception_class_path=path, traceback="".join(format_exception(error)))


def _find(alias: str, module: str, path: str) -> object:
    """In a child process. The names come from its worker's own handlers, never from a job."""
    import_module(module)
    backend: Any = task_backends[alias]
    backend.discover()
    return core_of(backend.queue).registry.handlers[path].function
