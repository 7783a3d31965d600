"""One filter, for listing, counting and changing."""

import asyncio
from datetime import UTC, datetime, timedelta

import psycopg
import pytest

from towpath import (
    Dedup,
    Fatal,
    InvalidInput,
    JobNotFound,
    NewJob,
    Ordering,
    Quota,
    Rate,
    WrongStatus,
)
from towpath.testing import drain

from tests.support import idle, reaches, until


async def found(queue, **only):
    ids = [job.id for job in await queue.get_jobs(**only)]
    assert await queue.count_jobs(**only) == len(ids)
    return ids[::-1]


@pytest.fixture
def ran(queue):
    payloads = []

    @queue.register("t")
    def handler(job):
        if job.payload == "bad":
            raise Fatal("Card expired")
        payloads.append(job.payload)

    return payloads


async def test_a_payload_matches_by_the_fields_that_it_contains(queue, sql):
    payloads = [
        {"order_id": 1234, "user": {"name": "Zoë", "tags": ["a", "b"]}, "note": "\0"},
        {"order_id": "1234"},
        {"order_id": 12345, "ratio": 0.5},
        [1234],
        "\0",
    ]
    ids = [each.id for each in await queue.enqueue_many(NewJob("t", each) for each in payloads)]
    [(escaped,)] = sql("SELECT towpath.enqueue('t', %s::text)", '{"user": {"name": "Zo\\u00eb"}}')
    for fields, expected in [
        ({"order_id": 1234}, ids[:1]),
        ({"order_id": "1234"}, ids[1:2]),
        ({"user": {"name": "Zoë"}}, [ids[0], escaped]),
        ({"user": {"tags": ["a", "b"]}}, ids[:1]),
        ({"user": {"tags": ["b"]}}, []),
        ({"note": "\0"}, ids[:1]),
        ({"ratio": 0.5}, ids[2:3]),
        ({"order_id": 123}, []),
    ]:
        assert await found(queue, payload=fields) == expected, fields
    assert await found(queue, search="ZOË") == [ids[0], escaped]


async def test_text_is_found_in_a_payload_a_lane_or_an_error_and_is_never_a_pattern(queue, ran):
    dead = await queue.enqueue("t", "bad")
    lane = await queue.enqueue("t", ordering=Ordering("tenant:Acme"))
    odd = await queue.enqueue("t", 'say "100%_" (\\d)')
    await drain(queue, raise_errors=False)
    for text, job in [("card EXPIRED ", dead), ("acme", lane), ('"100%_" (\\d', odd), ("%", odd)]:
        assert await found(queue, search=text) == [job.id], text
    assert await found(queue, search=".*") == []


async def test_each_other_field_narrows(queue, ran):
    async def parent(job):
        await job.join("kids", [NewJob("t", queue="idle")])

    queue.register("parent", parent)
    top, keyed = await queue.enqueue("parent"), await queue.enqueue("t", dedup="k")
    [_, done] = await drain(queue, queues=["default"])
    [child] = await found(queue, parent=top.id)
    between = (await queue.get_job(child)).enqueued_at
    assert await found(queue, dedup="k") == [keyed.id]
    assert await found(queue, worker=done.worker_id) == [top.id, keyed.id]
    assert await found(queue, since=between) == [child]
    assert await found(queue, until=between, status="pending") == [top.id]


@pytest.mark.parametrize(
    "only", [{}, {"type": None}, {"search": " "}, {"payload": {}}, {"typ": "t"}, {"status": "dlq"}]
)
async def test_a_filter_that_is_empty_or_wrong_cancels_nothing(queue, only):
    await queue.enqueue("t")
    with pytest.raises(InvalidInput):
        await queue.cancel_all(**only)
    assert (await queue.stats()).pending == 1


async def test_a_cancel_goes_in_batches_beside_a_worker_and_an_open_transaction(queue, url):
    async def slow(job):
        await asyncio.Event().wait()

    queue.register("promo", slow)
    queue.register("t", lambda job: None)
    lanes = [None, Ordering("a"), Ordering("b", 3, strict=False)]
    await queue.enqueue_many(
        NewJob("promo", ordering=lanes[n % 3], delay=n % 2 * 3600) for n in range(5000)
    )
    await queue.enqueue_many([NewJob("t", ordering=lanes[1])] * 10)
    await queue.start_worker(concurrency=8)
    with psycopg.connect(url) as connection:
        late = queue.sync.enqueue("promo", delay=3600, connection=connection)
        assert await queue.cancel_all(type="promo") == 5000
    assert await queue.cancel(late.id)
    stats = await idle(queue)
    assert (stats.cancelled, stats.completed) == (5001, 10)


