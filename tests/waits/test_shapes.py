"""Ordinary Python around steps and waits: what it does, and when its run parks or stays."""

import asyncio
import collections
import contextlib
import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from towpath import NewJob, Queue, Quota, Rate, current_job
from towpath.handler import flow, rest, stays
from towpath.testing import StandInJob, drain

from tests.support import PATIENCE, ended, idle, outcomes, until, until_sync
from tests.waits.work import Declined


async def race(*calls):
    tasks = [asyncio.create_task(call) for call in calls]
    done, losers = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for loser in losers:
        loser.cancel()
    return done.pop().result()


async def one_after_another(job):
    return [await job.wait_for("a"), await job.wait_for("b")][0]


async def gathered(job):
    return (await asyncio.gather(job.wait_for("a"), job.wait_for("b"), return_exceptions=True))[0]


async def grouped(job):
    async with asyncio.TaskGroup() as group:
        first = group.create_task(race(job.wait_for("a"), job.wait_for("never")))
        group.create_task(gathered_deeply(job))
    return first.result()


async def gathered_deeply(job):
    await asyncio.gather(asyncio.gather(job.wait_for("b")), job.sleep("short", 0))


async def raced(job):
    return await race(job.wait_for("never"), job.wait_for("a"))


async def guarded(job):
    try:
        return await asyncio.wait_for(job.wait_for("a"), None)
    finally:
        await job.step("release", int)


def own_factory(loop, coroutine, **options):
    return type("Own", (asyncio.Task,), {})(coroutine, loop=loop, **options)


LOOPS = {"asyncio": None, "own factory": own_factory, "uvloop": None}
if hasattr(asyncio, "eager_task_factory"):
    LOOPS["eager"] = asyncio.eager_task_factory


@pytest.mark.parametrize("loop", LOOPS)
def test_the_usual_shapes_park_and_hold_nothing(url, loop):
    shapes, kept = [one_after_another, gathered, grouped, raced, guarded], []

    class Big:
        pass

    async def handler(job):
        kept.append(weakref.ref(big := Big()))
        return await shapes[job.payload](job), type(big).__name__

    async def main():
        asyncio.get_running_loop().set_task_factory(LOOPS[loop])
        async with Queue(url) as queue:
            queue.register("t", handler)
            added = await queue.enqueue_many(NewJob("t", n) for n in range(len(shapes)))
            await queue.start_worker()

            async def all_parked():
                return all([(await queue.get_job(each.id)).waiting_for for each in added])

            await until(all_parked)
            await until(lambda: gc.collect() + 1 and not any(ref() for ref in kept))
            for each in added:
                await queue.send_event(each.id, "b")
                await queue.send_event(each.id, "a", "A")
            return [(await ended(queue, each)).result for each in added]

    factory = pytest.importorskip("uvloop").new_event_loop if loop == "uvloop" else None
    with asyncio.Runner(loop_factory=factory) as runner:
        assert runner.run(main()) == [["A", "Big"]] * len(shapes)


async def test_nothing_after_an_open_wait_runs_whatever_catches_it(queue, work):
    @queue.register("t")
    async def handler(job):
        try:
            await asyncio.gather(job.wait_for("approval"), return_exceptions=True)
            await work.step("ship")
        finally:
            await work.step("release")

    added = await queue.enqueue("t")
    await drain(queue)
    assert work.done == []
    await queue.send_event(added.id, "approval")
    await drain(queue)
    assert work.done == ["ship", "release"]


async def test_the_event_that_came_first_wins_in_every_run(queue, work):
    @queue.register("t")
    async def handler(job):
        winner = await race(job.wait_for("approve"), job.wait_for("reject"))
        await work.step(winner)
        await job.wait_for("end")

    early, late = await queue.enqueue("t"), await queue.enqueue("t")
    for added in (early, late):
        for name in ("reject", "approve"):
            await queue.send_event(added.id, name, name)
        await drain(queue)
        await queue.send_event(added.id, "end")
    await drain(queue)
    assert (work.done, (await queue.stats()).completed) == (["reject", "reject"], 2)


