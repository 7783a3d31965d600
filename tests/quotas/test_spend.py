import asyncio
import math
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest

from towpath import InvalidInput, NewJob, Queue, Quota, QuotaExhausted, Rate
from towpath.testing import StandInJob, drain, enqueued

from tests.quotas import app
from tests.support import ended, idle, until

HOURLY = Quota("hourly", tokens=Rate(100, per=3600))


@pytest.fixture
def granted(queue):
    """A job of type "t" spends its payload's tokens of HOURLY, and is then listed."""
    granted = []

    @queue.register("t")
    async def handler(job):
        async with job.spend(HOURLY, tokens=job.payload):
            granted.append(job.payload)

    return granted


async def quota(queue, name):
    return next(each for each in await queue.get_quotas() if each.name == name)


async def lined_up(queue, name, count):
    async def look():
        return any(each.name == name and each.waiting == count for each in await queue.get_quotas())

    await until(look)


@pytest.mark.parametrize(
    ("handler", "executor"),
    [(app.ask, None), (app.plain_ask, None), (app.ask, "process"), (app.plain_ask, "process")],
)
async def test_every_kind_of_handler_spends_settles_and_waits(queue, handler, executor):
    queue.register("t", handler, executor=executor)
    first, second, third = await queue.enqueue_many([NewJob("t", n) for n in (7, 30, 1)])
    await queue.start_worker(concurrency=1)
    assert (await ended(queue, second)).spent == {
        "llm": {"requests": 1, "tokens": 30, "cents": 0.1}
    }
    await lined_up(queue, "llm", 1)
    info = await quota(queue, "llm")
    assert (info.used, info.limits) == ({"requests": 2, "tokens": 37}, app.LLM.rates)
    assert (info.waiters, info.spent) == ([third.id], {**info.used, "cents": 0.2})
    await queue.set_quota("llm", requests=Rate(3, per=3600))
    job = await ended(queue, third)
    # A spend inside a step is waited for in place, so that the step is not cut off.
    assert (job.attempts, job.deferrals) == (1, 1 if handler is app.ask else 0)
    assert (await queue.get_job(first.id)).spent["llm"]["tokens"] == 7


async def test_a_job_is_deferred_to_about_when_it_will_fit_and_spends_no_attempt(queue, granted):
    await queue.enqueue_many([NewJob("t", 50)] * 5)
    *_, head, second, third = await drain(queue)
    assert (head.status, head.attempts, head.spent) == ("pending", 0, {})
    assert head.waiting_for == 'the quota "hourly"'
    hours = [(job.due_at - datetime.now(UTC)) / timedelta(hours=1) for job in (head, second, third)]
    assert hours == pytest.approx([1, 1.5, 2], abs=0.1)
    await drain(queue, skip_delays=True)
    assert granted == [50] * 5


async def test_small_requests_do_not_starve_a_large_one_and_a_cancelled_waiter_blocks_nobody(
    queue, granted
):
    added = await queue.enqueue_many([NewJob("t", n) for n in (60, 100, 50, 10, 11)])
    await drain(queue)
    assert (granted, (await quota(queue, "hourly")).waiting) == ([60], 4)
    await queue.cancel(added[1].id)
    await queue.purge(added[2].id)
    await queue.start_worker(concurrency=1)
    await ended(queue, added[4])
    assert granted == [60, 10, 11]


async def test_settling_down_makes_room_and_settling_up_takes_it(queue, granted):
    await queue.start_worker()
    async with queue.spend(HOURLY, tokens=90) as spending:
        added = await queue.enqueue("t", 50)
        await lined_up(queue, "hourly", 1)
        spending.settle(tokens=20)
        await ended(queue, added)
        spending.settle(tokens=Decimal("70.5"))
    assert (await quota(queue, "hourly")).used == {"tokens": 120.5}
    with pytest.raises(QuotaExhausted, match="'hourly' has no room") as refusal:
        async with queue.spend(HOURLY, tokens=0):
            pass
    assert refusal.value.retry_after == pytest.approx(3600, abs=60)


