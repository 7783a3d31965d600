"""Quotas and leases beside lanes, steps, batches and each other, with real workers."""

import asyncio
import collections
import gc

import pytest

from towpath import (
    Dedup,
    InvalidInput,
    NewJob,
    Ordering,
    Queue,
    Quota,
    QuotaExhausted,
    Rate,
    TowpathError,
    current_batch,
)
from towpath.handler import lines
from towpath.testing import StandInJob, drain, enqueued

from tests.quotas import app
from tests.quotas.test_spend import HOURLY, lined_up, quota
from tests.support import ended, idle, outcomes, reaches, until

LLM = Quota("llm", requests=Rate(10, per=3600), tokens=Rate(1000, per=3600))
BUDGET = Quota("budget", max_wait=0, cents=Rate(100, per=30 * 86400))


@pytest.mark.parametrize("executor", [None, "process"])
@pytest.mark.parametrize("handler", [app.many_calls, app.plain_many_calls])
async def test_a_run_with_many_spends_pays_for_each_once(queue, handler, executor):
    queue.register("t", handler, executor=executor)
    added = await queue.enqueue_many([NewJob("t", 50), *[NewJob("t", 2)] * 12])
    await queue.start_worker(concurrency=3, polling_interval=3600)
    await idle(queue)
    assert (await quota(queue, "quick")).spent == {"calls": 74}
    assert (await ended(queue, added[0])).spent == {"quick": {"calls": 50}}


async def test_a_run_that_cannot_park_keeps_its_slot_and_then_fails(queue, monkeypatch):
    @queue.register("t", max_attempts=1)
    async def twice(job):
        for _ in range(2):
            async with job.spend(HOURLY, tokens=60):
                pass

    queue.register("other", lambda job: None)
    added, other = await queue.enqueue_many([NewJob("t"), NewJob("other")])
    await queue.start_worker()

    async def stays():
        return "would pay again" in await queue.explain(added.id)

    await until(stays)
    assert (await queue.get_job(other.id)).status == "pending"
    monkeypatch.setattr(lines, "LONGEST_STAY", 0)
    job = await ended(queue, added)
    assert (job.status, job.spent) == ("dlq", {"hourly": {"tokens": 60}})
    assert "Make each call a step" in job.last_error
    await lined_up(queue, "hourly", 0)


@pytest.mark.parametrize("cover", ["step", "checkpoint"])
async def test_a_run_whose_spends_are_covered_parks(queue, cover):
    @queue.register("t")
    async def twice(job):
        for n in range(job.cursor or 0, 2):
            async with job.spend(HOURLY, tokens=60):
                await (job.step(f"call-{n}", int) if cover == "step" else job.checkpoint(n + 1))

    await queue.enqueue("t")
    [job] = await drain(queue)
    assert (job.status, job.waiting_for) == ("pending", 'the quota "hourly"')
    [job] = await drain(queue, skip_delays=True)
    assert (job.status, job.spent) == ("completed", {"hourly": {"tokens": 120}})


async def test_leases_taken_in_opposite_orders_after_a_spend_do_not_deadlock(queue):
    @queue.register("t")
    async def both(job):
        async with job.spend(Quota("free"), calls=1), job.lease(job.payload[0]):
            await asyncio.sleep(0.01)
            async with job.lease(job.payload[1]):
                pass

    await queue.enqueue_many([NewJob("t", "ab"), NewJob("t", "ba")] * 3)
    await queue.start_worker(concurrency=6)
    assert (await idle(queue)).completed == 6


@pytest.mark.parametrize("outer", ["lease", "quota"])
async def test_a_job_that_needs_two_busy_lines_gets_through_both(queue, outer):
    busy, is_done = Quota("a", calls=Rate(2, per=0.05)), asyncio.Event()

    def first(job):
        return job.lease("a") if outer == "lease" else job.spend(busy, calls=1)

    @queue.register("crowd")
    async def crowd(job):
        async with first(job) if job.payload else job.lease("b"):
            await asyncio.sleep(0.01)
        if not is_done.is_set():
            await queue.enqueue("crowd", job.payload)

    @queue.register("both")
    async def both(job):
        async with first(job), job.lease("b"):
            is_done.set()

    await queue.enqueue_many([NewJob("crowd", n % 2) for n in range(12)])
    await queue.start_worker(concurrency=15)
    await until(lambda: queue.count_jobs(status="completed"))
    assert (await ended(queue, await queue.enqueue("both"))).deferrals <= 8