async def test_a_race_is_not_decided_by_how_long_the_jobs_own_calls_take(queue, work):
    async def first(job):
        await job.progress("on its way")
        return await work.step("first")

    @queue.register("t")
    async def handler(job):
        async def slow():
            await until(winner.done)

        other = asyncio.create_task(job.step("second", slow))
        winner = asyncio.create_task(first(job))
        done, _ = await asyncio.wait([other, winner], return_when=asyncio.FIRST_COMPLETED)
        await work.step("first won" if winner in done else "second won")
        await other
        await job.sleep("again", 60)

    await queue.enqueue("t")
    await drain(queue, skip_delays=True)
    assert work.done == ["first", "first won"]


async def test_a_time_that_has_passed_ends_a_wait_at_once_but_an_event_that_is_there_wins(queue):
    @queue.register("t")
    async def handler(job):
        left = job.enqueued_at - datetime.now(UTC) + timedelta(hours=1 - 2 * job.deferrals)
        await job.sleep("until", left)
        with pytest.raises(TimeoutError):
            await job.wait_for("absent", timeout=-5)
        return await job.wait_for("there", timeout=job.enqueued_at - timedelta(days=1))

    await queue.send_event((await queue.enqueue("t")).id, "there", 1)
    [job] = await drain(queue, skip_delays=True)
    assert (job.result, job.deferrals) == (1, 1)


async def test_a_wait_that_timed_out_may_be_made_again_and_hears_an_event_sent_between(queue, work):
    @queue.register("t")
    async def handler(job):
        for n in range(3):
            with contextlib.suppress(TimeoutError):
                return await job.wait_for("approval", timeout=3600)
            await work.step(f"remind {n}")
            await job.wait_for(f"day {n}")
        return None

    added = await queue.enqueue("t")
    await queue.send_event(added.id, "day 0")
    await drain(queue, skip_timeouts=True)
    assert not await queue.send_event(added.id, "approval", "yes")
    await queue.send_event(added.id, "day 1")
    [job] = await drain(queue)
    assert (job.result, work.done) == ("yes", ["remind 0", "remind 1"])


async def test_a_wait_begun_early_lets_the_handler_send_and_then_parks(queue, work, waits):
    @queue.register("t")
    async def handler(job):
        reply = asyncio.create_task(job.wait_for("reply"))
        await asyncio.sleep(0.1)
        await work.step("send")
        return await reply

    added = await queue.enqueue("t")
    await queue.start_worker()
    await waits(added, "reply")
    assert work.done == ["send"]


async def two_joins_under_a_semaphore(job):
    semaphore = asyncio.Semaphore()

    async def one(name):
        async with semaphore:
            return (await job.join(name, [NewJob("child")])).completed

    return sum(await asyncio.gather(one("a"), one("b")))


async def a_join_beside_a_ticker(job):
    async def tick():
        while True:
            await job.progress("still here")
            await asyncio.sleep(0.01)

    return 2 * (await race(job.join("a", [NewJob("child")]), tick())).completed


async def a_join_in_a_timeout(job):
    async with asyncio.timeout(PATIENCE):
        return (await job.join("a", [NewJob("child")] * 2)).completed


async def a_join_in_a_step(job):
    async def inner():
        return (await job.join("a", [NewJob("child")] * 2)).completed

    return await job.step("outer", inner)


STAYERS = [
    two_joins_under_a_semaphore,
    a_join_beside_a_ticker,
    a_join_in_a_timeout,
    a_join_in_a_step,
]


@pytest.mark.parametrize("handler", STAYERS)
@pytest.mark.parametrize("road", ["worker", "drain", "burst"])
async def test_a_run_that_stays_lets_its_children_have_its_slot(queue, monkeypatch, handler, road):
    monkeypatch.setattr(rest, "_BUSY_GRACE", 0.05)
    queue.register("t", handler)
    queue.register("child", lambda job: None)
    added = await queue.enqueue("t")
    if road == "worker":
        await queue.start_worker(concurrency=1, polling_interval=3600)
    else:
        await (drain(queue) if road == "drain" else queue.run_worker(burst=True))
    assert (await ended(queue, added)).result == 2


