"""Typed tasks: functions whose jobs carry their named arguments as the payload."""

import functools
from collections.abc import Awaitable, Callable, Iterable, Mapping
from datetime import tzinfo
from typing import Any, Generic, ParamSpec, Protocol, TypeVar, Unpack

from towpath.errors import InvalidInput
from towpath.handler.registry import Executor, Registry
from towpath.handler.undo import Undoing, undoing
from towpath.handler.verdict import RetryOn
from towpath.model import checks, codec
from towpath.model.backoff import Retry
from towpath.model.checks import Duration
from towpath.model.keys import JobKey
from towpath.model.options import JOB_OPTIONS, AllOptions, JobOptions, NewJob, given_only
from towpath.model.records import Enqueued
from towpath.model.recurrence import CatchUp
from towpath.model.signatures import signature_of
from towpath.runtime.blocking import must_await, run_blocking
from towpath.tasks import declaring
from towpath.tasks.calls import Call

P = ParamSpec("P")
R = TypeVar("R", covariant=True)
Item = TypeVar("Item")


# With the task's ParamSpec in place of the dots, checkers would infer that from the lambda.
class BatchOptions(AllOptions[Callable[..., object]], total=False):
    """The options of `@queue.batch_task`. A job option may be a function of the job's item."""

    name: str | None
    retry: Retry | None
    retry_on: RetryOn | None
    executor: Executor | None
    grace: Duration | None


class TaskOptions(BatchOptions, total=False):
    """The options of `@queue.task`. A job option may be a function of the task's arguments."""

    cron: str | None
    every: Duration | None
    timezone: str | tzinfo
    catch_up: CatchUp
    overlap: bool


class Producer(Protocol):
    """What a task needs of its Queue."""

    def enqueue_many(
        self, jobs: Iterable[NewJob], *, connection: object = None
    ) -> Awaitable[list[Enqueued]]: ...


class Enqueuer(Generic[P]):
    """A task with options, as `using` returns it. Calling it would ignore them, so it cannot be."""

    def __init__(
        self, queue: Producer, call: Call, options: Mapping[str, Any], connection: object
    ) -> None:
        self._queue = queue
        self._call = call
        self._options = options
        self._connection = connection

    @property
    def name(self) -> str:
        """The type of its jobs."""
        return self._call.name

    @property
    def sync(self) -> "SyncEnqueuer[P]":
        """The same operations as blocking calls."""
        return SyncEnqueuer(self)

    def using(self, *, connection: object = None, **options: Unpack[JobOptions]) -> "Enqueuer[P]":
        """The same task with these options, which win over its defaults."""
        checks.known_options(options, JOB_OPTIONS)
        given = given_only(options)
        NewJob(self.name, **options)
        kept = dict(self._options)
        if given.keys() & {"delay", "run_at"}:  # either replaces both
            kept.update(delay=None, run_at=None)
        connection = self._connection if connection is None else connection
        return Enqueuer(self._queue, self._call, kept | given, connection)

    def job(self, /, *args: P.args, **kwargs: P.kwargs) -> NewJob:
        """The job for this call, to give to `enqueue_many`, `checkpoint` or `schedule`."""
        if self._connection is not None:
            raise InvalidInput("A NewJob carries no connection. Give that to enqueue_many instead.")
        return self._job(args, kwargs)

    @must_await
    async def enqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Enqueued:
        """Has a worker call the function with these arguments."""
        jobs = [self._job(args, kwargs)]
        return (await self._queue.enqueue_many(jobs, connection=self._connection))[0]

    def key(self, dedup: str, /) -> JobKey:
        """Names this task's job that has this dedup key, wherever a job's id goes."""
        queue = self._options.get("queue") or self._call.queue
        if not isinstance(queue, str):
            raise InvalidInput(
                f"The queue of {self.name} depends on its arguments. Say which, as in "
                "task.using(queue=...).key(...)."
            )
        return JobKey(self.name, dedup, queue=queue)

    def _job(self, args: tuple[object, ...], kwargs: Mapping[str, object]) -> NewJob:
        return NewJob(self.name, self._call.to_payload(args, kwargs), **self._options)


@undoing.register(Enqueuer)
def _undoing(task: Enqueuer[...]) -> Undoing:
    def payload(text: str) -> str:
        return f"{{{codec.encode('name', name)}:{text}}}" if name else text

    name = task._call.parameter_for_one()
    return Undoing(task.name, lambda value, _: task.job(value), payload)


class SyncEnqueuer(Generic[P]):
    """A task's operations as blocking calls."""

    def __init__(self, owner: Enqueuer[P]) -> None:
        self._owner = owner

    def using(
        self, *, connection: object = None, **options: Unpack[JobOptions]
    ) -> "SyncEnqueuer[P]":
        """The same task with these options, which win over its defaults."""
        return self._owner.using(connection=connection, **options).sync

    def job(self, /, *args: P.args, **kwargs: P.kwargs) -> NewJob:
        """The job for this call, to give to `enqueue_many`, `checkpoint` or `schedule`."""
        return self._owner.job(*args, **kwargs)

    def enqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Enqueued:
        """Has a worker call the function with these arguments."""
        return run_blocking(self._owner.enqueue(*args, **kwargs))


class _Decorated(Enqueuer[P]):
    """What takes the place of a function in its module."""

    def __init__(self, queue: Producer, call: Call) -> None:
        super().__init__(queue, call, {}, None)
        functools.update_wrapper(self, call.declaration, updated=())  # type: ignore[arg-type]

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"

    def __reduce__(self) -> str:
        """By reference, like the function that it has replaced."""
        return str(vars(self)["__qualname__"])


class Task(_Decorated[P], Generic[P, R]):
    """What `@queue.task` makes of a function. Calling it calls the function, here and now."""

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        result: R = self._call.body()(*args, **kwargs)
        return result


class DeclaredTask(Task[P, R]):
    """What `@queue.declare` makes of a signature: a Task whose body is given elsewhere."""

    def __init__(self, queue: Producer, call: Call, registry: Registry) -> None:
        super().__init__(queue, call)
        self._registry = registry

    def implement(self, function: Callable[P, R]) -> Callable[P, R]:
        """Makes `function` the task's body. Its options, types and defaults stay as declared."""
        declaring.implement(self._registry, self._call, function)
        return function

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        bound = signature_of(self._call.declaration).bind(*args, **kwargs)
        bound.apply_defaults()  # the declaration's, as in a run
        return super().__call__(*bound.args, **bound.kwargs)


class BatchTask(_Decorated[[Item]], Generic[Item, R]):
    """What `@queue.batch_task` makes of a function. A job is one item, and a call takes a list."""

    def __call__(self, items: list[Item], /) -> R:
        result: R = self._call.body()(items)
        return result
