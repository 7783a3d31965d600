"""OpenTelemetry spans that join a producer's trace to each run, by the messaging conventions."""

import contextlib
import weakref
from collections.abc import AsyncIterator, Iterator
from dataclasses import replace
from functools import partial

from towpath.api.queue import Queue
from towpath.errors import ConfigurationError, InvalidInput
from towpath.handler.job import Job, failure_of, interruption_of, judge_job
from towpath.handler.verdict import ChildError
from towpath.model.options import NewJob, stored_options

try:
    from opentelemetry import context, propagate, trace
    from opentelemetry.trace import Link, Span, SpanKind, StatusCode, Tracer, TracerProvider
except ImportError as error:
    raise ConfigurationError(
        "Tracing needs an extra: pip install 'towpath[opentelemetry]'"
    ) from error

__all__ = ["instrument"]

_LOST = ("released", "lease_lost")

_instrumented: "weakref.WeakSet[Queue]" = weakref.WeakSet()


def instrument(queue: Queue, *, tracer_provider: TracerProvider | None = None) -> None:
    """Traces the queue's enqueues and runs. Calling it again changes nothing."""
    if queue in _instrumented:
        return
    _instrumented.add(queue)
    spans = _Spans(trace.get_tracer("towpath", tracer_provider=tracer_provider))
    queue.around_enqueue(spans.send)
    queue.around_run(spans.process)


class _Spans:
    def __init__(self, tracer: Tracer) -> None:
        # A handler can also end by a BaseException, and not every exception is a failure.
        self._start = partial(
            tracer.start_as_current_span, record_exception=False, set_status_on_exception=False
        )

    def send(self, jobs: list[NewJob]) -> Iterator[None]:
        queue = _shared({job.queue or "default" for job in jobs})
        attributes = _attributes("send", queue, _shared({job.type for job in jobs}))
        if len(jobs) > 1:
            attributes["messaging.batch.message_count"] = len(jobs)
        name = f"send {queue}" if queue else "send"
        with self._start(name, kind=SpanKind.PRODUCER, attributes=attributes) as span:
            carrier: dict[str, str] = {}
            propagate.inject(carrier)
            for place, job in enumerate(jobs):
                if job.headers and (given := _links(_extract(dict(job.headers)))):
                    span.add_link(given[0].context)  # the caller's own context is left as it is
                elif carrier:
                    jobs[place] = _with_context(job, carrier)
            try:
                yield
            except Exception as error:
                _fail(span, error)
                raise

    async def process(self, job: Job) -> AsyncIterator[None]:
        attributes = _attributes("process", job.queue, job.type)
        attributes["messaging.message.id"] = str(job.id)
        attributes["messaging.client.id"] = str(job.worker_id)
        attributes["messaging.towpath.job.attempt"] = job.attempt
        origin = _extract(dict(job.headers))
        token = context.attach(origin)  # its baggage too
        try:
            with self._start(
                f"process {job.queue}",
                kind=SpanKind.CONSUMER,
                attributes=attributes,
                links=_links(origin),
            ) as span:
                try:
                    yield
                except BaseException as error:
                    _record_end(span, job, error)
                    raise
                _record_end(span, job, None)
        finally:
            context.detach(token)


def _with_context(job: NewJob, carrier: dict[str, str]) -> NewJob:
    """As much of it as its headers have room for, since tracing must not fail an enqueue."""
    for added in (carrier, {name: each for name, each in carrier.items() if name != "baggage"}):
        with contextlib.suppress(InvalidInput):
            stored_options(traced := replace(job, headers={**added, **(job.headers or {})}))
            return traced
    return job


def _shared(values: set[str]) -> str | None:
    return values.pop() if len(values) == 1 else None


def _attributes(operation: str, queue: str | None, type: str | None) -> dict[str, str | int]:
    attributes = {
        "messaging.system": "towpath",
        "messaging.operation.name": operation,
        "messaging.operation.type": operation,
        "messaging.destination.name": queue,
        "messaging.towpath.job.type": type,
    }
    return {name: value for name, value in attributes.items() if value is not None}


def _extract(headers: dict[str, str]) -> context.Context:
    # From nothing: whatever span was open when the worker started has no part in this job.
    return propagate.extract(headers, context.Context())


def _links(origin: context.Context) -> list[Link]:
    producer = trace.get_current_span(origin).get_span_context()
    return [Link(producer)] if producer.is_valid else []


def _record_end(span: Span, job: Job, error: BaseException | None) -> None:
    if interruption := interruption_of(job):
        span.set_attribute("messaging.towpath.job.interrupted", interruption)
    outcome = judge_job(job, error).outcome
    if outcome in ("deferred", "parked"):
        span.set_attribute("messaging.towpath.job.deferred", True)
    elif interruption and (outcome == "timed_out" or (outcome, interruption) == _LOST):
        span.set_attribute("error.type", interruption)
        span.set_status(StatusCode.ERROR, interruption)
    elif outcome in ("failed", "fatal") and (failure := failure_of(job) or error) is not None:
        _fail(span, failure)


def _fail(span: Span, error: BaseException) -> None:
    kind = type(error)
    name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
    if isinstance(error, ChildError):
        name = error.message.partition(":")[0]
    span.set_attribute("error.type", name)
    span.set_status(StatusCode.ERROR, name)
    with contextlib.suppress(Exception):  # its __str__ is the user's code
        span.record_exception(error)
