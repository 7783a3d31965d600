"""A failure is stored. One that the handler has acted on is final, and any other is retried."""

import asyncio
import contextlib
import dataclasses
import errno
import sys
import threading
import time
from datetime import timedelta
from decimal import Decimal

import pydantic
import pytest

from towpath import ChildFailed, Fatal, NewJob, Ordering, Queue, Quota
from towpath.handler.run import Run
from towpath.testing import drain, enqueued

from tests.support import PATIENCE, ended, idle, outcomes, until, until_sync
from tests.waits import app
from tests.waits.work import Declined


async def run(queue, handler, **options):
    queue.register("t", handler, **options)
    await queue.enqueue("t")
    return (await drain(queue, skip_delays=True, raise_errors=False))[0]


async def test_a_fallback_stands_after_a_wait(queue, work):
    async def handler(job):
        try:
            await work.step("card", fails=1)
        except Declined:
            await work.step("invoice")
        await job.sleep("later", 60)

    assert ((await run(queue, handler)).status, work.done) == ("completed", ["invoice"])


@pytest.mark.parametrize("reaction", ["defer", "raise another"])
async def test_a_failure_that_is_only_reported_is_called_again(queue, work, reaction):
    async def handler(job):
        try:
            await work.step("post", fails=1)
        except Declined as error:
            if reaction == "defer":
                job.move_to_delayed(60)
            raise ValueError from error

    assert ((await run(queue, handler)).status, work.done) == ("completed", ["post"])


@pytest.mark.parametrize("around", ["nothing", "lease"])
async def test_one_of_twenty_gathered_steps_is_retried(queue, work, around):
    async def handler(job):
        semaphore = asyncio.Semaphore(4)

        async def one(n):
            lease = job.lease(f"lease {n}") if around == "lease" else contextlib.nullcontext()
            async with semaphore, lease:
                await work.step(f"step {n}", fails=n == 6)

        errors = await asyncio.gather(*map(one, range(20)), return_exceptions=True)
        if error := next(filter(None, errors), None):
            raise error

    assert (await run(queue, handler)).status == "completed"
    assert sorted(work.calls.values()) == [1] * 19 + [2]


@pytest.mark.parametrize("sees_it", ["parent", "late parent", "sibling", "cancelled sibling"])
async def test_whoever_could_see_a_dead_tasks_failure_acts_on_it(queue, work, sees_it):
    async def fall_back_after(awaitable):
        try:
            await awaitable
        except BaseException:
            await work.step("invoice")
            raise

    async def handler(job):
        if sees_it == "cancelled sibling":
            async with asyncio.TaskGroup() as group:
                group.create_task(fall_back_after(job.wait_for("never")))
                group.create_task(work.step("card", fails=1))
        card = asyncio.create_task(work.step("card", fails=1))
        if sees_it == "late parent":
            await until(card.done)
        if sees_it == "sibling":
            await asyncio.gather(fall_back_after(card))
        with contextlib.suppress(Declined):
            return await card
        await work.step("invoice")
        raise ConnectionError

    assert ((await run(queue, handler)).status, work.done) == ("dlq", ["invoice"])


async def test_a_refund_is_never_followed_by_shipping_and_the_error_says_why(queue, work):
    async def handler(job):
        await work.step("charge")
        try:
            await work.step("ship", fails=1)
        except Declined:
            await work.step("refund")
            raise

    job = await run(queue, handler)
    assert (job.status, job.last_error.split("\n")[0]) == ("dlq", "Declined: ship")
    assert "a retry or a replay will meet it again" in job.last_error
    await queue.replay(job.id)
    await drain(queue, raise_errors=False)
    assert work.done == ["charge", "refund"]


async def test_a_name_that_failed_is_called_once_in_each_round(queue, work):
    async def handler(job):
        for n in range(4):
            with contextlib.suppress(Declined):
                await work.step("charge", fails=9)
            await job.sleep(f"rest {n}", 60)

    assert ((await run(queue, handler)).status, work.calls["charge"]) == ("completed", 4)


async def test_a_failed_steps_own_calls_are_not_given_to_its_next_try(queue, work):
    async def handler(job):
        async def outer():
            await work.step("inner", fails=1)
            await job.sleep("inside", 60)

        with contextlib.suppress(Declined):
            await job.step("outer", outer)
        await job.sleep("between", 60)
        await job.step("outer", outer)

    assert ((await run(queue, handler)).status, work.calls["inner"]) == ("completed", 2)