async def test_a_run_that_stays_is_not_stuck_behind_a_parked_job_that_needs_its_slot(queue):
    @queue.register("t")
    async def handler(job):
        async with asyncio.timeout(job.payload), job.spend(HOURLY, tokens=10):
            pass

    async with queue.spend(HOURLY, tokens=100):
        lane = Ordering("one", strict=False)
        await queue.enqueue_many([NewJob("t", n, ordering=lane) for n in (None, 3600)])
        await queue.start_worker(concurrency=2)
        await lined_up(queue, "hourly", 2)
    await queue.set_quota("hourly", tokens=Rate(120, per=3600))
    assert (await idle(queue)).completed == 2


async def test_a_wait_that_the_handler_cancels_leaves_the_line(queue):
    @queue.register("t")
    async def handler(job):
        async def ask():
            async with job.spend(HOURLY, tokens=100):
                pass

        asking = asyncio.create_task(ask())
        await lined_up(queue, "hourly", 1)
        asking.cancel()
        await asyncio.wait([asking])
        return (await quota(queue, "hourly")).waiting

    async with queue.spend(HOURLY, tokens=1):
        await queue.start_worker()
        assert (await ended(queue, await queue.enqueue("t"))).result == 0


@pytest.mark.parametrize("skip_delays", [False, True])
async def test_a_spent_budget_raises_at_once_and_the_handler_may_catch_it(queue, skip_delays):
    @queue.register("t")
    async def handler(job):
        try:
            async with job.spend([BUDGET, HOURLY], cents=60, tokens=1):
                return "paid"
        except QuotaExhausted as error:
            return round(error.retry_after / 86400)

    await queue.enqueue_many([NewJob("t")] * 2)
    jobs = await drain(queue, skip_delays=skip_delays)
    assert [(job.result, job.deferrals) for job in jobs] == [("paid", 0), (30, 0)]
    assert (await quota(queue, "hourly")).spent == {"cents": 60, "tokens": 1}


async def test_a_refusal_that_the_handler_acted_on_is_met_again_and_any_other_is_not(queue):
    ran = []

    @queue.register("t")
    async def handler(job):
        try:
            async with job.spend(BUDGET, cents=60):
                await job.step("dear", ran.append, "dear")
        except QuotaExhausted:
            if job.payload == "raises":
                raise
            await job.step("cheap", ran.append, "cheap")
        await job.sleep("rest", 3600)

    async with queue.spend(BUDGET, cents=100):
        await queue.enqueue_many([NewJob("t"), NewJob("t", "raises", max_attempts=1)])
    _, dead = await drain(queue, raise_errors=False)
    await queue.set_quota("budget", cents=Rate(1000, per=3600))
    await queue.replay(dead.id)
    await drain(queue, skip_delays=True)
    assert ran == ["cheap", "dear"]


async def test_max_wait_ends_a_wait_that_others_have_made_too_long(queue):
    brief = Quota("hourly", max_wait=0.3, **HOURLY.rates)

    @queue.register("t")
    async def handler(job):
        async with job.spend(brief if job.payload < 10 else HOURLY, tokens=job.payload):
            pass

    async with queue.spend(HOURLY, tokens=10):
        await queue.enqueue("t", 100, priority=1)
    added = await queue.enqueue("t", 1, max_attempts=1)
    await queue.start_worker()
    job = await ended(queue, added)
    assert job.last_error.startswith("QuotaExhausted")
    assert (job.ended_at - job.enqueued_at).total_seconds() >= 0.3
    await lined_up(queue, "hourly", 1)


async def misspelt(job):
    async with job.spend(LLM, request=1, token=5000):
        pass


async def misspelt_beside_a_right_one(job):
    async with job.spend(LLM, requests=1, Tokens=5000):
        pass


async def misspelt_in_settle(job):
    async with job.spend(LLM, requests=1) as spending:
        spending.settle(tokesn=1)


async def no_amount(job):
    try:
        async with job.spend(LLM):
            pass
    except Exception:
        return


async def no_block(job):
    job.spend(LLM, requests=1)


def no_block_for_a_lease(job):
    job.sync.lease("gpu")


