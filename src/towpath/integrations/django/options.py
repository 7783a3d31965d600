"""towpath's options on Django's tasks. Under another backend, as in tests, they are ignored."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar, Unpack, cast

from django.utils import timezone

from towpath.errors import InvalidInput
from towpath.handler.registry import Executor
from towpath.handler.undo import Undoing, undoing
from towpath.handler.verdict import RetryOn, check_retry_on
from towpath.integrations.django import results
from towpath.integrations.django.framework import (
    AnyResult,
    AnyTask,
    Task,
    TaskResult,
    normalize_json,
    task_backends,
)
from towpath.integrations.django.queues import OnTowpath
from towpath.model import checks, codec
from towpath.model.backoff import Retry, check_retry
from towpath.model.checks import Duration
from towpath.model.options import NewJob, PortableOptions, given_only
from towpath.tasks.task import Task as TypedTask

SomeTask = TypeVar("SomeTask", bound=AnyTask)

_DJANGOS = {"queue": "queue_name", "priority": "priority", "run_at": "run_after"}


# What `on_failure` and `after` take besides, in Django's terms.
_Djangos = AnyTask | AnyResult | Collection[AnyResult]


class Options(PortableOptions[_Djangos], total=False):
    """The job options that Django has no word for."""


class Defaults(PortableOptions[Callable[..., object] | _Djangos], total=False):
    """Each may also be a function of the task's named arguments."""


@dataclass(frozen=True)
class Declared:
    retry: Retry | None = None
    executor: Executor | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    retry_on: tuple[type[BaseException], ...] | None = None
    grace: Duration | None = None


# By the task's module path. They are not kept on the Task, which other backends may pickle.
declared: dict[str, Declared] = {}


@dataclass(frozen=True, slots=True, kw_only=True)
class TaskWithOptions(AnyTask):
    job_options: Mapping[str, Any] = field(hash=False)


def defaults(
    *,
    retry: Retry | None = None,
    retry_on: RetryOn | None = None,
    executor: Executor | None = None,
    grace: Duration | None = None,
    **options: Unpack[Defaults],
) -> Callable[[SomeTask], SomeTask]:
    """Goes above Django's @task, and gives that task's jobs a lane, retries and the like."""
    check_retry(retry)
    if executor is not None:
        checks.choice("executor", executor, ("process",))
    elif grace is not None:
        raise InvalidInput('grace is the time before a kill, so it needs executor="process".')
    checked = Declared(
        retry, executor, check_options(options, computed=True), check_retry_on(retry_on), grace
    )

    def declare(task: SomeTask) -> SomeTask:
        _require_task(task, "Put @defaults(...) above Django's @task.")
        declared[task.module_path] = checked
        task.get_backend().validate_task(task)  # which has it register the task afresh
        return task

    return declare


def using(task: SomeTask, /, **options: Unpack[Options]) -> SomeTask:
    """A copy of the task with these options, as `task.using` makes one with Django's."""
    _require_task(task, "Pass a function that has Django's @task.")
    merged = {**own_options(task), **check_options(options)}
    return cast(SomeTask, TaskWithOptions(**_djangos_fields(task), job_options=merged))


def new_job(task: AnyTask, /, *args: Any, **kwargs: Any) -> NewJob:
    """The job that `task.enqueue` would add, to give to `join`, `enqueue_many` or `schedule`."""
    _require_task(task, "Pass a function that has Django's @task.")
    given = results.arguments_of(normalize_json({"args": args, "kwargs": kwargs}))
    results.bind(task, given, follow_wrapped=False)
    run_at = task.run_after
    if run_at is not None and timezone.is_naive(run_at):  # which only USE_TZ = False allows
        run_at = timezone.make_aware(run_at)
    return NewJob(
        task.module_path,
        {"args": given.args, "kwargs": given.kwargs},
        queue=task.queue_name,
        priority=int(task.priority),
        run_at=run_at,
        **own_options(task),
    )


@undoing.register(Task)
def _undoing(task: AnyTask) -> Undoing:
    try:
        results.bind(task, results.Arguments([None]), follow_wrapped=False)
    except TypeError as error:
        raise InvalidInput(f"An undo is called with the step's value alone. {error}") from None
    return Undoing(
        task.module_path,
        lambda _, text: new_job(task, codec.decode("step", text)),
        lambda text: f'{{"args":[{text}]}}',
    )


def own_options(task: AnyTask) -> Mapping[str, Any]:
    return task.job_options if isinstance(task, TaskWithOptions) else {}


def without_options(task: AnyTask) -> AnyTask:
    return Task(**_djangos_fields(task)) if isinstance(task, TaskWithOptions) else task


def _djangos_fields(task: AnyTask) -> dict[str, Any]:
    return {each.name: getattr(task, each.name) for each in fields(Task)}


def check_options(options: Mapping[str, Any], *, computed: bool = False) -> dict[str, Any]:
    for ours, theirs in _DJANGOS.items():
        if ours in options:
            raise InvalidInput(f"Django sets {ours} itself: write task.using({theirs}=...).")
    checks.known_options(options, tuple(Options.__annotations__))
    given = translated(given_only(options))
    fixed = {k: v for k, v in given.items() if not (computed and callable(v))}
    if isinstance(after := fixed.get("after"), list):
        fixed["after"] = [each for each in after if not isinstance(each, TaskResult)]
    NewJob("checked", **fixed)
    return given


def translated(options: dict[str, Any]) -> dict[str, Any]:
    """With a type's name for a task, and a job's id for a TaskResult."""
    if isinstance(hook := options.get("on_failure"), Task):
        options["on_failure"] = hook.module_path
    elif isinstance(hook, TypedTask):  # which is callable, but is no function of the arguments
        options["on_failure"] = hook.name
    after = options.get("after")
    if isinstance(after, TaskResult):
        after = [after]
    if isinstance(after, list | tuple):
        options["after"] = [_job_id(each) for each in after]
    return options


def _job_id(given: object) -> object:
    """Another backend's result has no job. It is refused only if it is enqueued on towpath."""
    if isinstance(given, TaskResult) and isinstance(task_backends[given.backend], OnTowpath):
        return int(given.id)
    return given


def _require_task(task: object, remedy: str) -> None:
    if not isinstance(task, Task):
        raise InvalidInput(f"{checks.show(task)} is not a Django task. {remedy}")
