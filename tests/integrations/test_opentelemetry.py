import asyncio
import contextlib

import pytest
from opentelemetry import baggage, context
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import messaging_attributes as messaging
from opentelemetry.trace import SpanKind, StatusCode

from towpath import InvalidInput, NewJob
from towpath.integrations.opentelemetry import instrument

from tests.support import ended, idle


@pytest.fixture
def exporter():
    return InMemorySpanExporter()


@pytest.fixture(autouse=True)
def tracer(queue, exporter):
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    instrument(queue, tracer_provider=provider)
    instrument(queue, tracer_provider=provider)  # which must not double the spans
    return provider.get_tracer("shop")


@pytest.fixture
def spans(exporter):
    return lambda name: [span for span in exporter.get_finished_spans() if span.name == name]


async def work(queue):
    await queue.start_worker()
    await idle(queue)
    await queue.stop_worker()


async def test_a_childs_trace_leads_to_its_parent(queue, spans):
    async def parent(job):
        await job.join("pages", [NewJob("page", queue="pages")])

    queue.register("document", parent)
    queue.register("page", lambda job: None)
    await queue.enqueue("document")
    await work(queue)
    [send], [child] = spans("send pages"), spans("process pages")
    assert child.parent.span_id == send.context.span_id
    assert send.parent.span_id == spans("process default")[0].context.span_id
    assert {span.status.status_code for span in spans("process default")} == {StatusCode.UNSET}


async def test_one_trace_runs_from_the_producer_into_the_handler(queue, tracer, spans):
    @queue.register("receipt")
    def receipt(job):
        tracer.start_span("smtp").end()
        return [baggage.get_baggage("tenant"), job.headers["locale"]]

    token = context.attach(baggage.set_baggage("tenant", "acme"))
    with tracer.start_as_current_span("checkout"):
        added = queue.sync.enqueue("receipt", queue="mail", headers={"locale": "fr"})
    context.detach(token)
    await work(queue)

    chain = map(spans, ("checkout", "send mail", "process mail", "smtp"))
    [checkout], [send], [process], [smtp] = chain
    for parent, child in ((checkout, send), (send, process), (process, smtp)):
        assert child.parent.span_id == parent.context.span_id
        assert child.context.trace_id == checkout.context.trace_id
    assert [link.context.span_id for link in process.links] == [send.context.span_id]
    assert (send.kind, process.kind) == (SpanKind.PRODUCER, SpanKind.CONSUMER)
    assert (await queue.get_job(added.id)).result == ["acme", "fr"]

    for span, kind in ((send, "send"), (process, "process")):
        assert span.attributes[messaging.MESSAGING_SYSTEM] == "towpath"
        assert span.attributes[messaging.MESSAGING_OPERATION_TYPE] == kind
        assert span.attributes[messaging.MESSAGING_OPERATION_NAME] == kind
        assert span.attributes[messaging.MESSAGING_DESTINATION_NAME] == "mail"
    assert process.attributes[messaging.MESSAGING_MESSAGE_ID] == str(added.id)


async def test_a_batch_has_one_span_and_keeps_a_context_that_its_caller_gave(queue, spans):
    own = {"traceparent": f"00-{7:032x}-{9:016x}-01"}
    first, second = await queue.enqueue_many([NewJob("a", queue="x"), NewJob("b", headers=own)])
    [send] = spans("send")
    assert send.attributes[messaging.MESSAGING_BATCH_MESSAGE_COUNT] == 2
    assert messaging.MESSAGING_DESTINATION_NAME not in send.attributes
    assert [link.context.span_id for link in send.links] == [9]
    assert f"{send.context.span_id:016x}" in (await queue.get_job(first.id)).headers["traceparent"]
    assert (await queue.get_job(second.id)).headers == own


async def test_each_run_has_a_span_and_only_a_failure_is_an_error(queue, spans):
    @queue.register("sync")
    async def sync(job):
        if job.deferrals == 0:
            job.move_to_delayed(0)
        if job.deferrals == 1:
            try:
                job.move_to_delayed(0)
            except BaseException as deferral:
                raise RuntimeError("wrapped") from deferral
        if job.attempt == 1:
            raise KeyError("missing")

    await queue.enqueue("sync")
    await work(queue)
    runs = spans("process default")
    assert [run.attributes.get("error.type") for run in runs] == [None, None, "KeyError", None]
    assert [run.status.is_ok for run in runs] == [True, True, False, True]
    assert [run.attributes["messaging.towpath.job.attempt"] for run in runs] == [1, 1, 1, 2]
    assert [event.name for run in runs for event in run.events] == ["exception"]


async def test_a_timeout_is_an_error_and_a_cancel_is_not(queue, spans):
    started = asyncio.Event()

    @queue.register("hang", max_attempts=1)
    async def hang(job):
        started.set()
        await asyncio.Event().wait()

    await queue.start_worker()
    added = await queue.enqueue("hang")
    await started.wait()
    await queue.cancel(added.id)
    await ended(queue, added)
    await ended(queue, await queue.enqueue("hang", timeout=0.01))
    cancelled, timed_out = spans("process default")
    assert cancelled.status.is_ok
    assert timed_out.attributes["error.type"] == "timed_out"


def fail_in_a_child(job):
    raise KeyError("missing")


async def test_a_failure_in_a_child_process_keeps_its_own_type(queue, spans):
    queue.register("heavy", fail_in_a_child, executor="process", max_attempts=1)
    await queue.enqueue("heavy")
    await work(queue)
    assert [run.attributes["error.type"] for run in spans("process default")] == ["KeyError"]


async def test_a_job_with_no_usable_context_starts_a_trace_of_its_own(queue, tracer, spans, sql):
    queue.register("noop", lambda job: None)
    sql("SELECT towpath.enqueue('noop')")
    await queue.enqueue("noop", headers={"traceparent": "nonsense"})
    with tracer.start_as_current_span("start-up"):
        await work(queue)
    assert [run.parent for run in spans("process default")] == [None, None]


async def test_a_refused_enqueue_is_an_error(queue, spans):
    with pytest.raises(InvalidInput):
        await queue.enqueue("noop", float("nan"))
    [send] = spans("send default")
    assert send.status.status_code == StatusCode.ERROR
    assert send.attributes["error.type"] == "towpath.errors.InvalidInput"


async def test_baggage_that_does_not_fit_the_headers_fails_no_enqueue(queue, tracer):
    token = context.attach(baggage.set_baggage("cart", "x" * 4000))
    added = await queue.enqueue("t", headers={"own": "y" * 6000})
    context.detach(token)
    assert (await queue.get_job(added.id)).headers.keys() == {"own", "traceparent"}


async def test_a_refusal_that_the_handler_swallows_fails_its_span(queue, spans):
    @queue.register("t")
    async def handler(job):
        with contextlib.suppress(Exception):
            await job.step("object", object)

    await queue.enqueue("t")
    await work(queue)
    assert [span.status.status_code for span in spans("process default")] == [StatusCode.ERROR]