@pytest.mark.parametrize(
    ("handler", "words"),
    [
        (misspelt, "'request' has no limit, but 'requests' has"),
        (misspelt_beside_a_right_one, "'Tokens' has no limit"),
        (misspelt_in_settle, "'tokesn' has no limit"),
        (no_amount, "Give an amount of requests or tokens"),
        (no_block, "never entered"),
        (no_block_for_a_lease, r"lease('gpu') and never entered"),
    ],
)
async def test_a_slip_is_refused(queue, handler, words):
    queue.register("t", handler)
    await queue.enqueue("t")
    [job] = await drain(queue, raise_errors=False)
    assert (job.status, job.attempts) == ("dlq", 1)
    assert words in job.last_error


async def test_slips_outside_a_job_and_names_that_are_alike_on_purpose(queue, caplog):
    alike = Quota("alike", rpm=Rate(9, 60), input_tokens=Rate(9, 60), tier1_calls=Rate(9, 60))
    async with queue.spend(alike, rpm=1, tpm=1, output_tokens=1, tokens=1, tier2_calls=1):
        pass
    with pytest.raises(InvalidInput, match="'input_token' has no limit"):
        await queue.set_quota("alike", input_token=Rate(5, 60))
    with pytest.raises(InvalidInput, match="at most 100 quotas"):
        queue.spend([Quota(str(n)) for n in range(30_000)], calls=1)
    queue.spend(alike, rpm=1)
    queue.lease("gpu")
    gc.collect()
    assert caplog.text.count("was called but never entered") == 2


async def test_a_stand_in_follows_the_same_rules():
    with pytest.raises(InvalidInput, match="never entered"), StandInJob() as job:
        await no_block(job)
    with pytest.raises(QuotaExhausted), StandInJob(held=["budget"]) as job:
        await job.spend(BUDGET, cents=1).__aenter__()

    async def twice():
        with StandInJob(held=["hourly"]) as job:
            async with job.spend(LLM, requests=1), job.spend(HOURLY, tokens=1):
                pass

    with pytest.raises(TowpathError, match="Make each call a step"):
        await twice()


@pytest.mark.parametrize("kind", ["lease", "quota"])
async def test_a_batch_waits_in_line_as_one_and_stays_whole(queue, kind):
    sizes = []
    one = Quota("one", calls=Rate(1, per=0.05))

    @queue.batch_task(size=8, wait=3600)
    async def embed(items: list[int]) -> None:
        batch = current_batch()
        async with batch.lease("gpu") if kind == "lease" else batch.spend(one, calls=1):
            sizes.append(len(items))
            await asyncio.sleep(0.02)

    await queue.enqueue_many(embed.job(n) for n in range(48))
    await queue.start_worker(concurrency=32)
    await idle(queue)
    assert sizes == [8] * 6


@pytest.mark.parametrize("has_key", [True, False])
@pytest.mark.parametrize("kind", ["async", "plain", "process", "drain"])
async def test_a_batch_never_runs_as_another_tenant(queue, kind, has_key):
    queue.around_run(app.as_tenant if kind in ("plain", "process") else app.as_tenant_async)
    task = queue.batch_task(
        size=2,
        key=(lambda item: item[0]) if has_key else None,
        executor="process" if kind == "process" else None,
    )(app.whose if kind in ("plain", "process") else app.whose_async)
    items = ["a1", "b1", "a2", "b2"]
    await queue.enqueue_many(task.job(item) for item in items)
    await (drain(queue) if kind == "drain" else queue.start_worker(concurrency=4))
    await idle(queue)
    wanted = [[item[0]] * 2 if has_key else [None, None] for item in items]
    assert [job.result for job in await enqueued(queue)] == wanted


async def test_explain_names_the_line_and_the_place(queue):
    @queue.register("t")
    async def handler(job):
        async with job.spend(HOURLY, tokens=60):
            pass

    flood = await queue.enqueue_many([NewJob("t", ordering=Ordering("a", strict=False))] * 6)
    other = await queue.enqueue("t", ordering=Ordering("b"), delay=0.001)
    await drain(queue)
    await lined_up(queue, "hourly", 6)
    assert "behind 5 jobs for the quota 'hourly'" in await queue.explain(flood[-1].id)
    place = await queue.explain(other.id)
    assert "behind 1 job for" in place or "first in line for" in place
    lanes = (await quota(queue, "hourly")).lanes
    assert collections.Counter({lane.key: lane.waiting for lane in lanes}).total() == 6


async def test_a_job_that_is_cancelled_while_its_batch_gathers_ends(queue):
    @queue.batch_task(size=5, wait=3600)
    async def embed(items: list[int]):
        raise AssertionError

    await queue.start_worker(concurrency=5)
    await reaches(queue, (added := await embed.enqueue(1)).id, "processing")
    await queue.cancel(added.id)
    assert (await ended(queue, added)).status == "cancelled"