@pytest.mark.parametrize("kind", ["async", "plain"])
async def test_a_step_that_timed_out_is_not_called_again_after_its_fallback(queue, work, kind):
    calls, may_end = [], threading.Event()

    async def awaits():
        calls.append(1)
        await asyncio.Event().wait()

    def blocks():
        calls.append(1)
        may_end.wait(PATIENCE)

    async def handler(job):
        try:
            async with asyncio.timeout(0.05):
                await job.step("card", awaits if kind == "async" else blocks)
        except TimeoutError:
            await work.step("invoice")
            may_end.set()
        else:
            await work.step("receipt")
        await job.sleep("later", 60)

    assert ((await run(queue, handler)).status, calls, work.done) == ("completed", [1], ["invoice"])


async def test_a_deferral_that_would_never_end_is_refused(queue, work):
    async def handler(job):
        try:
            await work.step("post", fails=1)
        except Declined:
            await work.step("notify")
            job.move_to_delayed(60)

    job = await run(queue, handler)
    assert job.status == "dlq"
    assert "while handling the failure of the step 'post'" in job.last_error


async def test_a_run_that_fails_ends_only_when_its_running_steps_have(queue, work):
    async def charge():
        await until(lambda: work.calls["mail"])
        await asyncio.sleep(0.05)
        work.do("charge")

    async def handler(job):
        await asyncio.gather(job.step("charge", charge), work.step("mail", fails=1))

    assert ((await run(queue, handler)).status, work.done) == ("completed", ["charge", "mail"])


# Stored exceptions


class SdkError(Exception):
    def __init__(self, *, status, response):
        super().__init__(f"status {status}")
        self.status, self.response, self.wait = status, response, timedelta(seconds=3)


def fail(error):
    raise error


async def seen_in_two_runs(queue, make, read):
    seen = []

    async def handler(job):
        try:
            await job.step("call", lambda: fail(make()))
        except Exception as error:
            seen.append(read(error))
        await job.sleep("later", 60)

    return await run(queue, handler), seen


@pytest.mark.parametrize(
    ("make", "read"),
    [
        (lambda: KeyError("id"), lambda e: (type(e), e.args, str(e))),
        (
            lambda: OSError(errno.ENOENT, "gone", "/x"),
            lambda e: (type(e), e.errno, e.filename, str(e)),
        ),
        (lambda: app.Frozen(7), lambda e: (type(e), e.code)),
        (
            lambda: SdkError(status=429, response=object()),
            lambda e: (isinstance(e, SdkError), type(e).__name__, e.status, e.wait, str(e)),
        ),
        (
            lambda: ExceptionGroup("two", [KeyError(1), Declined(Decimal("1.5"))]),
            lambda e: [(type(each), each.args) for each in e.exceptions],
        ),
        (lambda: b"\xff".decode(), lambda e: (type(e), e.object, e.start, str(e))),
    ],
)
async def test_a_stored_exception_comes_back_as_it_was(queue, make, read):
    job, [first, second] = await seen_in_two_runs(queue, make, read)
    assert (job.status, second) == ("completed", first)


async def test_reading_an_attribute_that_was_lost_is_refused(queue):
    job, _ = await seen_in_two_runs(
        queue, lambda: SdkError(status=429, response=object()), lambda e: hasattr(e, "response")
    )
    assert job.status == "dlq"
    assert "attribute 'response' of the exception of the step 'call'" in job.last_error


async def test_a_loaded_class_is_never_swapped_for_one_that_an_except_would_miss(queue):
    job, seen = await seen_in_two_runs(
        queue,
        lambda: pydantic.TypeAdapter(int).validate_python("x"),
        lambda e: isinstance(e, pydantic.ValidationError),
    )
    assert (job.status, seen) == (
        "completed",
        [True, True],
    ) or "cannot be rebuilt" in job.last_error


async def test_a_stored_name_has_nothing_imported(queue, sql):
    seen = []

    @queue.register("t")
    async def handler(job):
        try:
            await job.step("call", fail, Declined("no"))
        except Exception as error:
            seen.append(type(error).__mro__[1 if job.deferrals else 0])
        await job.wait_for("go")

    added = await queue.enqueue("t")
    await drain(queue)
    sql("UPDATE towpath.journal SET value = replace(value, 'tests.waits.work', 'antigravity')")
    await queue.send_event(added.id, "go")
    await drain(queue)
    assert (seen, "antigravity" in sys.modules) == ([Declined, Exception], False)


