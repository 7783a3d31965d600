"""Naming a job by its key, and running it again."""

import asyncio

import psycopg
import pytest

from towpath import (
    Dedup,
    Fatal,
    InvalidInput,
    JobKey,
    JobNotFound,
    NewJob,
    Ordering,
    WrongStatus,
    current_job,
)
from towpath.testing import drain

from tests.support import ended, idle


@pytest.fixture
def calls(queue):
    calls = []

    async def note(name):
        calls.append(name)
        return name.upper()

    @queue.register("child")
    async def child(job):
        return await note(f"child {job.payload}")

    @queue.register("t", max_attempts=1)
    async def handler(job):
        async def summary():
            inner = await job.step("inner", note, "inner")
            await note("summary")
            if job.payload == "fails" and calls.count("summary") == 1:
                raise KeyError
            return inner

        fetched = await job.step("fetch", note, "fetch")
        pages = await job.join("pages", [NewJob("child", n) for n in range(2)])
        await job.sleep("rest", 0)
        approval = await job.wait_for("approval")
        results = [each async for each in pages.results()]
        return [fetched, results, approval, await job.step("summary", summary)]

    return calls


async def run_once(queue, payload=None, **options):
    added = await queue.enqueue("t", payload, **options)
    await queue.send_event(added.id, "approval", "yes")
    await queue.start_worker(concurrency=1)
    return await ended(queue, added)


@pytest.mark.parametrize("payload", ["completes", "fails"])
@pytest.mark.parametrize(
    ("from_step", "again"),
    [
        ("summary", ["inner", "summary"]),
        ("approval", ["inner", "summary"]),
        ("pages", ["child 0", "child 1", "inner", "summary"]),
        (None, ["fetch", "child 0", "child 1", "inner", "summary"]),
    ],
)
async def test_it_keeps_the_answers_before_the_step(queue, calls, payload, from_step, again):
    old = await run_once(queue, payload, priority=4, headers={"a": "b"}, ordering=Ordering("x"))
    done = len(calls)
    new = await queue.rerun(old.id, from_step)
    if from_step != "summary":
        await queue.send_event(new.id, "approval", "again")
    job = await ended(queue, new)
    approval = "yes" if from_step == "summary" else "again"
    assert job.result == ["FETCH", ["CHILD 0", "CHILD 1"], approval, "INNER"]
    assert calls[done:] == again
    assert (job.priority, job.headers, job.lane, job.rerun_of) == (4, {"a": "b"}, "x", old.id)
    assert (await queue.get_job(old.id)).rerun_as == new.id
    if payload == "fails":
        with pytest.raises(WrongStatus, match=f"rerun, as job {new.id}"):
            await queue.replay(old.id)


async def test_get_steps_has_values_and_errors(queue, calls):
    steps = await queue.get_steps((await run_once(queue, "fails")).id)
    assert {it.name: (it.kind, it.status, it.value, it.error) for it in steps} == {
        "fetch": ("step", "ok", "FETCH", None),
        "pages": ("join", "ok", None, None),
        "rest": ("sleep", "ok", None, None),
        "approval": ("event", "ok", "yes", None),
        "inner": ("step", "ok", "INNER", None),
        "summary": ("step", "failed", None, "KeyError: "),
    }
    with pytest.raises(JobNotFound):
        await queue.get_steps(404)


async def test_what_is_refused_leaves_nothing(queue, calls):
    old = await run_once(queue)
    await queue.stop_worker()
    live = await queue.enqueue("t")
    with pytest.raises(WrongStatus, match="is pending"):
        await queue.rerun(live.id)
    with pytest.raises(InvalidInput, match=r'named "sumary"\. It has "approval", "fetch"'):
        await queue.rerun(old.id, "sumary")
    await queue.purge((await queue.get_jobs(type="child"))[0].id)
    with pytest.raises(WrongStatus, match="Rerun it from that join"):
        await queue.rerun(old.id, "summary")
    assert await queue.count_jobs(type="t") == 2