def test_a_list_of_quotas_grants_all_or_none(queue):
    tenant = Quota("tenant", tokens=Rate(10, per=60))
    with queue.sync.spend([HOURLY, tenant], tokens=8):
        pass
    with (
        pytest.raises(QuotaExhausted, match="'tenant'"),
        queue.sync.spend([HOURLY, tenant], tokens=8),
    ):
        pass
    assert [each.used for each in queue.sync.get_quotas()] == [{"tokens": 8}] * 2


async def test_a_job_that_waits_for_one_quota_does_not_hold_up_another(queue, granted):
    tenant = Quota("tenant", requests=Rate(1, per=86400))

    @queue.register("both")
    async def both(job):
        async with job.spend([HOURLY, tenant], tokens=1, requests=1):
            granted.append("both")

    await queue.enqueue_many([NewJob("both"), NewJob("both"), NewJob("t", 5)])
    await drain(queue)
    assert granted == ["both", 5]


async def test_a_cool_down_holds_for_everyone_and_then_the_line_moves(queue, granted):
    @queue.register("meets a 429")
    async def handler(job):
        async with job.spend(HOURLY, tokens=1) as spending:
            spending.cool_down(0.5)
            job.move_to_delayed(3600)

    await queue.enqueue("meets a 429")
    await drain(queue)
    cool_until = (await quota(queue, "hourly")).cool_until or datetime.now(UTC)
    added = await queue.enqueue_many([NewJob("t", n) for n in range(3)])
    await queue.start_worker(concurrency=1, polling_interval=3600)
    await idle_but(queue, 1)
    assert granted == [0, 1, 2]
    assert all([(await ended(queue, each)).ended_at > cool_until for each in added])


async def idle_but(queue, pending):
    async def look():
        stats = await queue.stats()
        return (stats.pending, stats.processing) == (pending, 0)

    await until(look)


async def test_an_override_wins_until_it_is_cleared_and_may_add_a_unit(queue, granted):
    await queue.enqueue("t", 60)
    await drain(queue)
    await queue.set_quota("hourly", tokens=Rate(70, per=7200), cents=Rate(5, per=60))
    info = await quota(queue, "hourly")
    assert (info.used, info.overridden) == ({"cents": 0, "tokens": 60}, ["cents", "tokens"])
    await queue.enqueue("t", 40)
    await drain(queue)
    assert granted == [60]
    await queue.set_quota("hourly", tokens=None, cents=None)
    await drain(queue)
    assert (granted, (await quota(queue, "hourly")).limits) == ([60, 40], HOURLY.rates)


async def test_a_request_above_the_limit_fails_but_one_above_an_override_waits(queue, granted):
    await queue.enqueue_many([NewJob("t", n) for n in (101, 60, 80)])
    await drain(queue, raise_errors=False)
    await queue.set_quota("hourly", tokens=Rate(70, per=3600))
    await queue.enqueue("t", 5)
    await drain(queue, raise_errors=False)
    first, _, third, _ = await enqueued(queue)
    assert (first.status, first.attempts, third.status, granted) == ("dlq", 1, "pending", [60, 5])
    assert (
        "101 tokens is more than the quota 'hourly' allows at all, which is 100" in first.last_error
    )
    assert "more than an override of the quota 'hourly'" in await queue.explain(third.id)
    assert (await quota(queue, "hourly")).too_large == 1
    await queue.set_quota("hourly", tokens=Rate(200, per=3600))
    await drain(queue)
    assert granted == [60, 5, 80]


async def test_spend_adds_up_over_runs_and_over_a_family(queue, granted):
    @queue.register("parent")
    async def parent(job):
        async with job.spend(Quota("free"), cents=0.1):
            pass
        await job.join("all", [NewJob("t", 3), NewJob("t", 4)])

    added = await queue.enqueue("parent")
    await drain(queue)
    assert (await queue.get_family(added.id)).spent == {
        "free": {"cents": 0.2},
        "hourly": {"tokens": 7},
    }