@pytest.mark.parametrize("executor", [None, "process"])
@pytest.mark.parametrize("handler", [app.freezes, app.plain_freezes])
async def test_a_frozen_dataclass_is_the_jobs_error_under_middleware(queue, handler, executor):
    queue.around_run(app.passes)
    queue.register("t", handler, executor=executor, retry_on=KeyError)
    added = await queue.enqueue("t")
    await queue.start_worker()
    assert (await ended(queue, added)).last_error == "Frozen: 7"


async def test_middleware_in_a_child_is_told_where_resources_are(queue):
    queue.around_run(app.reads_resources)
    queue.register("t", app.square, executor="process", max_attempts=1)
    added = await queue.enqueue("t", 2)
    await queue.start_worker()
    assert "Make middleware that needs it async" in (await ended(queue, added)).last_error


# Values


class Login(pydantic.BaseModel):
    password: pydantic.SecretStr


@dataclasses.dataclass
class Decision:
    amount: Decimal


def logs_in() -> Login:
    return Login(password="hunter2")


@pytest.mark.parametrize(
    "function", [logs_in, object, lambda: Decision(Decimal(1)), lambda: {7: Decimal("2.5")}]
)
async def test_a_value_that_would_change_is_refused_and_no_fallback_runs(queue, work, function):
    async def handler(job):
        try:
            await job.step("charge", function)
        except Exception:
            await work.step("invoice")

    job = await run(queue, handler)
    assert (job.status, work.done) == ("dlq", [])
    assert "The value of the step 'charge'" in job.last_error


async def test_children_and_events_arrive_as_their_types(queue):
    @queue.task
    def price(text: str) -> Decimal:
        return Decimal(text)

    @queue.batch_task(size=2)
    def doubled(numbers: list[int]) -> list[Decision | Exception]:
        return [Decision(Decimal(2 * n)) for n in numbers]

    @queue.register("t")
    async def handler(job):
        prices = await job.join("prices", [price.job("9.50"), price.job("100.00"), doubled.job(1)])
        *numbers, decision = [each async for each in prices.results()]
        assert (min(numbers), decision) == (Decimal("9.50"), Decision(Decimal(2)))
        assert await job.wait_for("one", type=Decision) == Decision(Decimal("1.10"))
        assert await job.wait_for("many", type=list[Decision]) == [Decision(Decimal(3))]
        await job.wait_for("untyped")

    added = await queue.enqueue("t")
    await queue.send_event(added.id, "one", Decision(Decimal("1.10")))
    await queue.send_event(added.id, "many", [Decision(Decimal(3))])
    await queue.send_event(added.id, "untyped", Decimal(1))
    with pytest.raises(ValueError, match="An event's value is"):
        await queue.send_event(added.id, "secret", logs_in())
    job = (await drain(queue, raise_errors=False))[0]
    assert "The event 'untyped' was sent as decimal.Decimal" in job.last_error


async def test_a_childs_secret_is_refused_and_not_given_as_asterisks(queue):
    child = queue.task(logs_in)

    async def handler(job):
        return list((await job.join("all", [child.job()])).results())

    assert "holds a secret" in (await run(queue, handler)).last_error


async def test_a_journal_is_read_in_a_few_calls_however_long_or_large(queue, monkeypatch):
    reads, send = [], Run.send
    monkeypatch.setattr(Run, "send", lambda run, message: reads.append(1) or send(run, message))

    async def handler(job):
        reads.clear()
        sizes = [len(await job.step(f"{n}", lambda n: "x" * n, 3000 + n)) for n in range(100)]
        large = [len(await job.step(f"large {n}", lambda: "x" * 3_000_000)) for n in range(5)]
        await job.sleep("again", 60)
        return sum(sizes + large), len(reads)

    size, calls = (await run(queue, handler)).result
    assert (size, calls <= 4) == (15_304_950, True)


# Joins


@pytest.fixture
def broken(queue, work):
    """A job of the type "child" dies while its payload is in this set."""
    broken = set()

    @queue.register("child")
    async def child(job):
        if job.payload in broken:
            raise Fatal(job.payload)
        if job.payload == "parent":
            await job.join("below", [NewJob("child", "slow")])
        if job.payload == "slow":
            await work.step("first half")
            await job.wait_for("go")
        return job.payload

    return broken


async def statuses(queue):
    return [job.status for job in await enqueued(queue)]


async def test_a_replay_does_not_undo_a_refund_for_a_failed_join(queue, work, broken):
    broken.add("pay")

    async def handler(job):
        try:
            await job.join("pay", [NewJob("child", "pay")])
        except ChildFailed:
            await work.step("refund")
            raise
        await work.step("ship")

    job = await run(queue, handler)
    broken.clear()
    await queue.replay(job.id)
    await drain(queue, raise_errors=False)
    assert (work.done, await statuses(queue)) == (["refund"], ["dlq", "dlq"])