@pytest.mark.parametrize("shortage", ["cap", "stays"])
async def test_a_run_parks_after_all_where_staying_would_starve_its_children(
    queue, monkeypatch, shortage
):
    if shortage == "cap":
        await queue.set_queue("default", global_concurrency=1)
    else:
        monkeypatch.setattr(stays, "MOST", 2)
    queue.register("t", two_joins_under_a_semaphore)
    queue.register("child", lambda job: None)
    await queue.enqueue_many([NewJob("t")] * 6)
    await queue.start_worker(concurrency=1)
    assert (await idle(queue)).completed == 18


@contextlib.asynccontextmanager
async def deadline(seconds):
    async with contextlib.AsyncExitStack() as stack:
        yield await stack.enter_async_context(asyncio.timeout(seconds))


async def in_helper(job):
    async with deadline(3600):
        return await job.wait_for("go")


async def in_wait_for(job):
    return await asyncio.wait_for(job.wait_for("go"), 3600)


async def in_wait(job):
    done, _ = await asyncio.wait([asyncio.create_task(job.wait_for("go"))], timeout=3600)
    return done.pop().result()


@pytest.mark.parametrize("handler", [in_helper, in_wait_for, in_wait])
async def test_a_pending_timer_keeps_a_run_in_place_with_its_clock_stopped(queue, handler):
    async def explained():
        return "because an asyncio timeout is pending" in await queue.explain(added.id)

    queue.register("t", handler, timeout=1)
    queue.register("slow", lambda job: time.sleep(1.1))
    added = await queue.enqueue("t")
    await queue.start_worker(concurrency=1, polling_interval=3600)
    await until(explained)
    assert "where it waits for the event 'go'" in await queue.explain(added.id)
    await ended(queue, await queue.enqueue("slow"))
    await queue.send_event(added.id, "go", 1)
    assert (await ended(queue, added)).result == 1
    assert await outcomes(queue, added) == ["completed"]


async def test_runs_that_come_back_from_staying_keep_to_the_workers_slots(queue, sql):
    inside, most = set(), []

    async def busy():
        inside.add(current_job().id)
        await asyncio.sleep(0.01)
        most.append(len(inside))
        inside.remove(current_job().id)

    @queue.register("t")
    async def handler(job):
        await in_helper(job)
        await job.step("busy", busy)

    added = await queue.enqueue_many([NewJob("t")] * 20)
    await queue.start_worker(concurrency=2)
    await until(lambda: len(sql("SELECT FROM towpath.wait WHERE stays IS NOT NULL")) == 20)
    sql("SELECT towpath.send_event(id, 'go') FROM unnest(%s) id", [each.id for each in added])
    assert ((await idle(queue)).completed, max(most)) == (20, 2)


async def test_a_stopping_worker_hands_back_a_run_that_stays(queue, sql):
    queue.register("t", in_helper)
    added = await queue.enqueue("t")
    await queue.start_worker()
    await until(lambda: sql("SELECT FROM towpath.wait WHERE stays IS NOT NULL"))
    await queue.stop_worker()
    assert await outcomes(queue, added) == ["released"]


async def test_a_task_that_never_calls_the_job_outlasts_a_parking(
    queue, monkeypatch, caplog, waits
):
    monkeypatch.setattr(rest, "GRACE", 0.05)
    pool = []

    async def keep_connections():
        await asyncio.sleep(3600)

    @queue.register("t")
    async def handler(job):
        pool.append(asyncio.create_task(keep_connections()))
        await job.wait_for("go")

    added = await queue.enqueue("t")
    await queue.start_worker()
    await waits(added)
    assert "keep_connections() has not ended" in caplog.text
    assert pool[0].cancel()


