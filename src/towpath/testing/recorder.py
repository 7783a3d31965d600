"""The port of a StandInJob: it answers from what the test gave, and notes what it is asked."""

from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import MISSING, fields
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any, TypeVar

import msgspec

from towpath.handler import port
from towpath.handler.lines import waited_too_long
from towpath.handler.verdict import Closing, Interruption, stronger
from towpath.model import checks, codec, exceptions, values
from towpath.model.options import NewJob
from towpath.model.records import Enqueued, JobInfo
from towpath.runtime.blocking import promise
from towpath.storage.calls import journal, produce, quotas, read
from towpath.storage.calls.journal import Ask, Entry, Recorded
from towpath.storage.calls.operation import Operation
from towpath.storage.calls.waits import Counts
from towpath.storage.calls.wire import Fence

T = TypeVar("T")


class Notes:
    cursor: Any

    def __init__(self, steps: dict[str, Any]) -> None:
        self.steps = steps  # and those that it stores, in their JSON form
        self.spent: dict[str, dict[str, float]] = {}  # by quota and unit
        self.slept: dict[str, datetime | float] = {}
        self.waiting_for: str | None = None
        self.deferred: datetime | float | None = None  # until then, or for that many seconds
        self.enqueued: list[NewJob] = []
        self.reported: list[Any] = []
        self.emitted: list[Any] = []
        self.undos: dict[str, NewJob] = {}  # by step: what a failure of the job would enqueue
        self.leases: list[str] = []
        self.cool_downs: dict[str, float] = {}
        self.completed = False
        self.result: Any = None


