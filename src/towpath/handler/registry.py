"""What a program has declared on its Queue: handlers, schedules and hooks."""

import contextlib
import inspect
from collections.abc import Awaitable, Callable, Hashable, Mapping
from contextlib import AbstractAsyncContextManager
from contextvars import ContextVar
from dataclasses import KW_ONLY, FrozenInstanceError, dataclass, field, replace
from functools import partial
from typing import Any, Literal

from towpath.errors import InvalidInput
from towpath.handler.redefinition import Definition
from towpath.model import checks, values
from towpath.model.backoff import Retry, check_retry
from towpath.model.checks import Duration
from towpath.model.conversion import Converter
from towpath.model.exceptions import behind_frozen
from towpath.model.options import JOB_OPTIONS, NewJob
from towpath.model.records import Enqueued
from towpath.model.recurrence import Recurrence
from towpath.runtime import reporting
from towpath.storage.calls import produce
from towpath.storage.calls.wire import Declared, JobSpec

Executor = Literal["process"]

# The failure hooks that have led to the running job. A job that it enqueues starts none of them.
hooks_behind: ContextVar[list[str] | None] = ContextVar("towpath.hooks_behind", default=None)


def is_async(function: object) -> bool:
    call = getattr(type(function), "__call__", None)  # noqa: B004
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(call)


@dataclass(frozen=True, slots=True)
class Batching:
    size: int
    wait: float
    key: Callable[[Any], Hashable] | None = None  # of an item


@dataclass(frozen=True, slots=True)
class Handler:
    function: Callable[[Any], Any]  # of a Job; with `batching`, a BatchFunction
    is_async: bool
    retry: Retry | None = None
    executor: Executor | None = None
    defaults: Mapping[str, Any] = field(default_factory=dict)  # job options; none is None
    # More defaults, for a task that works them out from the payload.
    computed: Callable[[NewJob], Mapping[str, Any]] | None = None
    _: KW_ONLY
    retry_on: tuple[type[BaseException], ...] | None = None
    grace: Duration | None = None
    batching: Batching | None = None

    def __post_init__(self) -> None:
        function = self.function
        if not callable(function):
            checks.refuse("A handler", "a function", function)
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise InvalidInput(f"{function!r} is a generator, so calling it would run none of it.")
        check_retry(self.retry)
        if self.executor is not None:
            checks.choice("executor", self.executor, ("process",))
        if self.grace is not None:
            checks.duration("grace", self.grace)
        checks.known_options(self.defaults, JOB_OPTIONS)
        NewJob("checked", **self.defaults)

    def with_defaults(self, job: NewJob) -> NewJob:
        defaults = {**self.defaults, **self.computed(job)} if self.computed else self.defaults
        timed = job.delay is not None or job.run_at is not None
        missing = {
            option: value
            for option, value in defaults.items()
            if getattr(job, option) is None and not (timed and option in ("delay", "run_at"))
        }
        return replace(job, **missing) if missing else job


@dataclass(frozen=True, slots=True)
class RunReport:
    """A run that is over, for metrics. `outcome` is as in history, or "lost" for a fenced run."""

    queue: str
    type: str
    outcome: str
    waited: float
    duration: float


class Hook:
    """A generator function that yields once, or any function that returns a context manager."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            checks.refuse("A hook", "a function that yields once", function)
        if inspect.iscoroutinefunction(function):
            raise InvalidInput(f"The hook {function.__name__} has no `yield`. Put one in it.")
        self.is_async = inspect.isasyncgenfunction(inspect.unwrap(function))
        self.is_generator = inspect.isgeneratorfunction(inspect.unwrap(function))
        self.function = self._function = function
        self.definition = Definition(function)
        if inspect.isasyncgenfunction(function):
            self._function = contextlib.asynccontextmanager(function)
        elif inspect.isgeneratorfunction(function):
            self._function = contextlib.contextmanager(function)

    def enter(self, stack: contextlib.ExitStack, *arguments: object) -> Any:
        return stack.enter_context(_Entered(self._function(*arguments)))

    async def enter_async(self, stack: contextlib.AsyncExitStack, *arguments: object) -> Any:
        manager = self._function(*arguments)
        if isinstance(manager, AbstractAsyncContextManager):
            return await stack.enter_async_context(_Entered(manager))
        return stack.enter_context(_Entered(manager))


class _Entered:
    """A hook's context manager, through which a frozen dataclass passes as itself."""

    def __init__(self, manager: Any) -> None:
        self._manager = manager

    def __enter__(self) -> Any:
        return self._manager.__enter__()

    def __exit__(self, kind: object, error: BaseException | None, frames: object) -> Any:
        try:
            return self._manager.__exit__(kind, error, frames)
        except FrozenInstanceError as raised:
            if behind_frozen(raised) is not error:
                raise

    async def __aenter__(self) -> Any:
        return await self._manager.__aenter__()

    async def __aexit__(self, kind: object, error: BaseException | None, frames: object) -> Any:
        try:
            return await self._manager.__aexit__(kind, error, frames)
        except FrozenInstanceError as raised:
            if behind_frozen(raised) is not error:
                raise