async def test_steps_under_a_semaphore_get_through_a_full_quota_and_pay_once(queue, work):
    quota, semaphore = Quota("llm", requests=Rate(8, per=0.2)), asyncio.Semaphore(4)

    @queue.register("t")
    async def handler(job):
        async def call(n):
            async with semaphore, job.spend(quota, requests=1):
                await work.step(f"{job.id} call {n}")

        await asyncio.gather(*map(call, range(20)))

    added = await queue.enqueue_many([NewJob("t")] * 2)
    await queue.start_worker(concurrency=1)
    spent = [(await ended(queue, each)).spent for each in added]
    assert (spent, len(work.done)) == ([{"llm": {"requests": 20}}] * 2, 40)


async def test_a_spend_around_a_stored_step_is_booked_again_only_if_a_step_in_it_runs(queue, work):
    @queue.register("t")
    async def handler(job):
        for n in range(10):
            async with job.spend(Quota("llm"), requests=1, tokens=9) as spending:
                await work.step(f"call {n}", fails=n == 3)
                spending.settle(tokens=2)
            await job.sleep(f"rest {n}", 60)

    await queue.enqueue("t")
    [job] = await drain(queue, skip_delays=True, raise_errors=False)
    assert job.spent == {"llm": {"requests": 11, "tokens": 29}}


@pytest.mark.parametrize(
    "wait", [lambda j: j.sleep("x", 1), lambda j: j.wait_for("x"), lambda j: j.join("x", [])]
)
async def test_a_wait_inside_a_lease_is_refused_whatever_is_caught(queue, work, wait):
    @queue.register("t")
    async def handler(job):
        with contextlib.suppress(BaseException):
            async with job.lease("account"):
                await wait(job)
        await work.step("write")

    await queue.enqueue("t")
    [job] = await drain(queue, raise_errors=False)
    assert (job.status, work.done) == ("dlq", [])
    assert "is inside the lease 'account'" in job.last_error
    assert "strict lane" in job.last_error


async def test_a_run_does_not_park_out_of_a_lease_to_wait_for_a_quota(queue):
    quota, balance = Quota("api", requests=Rate(1, per=0.1)), [0]

    @queue.register("t")
    async def handler(job):
        async with job.lease("account"):
            before = await job.step("read", lambda: balance[0])
            async with job.spend(quota, requests=1):
                await job.step("write", balance.__setitem__, 0, before + 1)

    await queue.enqueue_many([NewJob("t")] * 4)
    await queue.start_worker(concurrency=4)
    await idle(queue)
    assert balance == [4]


async def test_leases_taken_in_opposite_orders_inside_steps_do_not_deadlock(queue):
    both = asyncio.Barrier(2)

    @queue.register("t")
    async def handler(job):
        async def transfer():
            async with job.lease(job.payload[0]):
                if not job.deferrals:
                    await both.wait()
                async with job.lease(job.payload[1]):
                    pass

        await job.step("transfer", transfer)

    await queue.enqueue_many([NewJob("t", "ab"), NewJob("t", "ba")])
    await queue.start_worker(concurrency=2)
    assert (await idle(queue)).completed == 2


async def test_a_call_that_is_not_cancelled_again_is_refused(queue, work, monkeypatch):
    monkeypatch.setattr(flow, "GRACE", 0.05)

    @queue.register("t")
    async def handler(job):
        try:
            async with asyncio.timeout(None if job.deferrals else 0.01):
                await job.step("card", asyncio.Event().wait)
        except TimeoutError:
            await work.step("invoice")
        await job.sleep("later", 60)

    await queue.enqueue("t")
    [job] = await drain(queue, skip_delays=True, raise_errors=False)
    assert (job.status, work.done) == ("dlq", ["invoice"])
    assert "cancelled the step 'card' and went on" in job.last_error


async def test_a_call_that_an_earlier_run_had_answered_cannot_be_cancelled(queue, work):
    @queue.register("t")
    async def handler(job):
        try:
            async with asyncio.timeout(0 if job.deferrals else None):
                await work.step("card")
        except TimeoutError:
            await work.step("invoice")
        await job.sleep("later", 60)

    await queue.enqueue("t")
    [job] = await drain(queue, skip_delays=True)
    assert (job.status, work.done) == ("completed", ["card"])