async def test_one_replay_mends_two_dead_joins(queue, broken):
    broken.update("ab")

    async def handler(job):
        await asyncio.gather(*(job.join(name, [NewJob("child", name)]) for name in "ab"))

    job = await run(queue, handler)
    broken.clear()
    await queue.replay(job.id)
    await drain(queue)
    assert await statuses(queue) == ["completed"] * 3


async def test_a_join_that_failed_may_be_made_again_with_other_children(queue, broken):
    broken.add("first")

    async def handler(job):
        for provider in ("first", "second"):
            with contextlib.suppress(ChildFailed):
                return list((await job.join("pay", [NewJob("child", provider)])).results())
        return None

    assert (await run(queue, handler)).result == ["second"]


@pytest.mark.parametrize("how", ["fail_fast", "timeout"])
async def test_a_join_that_gives_up_cancels_what_is_left_and_a_replay_brings_that_back(
    queue, work, broken, how
):
    shared = await queue.enqueue("child", "shared", dedup="k", delay=3600)

    @queue.register("t", max_attempts=2)
    async def handler(job):
        children = [NewJob("child", "parent"), NewJob("child", dedup="k")]
        children.append(NewJob("child", "last", priority=-1))
        options = {"fail_fast": True} if how == "fail_fast" else {"timeout": 3600}
        return list((await job.join("all", children, **options)).results())

    broken.update(["last"] if how == "fail_fast" else [])
    added = await queue.enqueue("t")
    await drain(queue, raise_errors=False, skip_timeouts=True)
    last = "dlq" if how == "fail_fast" else "completed"
    assert await statuses(queue) == ["pending", "dlq", "cancelled", last, "cancelled"]
    error = (await queue.get_job(added.id)).last_error
    assert error.startswith("ChildFailed" if how == "fail_fast" else "TimeoutError")

    broken.clear()
    await queue.replay(added.id)
    await queue.run_now(shared.id)
    await queue.send_event((await enqueued(queue))[-1].id, "go")
    await drain(queue)
    assert (await queue.get_job(added.id)).result == ["parent", "shared", "last"]
    assert work.done == ["first half"]


async def test_a_join_raises_only_once_its_running_children_have_stopped(queue, work):
    @queue.register("child")
    def child(job):
        until_sync(lambda: job.interrupted)
        time.sleep(0.05)
        work.do("stopped")

    @queue.register("t")
    async def handler(job):
        with pytest.raises(TimeoutError):
            await job.join("all", [NewJob("child")], timeout=0.5)
        await work.step("went on")

    added = await queue.enqueue("t")
    await queue.start_worker(concurrency=2)
    await ended(queue, added)
    assert work.done == ["stopped", "went on"]


async def test_a_child_that_another_parent_waits_for_outlasts_its_own(queue, broken):
    @queue.register("t")
    async def handler(job):
        first = NewJob("child", f"first of {job.id}", delay=60)
        shared = NewJob("child", "shared", dedup="k", after=[first])
        return list((await job.join("all", [first, shared])).results())[1]

    one, two = await queue.enqueue("t"), await queue.enqueue("t")
    await drain(queue)
    await queue.cancel(one.id)
    await drain(queue, skip_delays=True)
    assert (await queue.get_job(two.id)).result == "shared"


# Interruptions


@pytest.mark.parametrize("reason", ["cancel", "timeout"])
async def test_an_interrupted_plain_handler_keeps_its_step_and_begins_no_other(queue, work, reason):
    @queue.register("t", timeout=0.2 if reason == "timeout" else None, max_attempts=1)
    def handler(job):
        def reserve():
            if reason == "cancel":
                queue.sync.cancel(job.id)
            until_sync(lambda: job._port.interruption or work.done)
            work.do("reserve")

        try:
            job.sync.step("reserve", reserve)
            work.sync_step("charge")
        finally:
            work.sync_step("release")

    added = await queue.enqueue("t")
    await queue.start_worker()
    job = await ended(queue, added)
    assert (job.status, work.done) == ("cancelled" if reason == "cancel" else "dlq", ["reserve"])


@pytest.mark.parametrize("executor", [None, "process"])
async def test_a_worker_that_stops_by_a_deadline_begins_no_new_step(queue, tmp_path, executor):
    queue.register("t", app.two_steps, executor=executor)
    added = await queue.enqueue("t", str(tmp_path))
    await queue.start_worker()
    await until((tmp_path / "first").exists)
    await queue.stop_worker(timeout=PATIENCE)
    assert (await outcomes(queue, added), (tmp_path / "second").exists()) == (["released"], False)
    (tmp_path / "first").unlink()
    [job] = await drain(queue)
    assert (job.status, (tmp_path / "first").exists()) == ("completed", False)