class Registry:
    def __init__(self) -> None:
        self.handlers: dict[str, Handler] = {}
        self.declared: dict[str, Handler] = {}  # tasks whose bodies are given apart, if at all
        self.on_failure: str | None = None  # for jobs that name no hook of their own
        self.schedules: dict[str, tuple[NewJob, Recurrence]] = {}
        self.around_enqueue: list[Hook] = []
        self.around_run: list[Hook] = []
        self.around_worker: list[Hook] = []
        self.observers: list[Callable[[RunReport], None]] = []  # called on a thread of their own
        self._definitions: dict[str, Definition] = {}
        self._bodies: dict[str, Definition] = {}  # of declared tasks

    def add(self, type: str, handler: Handler, *, has_body: bool = True) -> None:
        type = checks.name("type", type)
        if handler.grace is not None and not handler.executor:
            raise InvalidInput('grace is the time before a kill, so it needs executor="process".')
        if _define(self._definitions, type, handler):
            for old in (self.handlers, self.declared, self.schedules, self._bodies):
                old.pop(type, None)
        (self.handlers if has_body else self.declared)[type] = handler

    def implement(self, type: str, handler: Handler) -> None:
        _define(self._bodies, type, handler)
        self.handlers[type] = handler

    def observe(self, report: RunReport) -> None:
        for observer in self.observers:
            reporting.observations.post(partial(observer, report))

    def check_payload(self, type: str, payload: object) -> None:
        """Raises InvalidInput if the type is a typed task's, and the payload does not fit it."""
        handler = self.find(type)
        if check := getattr(handler and handler.function, "check", None):
            check(payload)

    def find(self, type: str) -> Handler | None:
        """For a producer, to whom a declaration is as good as a handler."""
        return self.handlers.get(type) or self.declared.get(type)

    def result_type(self, type: str) -> Converter:
        """What a job of this type returns, as far as this program knows."""
        if handler := self.find(type):
            whole = values.for_result_of(getattr(handler.function, "declaration", handler.function))
            return values.for_item_of(whole) if handler.batching else whole
        return values.PLAIN

    def with_defaults(self, job: NewJob) -> NewJob:
        handler = self.find(job.type)
        if handler and (handler.defaults or handler.computed):
            job = handler.with_defaults(job)
        return self._with_hook(job)

    def _with_hook(self, job: NewJob) -> NewJob:
        if self.on_failure and job.on_failure is None and job.type != self.on_failure:
            job = replace(job, on_failure=self.on_failure)
        return job

    def defaults_of(self, type: str) -> Mapping[str, Any]:
        handler = self.find(type)
        return handler.defaults if handler else {}

    def declarations(self) -> dict[str, Declared]:
        """A default that is a function of the arguments is for producers alone."""
        found = {}
        for type, handler in (self.declared | self.handlers).items():
            own = {name: handler.defaults.get(name) for name in Declared.__struct_fields__}
            job = NewJob(type, **own)
            spec = produce.to_specs([self._with_hook(job)], defaults_of=self.defaults_of)[0]
            found[type] = Declared(**{k: v for k, v in spec.options.items() if k in own})  # type: ignore[arg-type]
        return found

    def scheduled_spec(self, job: NewJob) -> JobSpec:
        """The job that a schedule stores, whose time is each tick's."""
        if not isinstance(job, NewJob):
            checks.refuse("job", 'a NewJob, as in NewJob("send-digest")', job)
        if job.delay is not None or job.run_at is not None:
            raise InvalidInput("A schedule's job is due at each tick: leave out delay and run_at.")
        job = replace(self.with_defaults(job), delay=None, run_at=None)
        return produce.to_spec(job, self.defaults_of)

    async def submit(
        self, jobs: list[NewJob], send: Callable[[list[JobSpec]], Awaitable[list[Enqueued]]]
    ) -> list[Enqueued]:
        """Takes jobs through their defaults, the middleware and the checks, and then to `send`."""
        given, jobs = jobs, [self.with_defaults(job) for job in jobs]
        if not (self.around_enqueue and jobs):
            return await send(self._specs(jobs, given))
        count = len(jobs)
        with contextlib.ExitStack() as stack:
            for hook in self.around_enqueue:
                hook.enter(stack, jobs)
            if len(jobs) != count:
                raise InvalidInput("Enqueue middleware may replace jobs, but not add or drop any.")
            return await send(self._specs(jobs, given))
        raise InvalidInput("The enqueue failed, and its middleware swallowed the error.")

    def _specs(self, jobs: list[NewJob], given: list[NewJob]) -> list[JobSpec]:
        specs = produce.to_specs(jobs, given, self.defaults_of)
        for spec in specs if (hooks := hooks_behind.get()) else ():
            spec.options["hooks_behind"] = hooks
        return specs


def _define(definitions: dict[str, Definition], type: str, handler: Handler) -> bool:
    """Returns whether it replaces an earlier definition, as when a notebook's cell is run again."""
    definition, earlier = Definition(handler.function), definitions.get(type)
    if earlier and not definition.replaces(earlier):
        raise InvalidInput(f"{type!r} has a handler already. Give each type one handler.")
    definitions[type] = definition
    return earlier is not None


def add_hook(hooks: list[Hook], hook: Hook) -> None:
    for place, earlier in enumerate(hooks):
        if hook.definition.replaces(earlier.definition):
            hooks[place] = hook
            return
    hooks.append(hook)
