"""A job for calling a handler directly, with no database."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextvars import Token
from dataclasses import MISSING, fields
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import msgspec

from towpath.errors import TowpathError
from towpath.handler.job import Job, running_job
from towpath.handler.run import Run
from towpath.handler.verdict import Deferral, Deferred, Interruption
from towpath.model import checks, codec
from towpath.model.options import NewJob
from towpath.model.records import Enqueued, JobInfo
from towpath.runtime.blocking import must_await
from towpath.storage.calls import produce, quotas
from towpath.storage.calls.waits import Answer, JoinedPage, Journal, WaitKind
from towpath.storage.calls.wire import Claimed, Fence

P = ParamSpec("P")
T = TypeVar("T")


class StandInJob(Job):
    """Notes what its handler asks of it. Inside `with`, it is `current_job()`, and a deferral ends
    the block quietly.

    Args:
        held: The names of leases that someone else holds and of quotas that have no room, so that
            asking for one defers the job.
        steps: The values of steps that an earlier run has stored, by name.
        events: The events that have come, by name. The class TimeoutError stands for a timeout.
        joins: By name, the results of the children; an exception stands for one that died.
        dependencies: The same list, for the jobs that it came after.

    A sleep passes at once. A join or an event that is not given defers the job, and is named in
    `waiting_for`.
    """

    def __init__(
        self,
        payload: Any = None,
        *,
        id: int = 1,
        type: str = "test",
        queue: str = "default",
        attempt: int = 1,
        max_attempts: int = 3,
        deferrals: int = 0,
        cursor: Any = None,
        scheduled_for: datetime | None = None,
        headers: Mapping[str, str] | None = None,
        resources: Mapping[str, Any] | None = None,
        interrupted: Interruption | None = None,
        held: Collection[str] = (),
        steps: Mapping[str, Any] | None = None,
        events: Mapping[str, Any] | None = None,
        joins: Mapping[str, Sequence[Any]] | None = None,
        dependencies: Sequence[Any] = (),
    ) -> None:
        if isinstance(held, str):
            checks.refuse("held", 'a list of names, as in ["provider:acme"]', held)
        claimed = Claimed(
            id=id,
            queue=queue,
            type=type,
            payload=codec.encode("payload", payload),
            enqueued_at=time.time(),
            max_attempts=max_attempts,
            waited=0,
            attempts=checks.integer("attempt", attempt, 1) - 1,
            deferrals=deferrals,
            cursor=codec.encode("cursor", cursor),
            headers=codec.encode("headers", dict(headers or {})),
        )
        claimed.scheduled_for = claimed.enqueued_at
        if scheduled_for is not None:
            claimed.scheduled_for = checks.instant("scheduled_for", scheduled_for).timestamp()
        ended = {**(joins or {}), "": dependencies}
        recorder = _Recorder(self, resources or {}, interrupted, held, events or {}, ended)
        super().__init__(claimed, recorder)
        self.steps: dict[str, Any] = dict(
            steps or {}
        )  # and those that it stores, in their JSON form
        self.spent: dict[str, dict[str, float]] = {}  # by quota and unit
        self.slept: dict[str, datetime | float] = {}
        self.waiting_for: str | None = None
        self.deferred: datetime | float | None = None  # until then, or for that many seconds
        self.enqueued: list[NewJob] = []
        self.reported: list[Any] = []
        self.leases: list[str] = []
        self.cool_downs: dict[str, float] = {}
        self.completed = False
        self.result: Any = None
        self._entered: list[Token[Job]] = []

    @must_await
    async def complete(self, result: Any = None, *, connection: object) -> None:
        """Sends nothing, so `connection` may be anything."""
        self.result = codec.decode("result", codec.encode_result(result) or "null")
        self.completed = True

    def __enter__(self) -> Self:
        self._entered.append(running_job.set(self))
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        running_job.reset(self._entered.pop())
        if isinstance(error, BaseExceptionGroup):
            return error.split(Deferred)[1] is None
        return isinstance(error, Deferred)


class _Recorder:
    """The Link of a StandInJob. It has a method of its own for each that a Run is asked for."""

    worker_id = 1
    lease_duration = 30.0
    retry_on = None

    def __init__(
        self,
        job: StandInJob,
        resources: Mapping[str, Any],
        interruption: Interruption | None,
        held: Collection[str],
        events: Mapping[str, Any],
        ended: Mapping[str, Sequence[Any]],
    ) -> None:
        self._job = job
        self.resources = resources
        self.interruption = interruption
        self.deferral: Deferral | None = None
        self._held = held
        self._events = events
        self._ended = ended

    def ask(
        self, method: Callable[Concatenate[Run, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        answer: T = getattr(self, method.__name__)(*args, **kwargs)
        return answer

    def defer(self, deferral: Deferral) -> None:
        self.deferral = deferral
        self._job.deferred = deferral.until or deferral.delay
        if deferral.cursor is not None:
            self._job.cursor = codec.decode("cursor", deferral.cursor)

    def park(self, delay: float | None = None) -> None:
        self.deferral = self.deferral or Deferral()

    def get_fence(self) -> Fence:
        return Fence(self._job.id, 1, self.worker_id)

    async def spend(self, request: quotas.Request) -> quotas.Answer:
        for quota in request.quotas:
            for unit, rate in quota.rates.items():
                if request.amounts.get(unit, 0) > rate.limit:
                    limit = quotas.Limit(quota.name, unit, rate.limit, checks.seconds(rate.per))
                    return quotas.Answer(too_large=limit)
            if quota.name in self._held:
                self._job.waiting_for, self._job.deferred = quota.name, 0.5
                return quotas.Answer(short=[quota.name])
        self.correct(quotas.Correction(request, 1, request.amounts))
        return quotas.Answer(draw=1)

    def correct(self, correction: quotas.Correction) -> None:
        for quota in correction.request.quotas:
            spent = self._job.spent.setdefault(quota.name, {})
            for unit, change in correction.amounts.items():
                spent[unit] = float(Decimal(str(spent.get(unit, 0))) + change)
            if correction.cool_down:
                self._job.cool_downs[quota.name] = correction.cool_down

    async def flush_corrections(self) -> None:
        pass

    async def journal(self) -> Journal:
        steps = self._job.steps
        return Journal({name: codec.encode_result(steps[name]) or "null" for name in steps})

    async def store_step(self, name: str, value: str) -> None:
        self._job.steps[name] = codec.decode("step", value)

    async def add_children(self, name: str, jobs: list[NewJob]) -> None:
        await self.checkpoint("null", jobs, name)

    async def wait(self, kind: WaitKind, name: str, due: float | datetime | None) -> Answer:
        answer = Answer(kind, name, over=True)
        if kind == "sleep":
            self._job.slept[name] = due or 0
        elif name not in (self._events if kind == "event" else self._ended):
            answer.over, self._job.waiting_for = False, name
        elif kind != "event":
            errors = [repr(each) for each in self._ended[name] if isinstance(each, Exception)]
            answer.completed, answer.dlq = len(self._ended[name]) - len(errors), len(errors)
            if errors:
                answer.error = f"Jobs of the join {name!r} did not complete: {', '.join(errors)}"
        elif self._events[name] is not TimeoutError:
            answer.value = codec.encode("An event's value", self._events[name])
        return answer

    async def joined_page(self, name: str, after: int, whole: bool) -> JoinedPage:
        items = []
        for id, each in enumerate(self._ended[name], self._job.id + 1):
            error = f"{type(each).__name__}: {each}" if isinstance(each, Exception) else None
            result = None if error else codec.encode_result(each) or "null"
            if whole:
                items.append(_ended_job(id, result, error))
            elif result:
                items.append(result)
        return JoinedPage(items, None)

    async def checkpoint(
        self, cursor: str, jobs: list[NewJob], group: str | None
    ) -> list[Enqueued]:
        produce.to_specs(jobs)  # refuses what a real one would
        first = self._job.id + len(self._job.enqueued) + 1
        self._job.enqueued += jobs
        return [Enqueued(id, True) for id in range(first, first + len(jobs))]

    async def set_progress(self, progress: str) -> None:
        self._job.reported.append(codec.decode("progress", progress))

    def begin_completion(self) -> tuple[str, Fence]:
        raise TowpathError("A stand-in job is in no database, so none can complete it.")

    async def acquire(self, name: str, limit: int, ttl: float) -> int:
        if name in self._held:
            self.defer(Deferral(delay=0.5))
            raise Deferred
        self._job.leases.append(name)
        return len(self._job.leases)

    def cool_down(self, token: int, duration: float) -> None:
        self._job.cool_downs[self._job.leases[token - 1]] = duration

    def is_lost(self, token: int) -> bool:
        return False

    async def release(self, token: int) -> bool:
        return True


def _ended_job(id: int, result: str | None, error: str | None) -> str:
    """As the database would describe it."""
    now = datetime.now(UTC)
    job: dict[str, Any] = dict.fromkeys(
        field.name for field in fields(JobInfo) if field.default is MISSING is field.default_factory
    )
    job |= dict.fromkeys(("enqueued_at", "scheduled_for", "ended_at"), now)
    job |= {"id": id, "queue": "default", "type": "test", "result": result, "last_error": error}
    job |= {"priority": 0, "attempts": 1, "max_attempts": 3, "deferrals": 0}
    return msgspec.json.encode({**job, "status": "dlq" if error else "completed"}).decode()