async def test_calls_in_flight_finish_before_a_refusal_beside_them_ends_the_run(queue):
    calls = []

    @queue.register("t")
    async def handler(job):
        async def call(n):
            async with job.spend(HOURLY, tokens=40):
                await asyncio.sleep(0.05)
                calls.append(n)

        await asyncio.gather(*(job.step(f"call-{n}", call, n) for n in range(5)))

    await queue.enqueue("t")
    await drain(queue)
    assert sorted(calls) == [0, 1]
    [job] = await drain(queue, skip_delays=True)
    assert (job.status, sorted(calls), job.spent) == (
        "completed",
        [*range(5)],
        {"hourly": {"tokens": 200}},
    )


async def test_drain_leaves_no_end_of_a_spend_to_be_sent_later(queue, granted, sql):
    await queue.enqueue("t", 7)
    await drain(queue)
    # Until its end is known, a spend is booked for the latest moment at which it could arrive.
    assert sql("SELECT sum(amount) FROM towpath.draw WHERE at > clock_timestamp()")[0][0] in (
        0,
        None,
    )


async def test_a_crowd_goes_in_order_within_the_limit_and_is_seldom_deferred(queue, sql):
    crowded, order = Quota("crowded", requests=Rate(60, per=0.25)), []

    @queue.register("t")
    async def handler(job):
        async with job.spend(crowded, requests=1):
            order.append(job.payload)

    await queue.enqueue_many([NewJob("t", n) for n in range(300)])
    await queue.start_worker(concurrency=20, polling_interval=3600, recovery_interval=3600)
    await idle(queue)
    assert max(abs(place - n) for place, n in enumerate(order)) <= 120
    [(deferrals,)] = sql("SELECT avg(deferrals) FROM towpath.jobs")
    assert deferrals <= 3
    [(fullest,)] = sql(
        "SELECT max(used) FROM (SELECT sum(amount) OVER (ORDER BY at RANGE '249.999 ms' PRECEDING)"
        " AS used FROM towpath.draw) windows"
    )
    assert fullest <= 60


async def test_a_crowd_for_a_named_lease_starts_each_job_about_twice(queue, sql):
    inside = []

    @queue.register("t")
    async def handler(job):
        async with job.lease("one", limit=2):
            inside.append(job.id)
            assert len(inside) <= 2
            await asyncio.sleep(0.001)
            inside.remove(job.id)

    await queue.enqueue_many([NewJob("t", max_attempts=1)] * 100)
    await queue.start_worker(concurrency=30, polling_interval=3600)
    assert (await idle(queue)).completed == 100
    [(deferrals,)] = sql("SELECT avg(deferrals) FROM towpath.jobs")
    assert deferrals <= 2


@pytest.mark.parametrize(
    ("call", "words"),
    [
        *[
            (
                lambda queue, amount=amount: queue.spend(HOURLY, tokens=amount),
                "amount of tokens must be",
            )
            for amount in (-1, math.nan, math.inf, 10**400, "5", None, True, Decimal("sNaN"))
        ],
        (lambda queue: queue.spend("hourly", tokens=1), "must be a Quota"),
        (lambda queue: queue.spend([], tokens=1), "must be a Quota"),
        (lambda queue: queue.spend([HOURLY, HOURLY]), "twice"),
        (lambda queue: queue.spend(HOURLY, tokens=1).settle(tokens=1), "inside the block"),
        (lambda queue: Quota("", tokens=Rate(1, 1)), "name must be"),
        (lambda queue: Quota("q", tokens=5), "must be a Rate"),
        (lambda queue: queue.sync.set_quota("q"), "needs a unit"),
        (lambda queue: queue.sync.set_quota("q", tokens=0), "must be a Rate"),
    ],
)
def test_bad_input_is_named(call, words):
    with pytest.raises(InvalidInput, match=words):
        call(Queue("postgresql://127.0.0.1:1/unused"))


async def test_a_stand_in_notes_what_is_spent():
    await app.ask(job := StandInJob(7))
    assert job.spent == {"llm": {"requests": 1, "tokens": 7, "cents": 0.1}}
    with StandInJob(7, held=["llm"]) as job:
        app.plain_ask(job)
    assert (job.spent, job.waiting_for) == ({}, "llm")