@pytest.mark.parametrize("kind", ["plain", "async"])
async def test_a_handler_that_has_seen_its_interruption_has_not_finished(queue, kind):
    def plain(job):
        began.set()
        until_sync(lambda: job.interrupted)

    async def swallows(job):
        began.set()
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()

    began = threading.Event()
    queue.register("t", plain if kind == "plain" else swallows)
    added = await queue.enqueue("t")
    await queue.start_worker()
    await until(began.is_set)
    await queue.stop_worker(timeout=0)
    assert await outcomes(queue, added) == ["released"]


async def test_work_that_finishes_after_its_timeout_counts_with_a_warning(queue, caplog):
    queue.register("t", lambda job: until_sync(lambda: job._port.interruption) and "charged")
    added = await queue.enqueue("t", timeout=0.05)
    await queue.start_worker()
    assert (await ended(queue, added)).result == "charged"
    assert "but finished its work" in caplog.text


@pytest.mark.skipif(sys.version_info < (3, 12), reason="eager tasks came with Python 3.12")
async def test_a_timeout_stops_a_handler_on_an_eager_loop(url):
    asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
    async with Queue(url) as queue:

        @queue.register("t", timeout=0.05, max_attempts=1)
        async def handler(job):
            await asyncio.Event().wait()

        await queue.start_worker()
        assert (await ended(queue, await queue.enqueue("t"))).status == "dlq"


@pytest.mark.parametrize("gathered", [False, True])
async def test_a_slot_is_held_until_the_thread_that_a_handler_awaited_has_ended(queue, gathered):
    inside, most = set(), []

    def write(job):
        inside.add(job.id)
        most.append(len(inside))
        until_sync(lambda: job.interrupted)
        time.sleep(0.2)
        inside.remove(job.id)

    @queue.register("t", timeout=0.1, max_attempts=1, ordering=Ordering("file"))
    async def handler(job):
        call = asyncio.to_thread(write, job)
        await (asyncio.gather(call) if gathered else call)

    await queue.enqueue_many([NewJob("t")] * 2)
    await queue.start_worker(concurrency=2)
    assert ((await idle(queue)).dlq, most) == (2, [1, 1])


# Outages


def break_routine(sql, name, error, times):
    """Its first calls fail before they have done anything."""
    [(arguments, count)] = sql(
        "SELECT pg_get_function_identity_arguments(oid), pronargs FROM pg_proc WHERE proname = %s",
        name,
    )
    passed = ", ".join(f"${n + 1}" for n in range(count))
    sql(f"""
        CREATE SEQUENCE public.calls;
        ALTER FUNCTION towpath.{name} RENAME TO sound;
        CREATE FUNCTION towpath.{name}({arguments}) RETURNS json LANGUAGE plpgsql AS $$ BEGIN
            IF nextval('public.calls') <= {times} THEN {error}; END IF;
            RETURN towpath.sound({passed});
        END $$""")


@pytest.mark.parametrize(
    "routine",
    ["_add_children_v1", "_checkpoint_v3", "_record_v1", "_spend_v1", "_acquire_lease_v1"],
)
async def test_a_lost_connection_costs_no_attempt_in_any_call(queue, sql, work, routine):
    break_routine(sql, routine, "PERFORM pg_terminate_backend(pg_backend_pid()), pg_sleep(9)", 3)
    queue.register("child", lambda job: None)

    @queue.register("t", max_attempts=1)
    async def handler(job):
        await job.checkpoint(1)
        async with job.lease("one"), job.spend(Quota("free"), calls=1):
            await work.step("charge")
        await job.join("all", [NewJob("child")])

    added = await queue.enqueue("t")
    await queue.start_worker()
    assert ((await ended(queue, added)).status, work.done) == ("completed", ["charge"])
    assert sql("SELECT last_value > 3 FROM calls") == [(True,)]


async def test_a_payload_that_can_never_be_read_in_time_fails_its_job(queue, sql):
    break_routine(sql, "_body_v1", "RAISE query_canceled", 10**9)
    queue.register("t", lambda job: None, max_attempts=1)
    added = await queue.enqueue("t", [str(n) for n in range(100_000)])
    await queue.start_worker(lease_duration=1)
    assert "cut the call short" in (await ended(queue, added)).last_error