class Recorder:
    schema = ""
    lease_duration = 30.0
    retry_on = None
    has_lost_lease = is_draining = has_ended = False

    def __init__(
        self,
        notes: Notes,
        job_id: int,
        resources: Mapping[str, Any],
        interruption: Interruption | None,
        held: Collection[str],
        events: Mapping[str, Any],
        ended: Mapping[str, Sequence[Any]],
    ) -> None:
        self._notes = notes
        self.fence = Fence(job_id, 1, 1)
        self.resources = resources
        self.interruption = interruption
        self.closing: Closing | None = None
        self._held = held
        self._events = events
        self._ended = ended

    def close(self, closing: Closing) -> None:
        self.closing = stronger(self.closing, closing)
        if self.closing.kind == "deferred":
            self._notes.deferred = self.closing.until or self.closing.delay
            if self.closing.cursor is not None:
                self._notes.cursor = codec.decode("cursor", self.closing.cursor)

    async def call(self, request: port.Request[T]) -> T:
        notes = self._notes
        reply: Any = None
        match request:
            case port.Checkpoint(jobs=jobs) | port.AddChildren(jobs=jobs):
                produce.to_specs(jobs)  # refuses what a real one would
                first = self.fence.job_id + len(notes.enqueued) + 1
                notes.enqueued += jobs
                reply = [Enqueued(id, True) for id in range(first, first + len(jobs))]
            case port.Prepare(jobs):
                reply = produce.to_specs(jobs)
            case port.Execute(Operation("dependencies_v1")):
                reply = self._counts("")
            case port.ReadJoined(name, _, True):
                first = self.fence.job_id + 1
                reply = [_job(id, each) for id, each in enumerate(self._ended[name], first)], None
            case port.ReadJoined(name):
                reply = (
                    [each for each in self._ended[name] if not isinstance(each, Exception)],
                    None,
                )
            case port.Execute(Operation("set_progress_v1", (*_, bytes(progress)))):
                notes.reported.append(codec.decode("progress", progress.decode()))
            case port.BeginCompletion(result):
                notes.completed, notes.result = True, codec.decode("result", result or "null")
            case port.Acquire() if request.name not in self._held:
                notes.leases.append(request.name)
                reply = len(notes.leases)
            case port.Acquire(name):
                notes.waiting_for, notes.deferred = name, 0.5
            case port.Release():
                reply = True
        return reply  # type: ignore[no-any-return]

    def send(self, message: port.Message[T]) -> Future[T]:
        sent = promise()
        match message:
            case port.Record(record):
                sent.set_result(self._record(record))
            case port.Spend(item):
                sent.set_result(self._spend(item))
            case port.Watch(lines=[(_, name), *_], keeps_slot=True, stops_clock=True):
                self.close(Closing("failed", error=waited_too_long(name)))
                sent.set_result(port.Heard())
            case port.Watch(eviction=None):  # nothing will ever answer
                sent.set_result(port.Heard(eviction="finished"))
            case port.CoolDown(token, duration):
                self._notes.cool_downs[self._notes.leases[token - 1]] = duration
            case port.Resume():
                sent.set_result(None)
        return sent

    def _record(self, record: journal.Record) -> Recorded:
        for write, value in zip(record.writes, record.values, strict=True):
            if (write.kind, write.status) == ("step", "ok"):
                self._notes.steps[write.name] = codec.decode("step", value)
            if write.undo and write.undo.options and write.undo.payload:
                payload = codec.decode("payload", write.undo.payload)
                self._notes.undos[write.name] = NewJob(str(write.undo.options["type"]), payload)
        self._notes.emitted += [
            codec.decode("output", it.value) for it in record.output if it.value
        ]
        if record.waits is None:
            return Recorded()
        if (turn := record.waits.turn) is None:
            steps = self._notes.steps.items()
            return Recorded(entries=[_step(*each, turn) for turn, each in enumerate(steps, 1)])
        # Events came before the run began, in the order given, so they come before any other
        # answer.
        order = [*self._events]
        asks = sorted(
            record.waits.asks,
            key=lambda ask: order.index(ask.name) if self._has_event(ask) else len(order),
        )
        entries = [entry for ask in asks if (entry := self._answer(ask))]
        for place, entry in enumerate(entries):
            entry.turn = turn + place
        return Recorded(entries=entries)

    def _has_event(self, ask: Ask) -> bool:
        return ask.kind == "event" and self._events.get(ask.name, TimeoutError) is not TimeoutError

    def _answer(self, ask: Ask) -> Entry | None:
        entry = Entry(ask.kind, ask.name, ask.occurrence, "ok", "null")
        if ask.kind == "sleep":
            self._notes.slept[ask.name] = ask.due_at or ask.delay or 0
        elif ask.name not in (self._events if ask.kind == "event" else self._ended):
            self._notes.waiting_for = ask.name
            return None
        elif ask.kind == "join":
            counts = self._counts(ask.name)
            entry.value = msgspec.json.encode(counts).decode()
            entry.status = "failed" if counts.error else "ok"
        elif self._has_event(ask):
            text, type = values.encode_event(self._events[ask.name])
            entry.value = f"[{codec.encode('type', type)},{text}]"
        else:
            entry.status = "timed_out"
        return entry

    def _counts(self, name: str) -> Counts:
        errors = [repr(each) for each in self._ended[name] if isinstance(each, Exception)]
        error = f"Jobs of the join {name!r} did not complete: {', '.join(errors)}"
        return Counts(
            len(self._ended[name]) - len(errors), len(errors), 0, error if errors else None
        )

    def _spend(self, item: quotas.Item) -> quotas.Answer:
        notes = self._notes
        if isinstance(item, quotas.Ended):
            return quotas.Answer()
        if isinstance(item, quotas.Request):
            for quota in item.quotas:
                for unit, rate in quota.rates.items():
                    if item.amounts.get(unit, 0) > rate.limit:
                        limit = quotas.Limit(quota.name, unit, rate.limit, checks.seconds(rate.per))
                        return quotas.Answer(too_large=limit)
                if quota.name in self._held and quota.max_wait is not None:
                    return quotas.Answer(exhausted=quota.name, wait=quota.max_wait + 1)
                if quota.name in self._held:
                    notes.waiting_for, notes.deferred = quota.name, 0.5
                    return quotas.Answer(short=[quota.name])
            item = quotas.Correction(item, 1, item.amounts)
        for quota in item.request.quotas:
            spent = notes.spent.setdefault(quota.name, {})
            for unit, change in item.amounts.items():
                spent[unit] = float(Decimal(str(spent.get(unit, 0))) + change)
            if item.cool_down:
                notes.cool_downs[quota.name] = item.cool_down
        return quotas.Answer(draw=1)


def _step(name: str, outcome: object, turn: int) -> Entry:
    if isinstance(outcome, Exception):
        stored = msgspec.json.encode(exceptions.capture(outcome)).decode()
        return Entry("step", name, 1, "failed", stored, turn, given=True)
    return Entry("step", name, 1, "ok", codec.encode_result(outcome) or "null", turn, given=True)


def _job(id: int, outcome: object) -> JobInfo:
    """As the database would describe it."""
    error = f"{type(outcome).__name__}: {outcome}" if isinstance(outcome, Exception) else None
    job: dict[str, Any] = dict.fromkeys(
        field.name for field in fields(JobInfo) if field.default is MISSING is field.default_factory
    )
    job |= dict.fromkeys(("enqueued_at", "scheduled_for", "ended_at"), datetime.now(UTC))
    job |= {"id": id, "queue": "default", "type": "test", "last_error": error}
    job |= {"result": None if error else codec.encode_result(outcome) or "null"}
    job |= {"priority": 0, "attempts": 1, "max_attempts": 3, "deferrals": 0}
    return read.job_info(msgspec.json.encode({**job, "status": "dlq" if error else "completed"}))