async def test_an_update_keeps_a_jobs_id_history_and_place(queue, ran):
    lane = Ordering("k", on_dlq="pause")
    dead, second, _ = await queue.enqueue_many(NewJob("t", n, ordering=lane) for n in ("bad", 2, 3))
    await drain(queue, raise_errors=False)
    await queue.update(dead.id, payload="mended")
    await queue.update(second.id, payload=None, priority=-5)
    await queue.replay(dead.id)
    await drain(queue)
    assert ran == ["mended", None, 3]
    assert len(await queue.history(dead.id)) == 2
    with pytest.raises(WrongStatus, match="is completed"):
        await queue.update(dead.id, priority=1)
    with pytest.raises(JobNotFound):
        await queue.update(10**9, priority=1)


async def test_priority_and_due_time_take_effect(queue, ran):
    _, second, later, put_off = await queue.enqueue_many(
        NewJob("t", n, delay=3600 * (n == 3)) for n in (1, 2, 3, 4)
    )
    await queue.update(second.id, priority=9)
    await queue.update(later.id, run_at=datetime.now(UTC) - timedelta(days=1))
    await queue.update(put_off.id, run_at=datetime.now(UTC) + timedelta(days=1))
    await drain(queue)
    assert ran == [2, 1, 3]


async def test_moved_jobs_keep_their_order_counts_and_dedup_keys(queue, ran):
    lane = Ordering("k")
    await queue.enqueue_many(NewJob("t", n, ordering=lane) for n in range(520))
    keyed = await queue.enqueue("t", "keyed", dedup=Dedup("key"))
    clash = await queue.enqueue("t", "clash", dedup="taken")
    await queue.enqueue("t", "holder", dedup="taken", queue="slow", delay=3600)
    assert await queue.update_all({"queue": "slow", "priority": -5}, queue="default") == 521
    with pytest.raises(WrongStatus, match="has its dedup key"):
        await queue.update(clash.id, queue="slow")
    assert (await queue.enqueue("t", dedup="key", queue="slow")).id == keyed.id
    assert [(await queue.stats(name)).pending for name in ("default", "slow")] == [1, 522]
    await queue.start_worker(queues=["slow"], concurrency=4)
    await reaches(queue, (await queue.get_jobs(1, lane="k"))[0].id, "completed")
    assert [n for n in ran if n != "keyed"] == list(range(520))


async def test_each_type_has_its_figures(queue, ran):
    @queue.register("ask")
    async def ask(job):
        async with job.spend(Quota("llm", tokens=Rate(100, 60)), tokens=7):
            await asyncio.sleep(0.02)

    await queue.enqueue_many([NewJob("ask"), NewJob("ask"), NewJob("t", "bad")])
    await drain(queue, raise_errors=False)
    await queue.enqueue("t", queue="other")
    asked, plain = await queue.get_types()
    assert (asked.completed, asked.spent) == (2, {"llm": {"tokens": 14}})
    assert 0.02 <= asked.mean_run <= asked.longest_run
    assert (plain.pending, plain.dlq, plain.failures, plain.mean_run) == (1, 1, 1, None)
    assert [each.pending for each in await queue.get_types("other")] == [1]


async def test_a_schedules_pause_survives_a_deploy_and_it_can_be_fired_meanwhile(queue, url):
    def deploy(every):
        deployed = type(queue)(url)
        deployed.task(name="report", every=every)(lambda: None)
        return deployed

    async with deploy(3600) as first:
        assert await first.pause_schedule("report")
    async with deploy(0.1) as second:
        await second.start_worker()
        [schedule] = await queue.get_schedules()
        assert (schedule.paused, schedule.next_at, schedule.every) == (True, None, 0.1)
        added = await queue.run_schedule("report")
        assert await found(queue) == [added.id]
        assert await queue.resume_schedule("report")
        assert not await queue.resume_schedule("report")
        resumed_at = datetime.now(UTC)
        await until(lambda: queue.count_jobs(since=resumed_at))


async def test_a_queue_has_a_retention_of_its_own(queue):
    await queue.set_queue("audit", retention=timedelta(days=90))
    assert (await queue.get_queues())[0].retention == 90 * 86400
    await queue.set_queue("audit", retention=None)
    assert (await queue.get_queues())[0].retention is None