# Plain handlers


def test_a_plain_handler_starts_nothing_once_it_has_parked(queue, work):
    @queue.register("t")
    def handler(job):
        with contextlib.suppress(BaseException):
            job.sync.wait_for("approval")
        work.sync_step("ship")

    added = queue.sync.enqueue("t")
    assert (drain.sync(queue)[0].status, work.done) == ("pending", [])
    queue.sync.send_event(added.id, "approval")
    assert (drain.sync(queue)[0].status, work.done) == ("completed", ["ship"])


def test_a_plain_handler_waits_for_the_reply_to_a_step_in_its_pool(queue):
    has_begun = threading.Event()

    @queue.register("t")
    def handler(job):
        def ask():
            has_begun.set()
            until_sync(lambda: job._flow.waits)
            queue.sync.send_event(job.id, "reply", 5)

        with ThreadPoolExecutor() as pool:
            pool.submit(job.sync.step, "ask", ask)
            has_begun.wait(PATIENCE)
            return job.sync.wait_for("reply")

    added = queue.sync.enqueue("t")
    queue.sync.start_worker()
    assert queue.sync.wait(added.id, timeout=PATIENCE).result == 5


@pytest.mark.parametrize("begins", ["while it unwinds", "after it is handed in"])
def test_a_step_that_a_pool_begins_after_the_parking_is_refused(queue, begins):
    pool = ThreadPoolExecutor(1)

    @queue.register("t")
    def handler(job):
        if begins == "while it unwinds":
            pool.submit(until_sync, lambda: job._port.closing)
        else:
            pool.submit(until_sync, lambda: job._port.fate)
        asked = pool.submit(job.sync.step, "ask", int)
        try:
            job.sync.wait_for("reply")
        finally:
            if begins == "while it unwinds":
                asked.exception()

    added = queue.sync.enqueue("t")
    queue.sync.start_worker()
    assert "began the step 'ask' after" in queue.sync.wait(added.id, timeout=PATIENCE).last_error
    pool.shutdown()


def test_one_of_a_pools_steps_is_retried_and_the_job_then_parks(queue, work):
    @queue.register("t")
    def handler(job):
        def one(n):
            job.sync.step(f"step {n}", work.do, f"step {n}", n == 6)

        with ThreadPoolExecutor(4) as pool:
            futures = [pool.submit(one, n) for n in range(20)]
        for each in futures:
            each.result()
        job.sync.wait_for("go")

    queue.sync.enqueue("t")
    [job] = drain.sync(queue, raise_errors=False)
    assert (job.waiting_for, len(work.done)) == ('the event "go"', 20)


def test_a_plain_handler_may_wait_on_an_event_loop_of_its_own(queue):
    queue.register("t", lambda job: asyncio.run(raced(job)))
    added = queue.sync.enqueue("t")
    assert drain.sync(queue)[0].status == "pending"
    queue.sync.send_event(added.id, "a", 1)
    assert drain.sync(queue)[0].result == 1


# Stand-in jobs


@pytest.mark.parametrize("handler", [one_after_another, gathered, grouped, raced, guarded])
async def test_a_stand_in_parks_and_goes_on_as_a_real_job_does(handler):
    with StandInJob() as job:
        await handler(job)
        pytest.fail("it went on")
    assert (job.steps, asyncio.current_task().cancelling()) == ({}, 0)
    assert job.waiting_for
    with StandInJob(events={"b": 2, "a": 1}) as job:
        value = await handler(job)
    assert value == 1


async def test_a_stand_in_can_be_given_a_stored_failure():
    calls = collections.Counter()
    with StandInJob(steps={"card": Declined("no funds")}) as job:
        with pytest.raises(Declined, match="no funds"):
            await job.step("card", calls.update, "a")
        await job.step("card", calls.update, "b")
    assert calls == {"b": 1}