@pytest.mark.parametrize("mode", [None, "unfinished", "retained", "throttle", "debounce"])
async def test_it_takes_over_the_key_and_two_at_once_make_one(queue, mode):
    queue.register("t", lambda job: job.payload)
    window = {"throttle": 3600, "debounce": 0.001}.get(mode)
    dedup = mode and Dedup("k", mode, window=window)
    old = await queue.enqueue("t", 1, dedup=dedup)
    await queue.cancel(old.id)
    both = await asyncio.gather(queue.rerun(old.id), queue.rerun(old.id))
    assert (len({it.id for it in both}), sorted(it.created for it in both)) == (1, [False, True])
    if mode:
        assert (await queue.get_job(JobKey("t", "k"))).id == both[0].id
        later = await queue.enqueue("t", 2, dedup=dedup)
        assert (later.id == both[0].id) == (mode != "debounce")
    await drain(queue, skip_delays=True)
    assert (await queue.get_job(both[0].id)).result == 1


async def test_it_goes_first_in_a_lane_that_its_job_had_paused(queue):
    order = []

    @queue.register("t")
    async def handler(job):
        order.append(job.payload)
        if len(order) == 1:
            raise Fatal

    lane = Ordering("x", on_dlq="pause")
    first, _ = await queue.enqueue_many([NewJob("t", n, ordering=lane) for n in (1, 2)])
    await queue.start_worker()
    await ended(queue, first)
    await queue.rerun(first.id)
    await idle(queue)
    assert order == [1, 1, 2]


async def test_a_key_goes_wherever_an_id_does(queue, url, sql):
    @queue.task(name="fulfil", queue="orders", dedup=lambda order: f"order:{order}")
    async def fulfil(order: int):
        return await current_job().wait_for("approval")

    key = fulfil.key("order:7")
    assert key == JobKey("fulfil", "order:7", queue="orders")
    assert await queue.get_job(key) is None
    with pytest.raises(JobNotFound, match="'order:7' in the queue 'orders'"):
        await queue.cancel(key)

    async with await psycopg.AsyncConnection.connect(url) as connection:
        first = await fulfil.using(connection=connection).enqueue(7)
        await queue.send_event(key, "approval", 1, connection=connection)
    await drain(queue)
    assert (await queue.wait(key)).result == 1

    second = await fulfil.enqueue(7)
    await queue.update(key, priority=3)
    await queue.run_now(key)
    sql("SELECT towpath.send_event(towpath.job_key('fulfil', 'order:7', 'orders'), 'approval', 2)")
    await drain(queue)
    job = await queue.get_job(key)
    assert (job.id, job.result, job.priority) == (second.id, 2, 3)
    assert len(await queue.history(key)) == (await queue.get_family(key)).total == 1
    assert "completed" in await queue.explain(key)
    await queue.purge(key)
    assert (await queue.get_job(key)).id == first.id


async def test_a_key_means_the_earliest_unfinished_job(queue):
    dedup = Dedup("k", "throttle", window=0.001)
    added = []
    while len(added) < 3:
        added += [it for it in [await queue.enqueue("t", dedup=dedup)] if it.created]
    for each in added:
        assert (await queue.get_job(JobKey("t", "k"))).id == each.id
        assert await queue.cancel(JobKey("t", "k"))
    assert (await queue.get_job(JobKey("t", "k"))).id == added[-1].id


async def test_after_takes_keys(queue):
    @queue.register("t")
    async def handler(job):
        return job.payload or [each async for each in (await job.dependencies()).results()]

    one, _, _ = await queue.enqueue_many(NewJob("t", n, dedup=f"k{n}") for n in (1, 2, 3))
    with pytest.raises(InvalidInput, match="dedup key 'k4'"):
        await queue.enqueue_many([NewJob("t"), NewJob("t", after=[one, JobKey("t", "k4")])])
    assert await queue.count_jobs() == 3
    fourth = NewJob("t", 4, headers={"key": "x"})
    after = [JobKey("t", "k3"), fourth, one.id, JobKey("t", "k2")]
    _, last = await queue.enqueue_many([fourth, NewJob("t", after=after)])
    await drain(queue)
    assert (await queue.get_job(last.id)).result == [3, 4, 1, 2]


def test_a_queue_that_depends_on_the_arguments_must_be_named(queue):
    @queue.task(name="t", queue=lambda tenant: tenant)
    async def task(tenant: str): ...

    with pytest.raises(InvalidInput, match="Say which"):
        task.key("k")
    assert task.using(queue="acme").key("k") == JobKey("t", "k", queue="acme")