async def test_cancelling_the_job_that_stays_in_line_for_its_batch_frees_the_others(queue):
    once = Quota("once", calls=Rate(1, per=3600))

    @queue.batch_task(size=2, wait=3600)
    async def embed(items: list[int]):
        for _ in range(2):
            async with current_batch().spend(once, calls=1):
                pass

    first, second = await queue.enqueue_many([embed.job(1), embed.job(2)])
    await queue.start_worker(concurrency=2)
    await lined_up(queue, "once", 2)
    await queue.cancel(first.id)
    assert (await ended(queue, first)).status == "cancelled"

    async def is_handed_back():
        return "released" in await outcomes(queue, second)

    await until(is_handed_back)
    await queue.cancel(second.id)
    await idle(queue)


@pytest.mark.parametrize("shape", ["no steps", "under a lease", "under a timeout", "in one step"])
async def test_many_calls_at_once_get_through_in_a_run_that_cannot_park(queue, shape):
    quick, calls = Quota("quick", calls=Rate(5, per=0.05)), []

    @queue.register("t", max_attempts=1)
    async def handler(job):
        async def one(n):
            async with job.spend(quick, calls=1):
                await (call(n) if " step" in shape else job.step(f"call-{n}", call, n))

        async def call(n):
            await asyncio.sleep(0.005)
            calls.append(n)

        async def all_of_them():
            await asyncio.gather(*map(one, range(20)))

        async with job.lease("doc") if shape == "under a lease" else asyncio.timeout(600):
            await (job.step("all", all_of_them) if shape == "in one step" else all_of_them())

    added = await queue.enqueue("t")
    await queue.start_worker(polling_interval=3600)
    assert (await ended(queue, added)).status == "completed"
    assert sorted(calls) == list(range(20))


async def test_a_queue_whose_worker_is_busy_holds_up_another_only_once(queue, url, sql):
    async def handler(job):
        async with job.lease("gpu"):
            pass

    async def long(job):
        await asyncio.Event().wait()

    queue.register("t", handler)
    queue.register("long", long)
    async with queue.lease("gpu"):
        await queue.enqueue_many(NewJob("t", queue="a", ordering=Ordering(k)) for k in "abcdefgh")
        await drain(queue)
        blocker = await queue.enqueue("long", queue="a", priority=9)
        await queue.start_worker(queues=["a"])
        await reaches(queue, blocker.id, "processing")
    async with Queue(url) as other:
        other.register("t", handler)
        await other.enqueue_many([NewJob("t", queue="b")] * 20)
        await other.start_worker(concurrency=5, queues=["b"])
        await idle(other, "b")
        assert sql("SELECT stalled ? 'a' FROM towpath.line_state WHERE name = 'gpu'") == [(True,)]
        await queue.cancel(blocker.id)
        await idle(queue, "a")


@pytest.mark.parametrize("wait", ["event", "sleep"])
async def test_drain_does_not_spin_on_a_job_behind_a_parked_one(queue, wait):
    @queue.register("t")
    async def handler(job):
        if job.payload == 1:
            await (job.wait_for("go") if wait == "event" else job.sleep("rest", 30 * 86400))

    for payload in (1, 2):
        await queue.enqueue("t", payload, dedup=Dedup("k", "debounce", window=0.01))
        if payload == 1:
            await queue.run_now((await enqueued(queue))[0].id)
        await drain(queue, skip_delays=payload == 2)
    assert (await queue.stats()).completed == (0 if wait == "event" else 2)


async def test_a_thread_that_has_paid_for_a_call_is_not_between_steps(queue):
    calls = []

    @queue.register("t", on_crash="dlq")
    def handler(job):
        for n in range(2):
            with job.spend(HOURLY, tokens=60):
                calls.append(n)

    added = await queue.enqueue("t")
    await queue.start_worker()
    await lined_up(queue, HOURLY.name, 1)
    await queue.stop_worker(timeout=0)
    assert ((await ended(queue, added)).status, calls) == ("dlq", [0])


@pytest.mark.parametrize(("unit", "limited"), [("query", "queries"), ("search", "searches")])
async def test_any_plural_is_a_slip(queue, unit, limited):
    both = Quota("q", requests=Rate(1, 1), **{limited: Rate(1, 1)})
    with pytest.raises(InvalidInput, match=f"but {limited!r} has"):
        queue.spend(both, requests=1, **{unit: 1})
