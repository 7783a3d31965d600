"""The part of a Queue that declares handlers, tasks and hooks."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, Unpack, cast, overload

from towpath.api.client import Client
from towpath.errors import InvalidInput
from towpath.handler.job import Job
from towpath.handler.registry import Batching, Executor, Handler, Hook, add_hook, is_async
from towpath.handler.verdict import RetryOn, check_retry_on
from towpath.model import checks
from towpath.model.backoff import Retry
from towpath.model.checks import Duration
from towpath.model.options import JobOptions, given_only
from towpath.tasks import declaring
from towpath.tasks.calls import Call
from towpath.tasks.task import BatchOptions, BatchTask, DeclaredTask, Producer, Task, TaskOptions

P = ParamSpec("P")
R = TypeVar("R")
Item = TypeVar("Item")
Function = TypeVar("Function", bound=Callable[..., Any])
HandlerFunction = TypeVar("HandlerFunction", bound=Callable[[Job], Any])


class Declarations(Client):
    @overload
    def register(
        self,
        type: str,
        *,
        retry: Retry | None = None,
        retry_on: RetryOn | None = None,
        executor: Executor | None = None,
        grace: Duration | None = None,
        **defaults: Unpack[JobOptions],
    ) -> Callable[[HandlerFunction], HandlerFunction]: ...

    @overload
    def register(
        self,
        type: str,
        handler: HandlerFunction,
        *,
        retry: Retry | None = None,
        retry_on: RetryOn | None = None,
        executor: Executor | None = None,
        grace: Duration | None = None,
        **defaults: Unpack[JobOptions],
    ) -> HandlerFunction: ...

    def register(
        self,
        type: str,
        handler: HandlerFunction | None = None,
        *,
        retry: Retry | None = None,
        retry_on: RetryOn | None = None,
        executor: Executor | None = None,
        grace: Duration | None = None,
        **defaults: Unpack[JobOptions],
    ) -> HandlerFunction | Callable[[HandlerFunction], HandlerFunction]:
        """Makes a function of one Job the handler of `type`.

        An async one runs on the worker's event loop, a plain one in a thread, and either kind in
        a child process with executor="process". Job options become defaults for this type.

        Args:
            retry_on: The exceptions that are worth another attempt. Any other goes to the DLQ.
            grace: How long an interrupted child process has to clean up before it is killed.
        """
        if callable(type):
            raise InvalidInput(
                'register needs the type\'s name, as in @queue.register("send-email").'
            )
        given, listed = given_only(defaults), check_retry_on(retry_on)

        def add(function: HandlerFunction) -> HandlerFunction:
            handler = Handler(
                function, is_async(function), retry, executor, given, retry_on=listed, grace=grace
            )
            self._core.registry.add(type, handler)
            return function

        return add if handler is None else add(handler)

    @overload
    def task(self, function: Callable[P, R], /, **options: Unpack[TaskOptions]) -> Task[P, R]: ...

    @overload
    def task(self, /, **options: Unpack[TaskOptions]) -> Callable[[Callable[P, R]], Task[P, R]]: ...

    def task(
        self, function: Callable[P, R] | None = None, /, **options: Unpack[TaskOptions]
    ) -> Task[P, R] | Callable[[Callable[P, R]], Task[P, R]]:
        """Makes a function a Task, whose jobs carry its arguments.

        It takes the options of `register`, and those of `schedule` to make the task recur. A job
        option may be a function of the task's named arguments.
        """

        def add(function: Callable[P, R]) -> Task[P, R]:
            return Task(self._producer, self._declare(function, options))

        return add if function is None else add(function)

    @overload
    def declare(
        self, function: Callable[P, R], /, **options: Unpack[TaskOptions]
    ) -> DeclaredTask[P, R]: ...

    @overload
    def declare(
        self, /, **options: Unpack[TaskOptions]
    ) -> Callable[[Callable[P, R]], DeclaredTask[P, R]]: ...

    def declare(
        self, function: Callable[P, R] | None = None, /, **options: Unpack[TaskOptions]
    ) -> DeclaredTask[P, R] | Callable[[Callable[P, R]], DeclaredTask[P, R]]:
        """Makes a Task of a signature and the options of `task`, which is all that a producer
        needs. The worker's code gives it a body with `@the_task.implement`.
        """

        def add(function: Callable[P, R]) -> DeclaredTask[P, R]:
            call = self._declare(function, options, has_body=False)
            return DeclaredTask(self._producer, call, self._core.registry)

        return add if function is None else add(function)

    def batch_task(
        self, *, size: int, wait: Duration = 0.5, **options: Unpack[BatchOptions]
    ) -> Callable[[Callable[[list[Item]], R]], BatchTask[Item, R]]:
        """Makes a function of a list a task whose jobs are one item each. A worker calls it when
        it holds `size` of them, or when the first has waited for `wait`.

        It returns a result for each item, or None. An exception in that list fails its job alone.
        """
        checks.known_options(options, tuple(BatchOptions.__annotations__))
        batching = Batching(checks.integer("size", size, 1, 100_000), checks.duration("wait", wait))

        def add(function: Callable[[list[Item]], R]) -> BatchTask[Item, R]:
            call = declaring.declare(self._core.registry, function, options, batching=batching)
            return BatchTask(self._producer, call)

        return add

    def _declare(
        self, function: Callable[..., Any], options: TaskOptions, has_body: bool = True
    ) -> Call:
        checks.known_options(options, tuple(TaskOptions.__annotations__))
        return declaring.declare(self._core.registry, function, options, has_body=has_body)

    @property
    def _producer(self) -> Producer:
        return cast(Producer, self)  # only a Queue has this base

    def around_enqueue(self, hook: Function) -> Function:
        """Adds middleware: a plain generator that is given the list of NewJob, may replace its
        items, and yields once while they are stored.
        """
        if (added := Hook(hook)).is_async:
            raise InvalidInput(
                "Enqueue middleware also serves blocking calls: make it a plain def."
            )
        add_hook(self._core.registry.around_enqueue, added)
        return hook

    def around_run(self, hook: Function) -> Function:
        """Adds middleware: a generator that is given the Job, and yields once while it runs.

        An async one runs on the worker's event loop. A plain one runs inside those, in the
        handler's own thread, task or child process.
        """
        add_hook(self._core.registry.around_run, Hook(hook))
        return hook

    def around_worker(self, hook: Function) -> Function:
        """Adds a generator that runs up to its yield before a worker takes jobs, and on from there
        after the last. A mapping that it yields is added to `job.resources`.
        """
        add_hook(self._core.registry.around_worker, Hook(hook))
        return hook
