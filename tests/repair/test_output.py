"""What a job emits, as its followers get it."""

import asyncio
import itertools

import psycopg
import pytest

from towpath import InvalidInput, JobNotFound, NewJob, Queue, Quota, Rate, Step
from towpath.handler import output
from towpath.testing import StandInJob, drain

from tests.repair import app
from tests.support import PATIENCE, ended, idle, until


async def followed(queue, job, after=0):
    async with asyncio.timeout(PATIENCE):
        return [update async for update in queue.follow(job, after)]


def clean(updates):
    """What a reader is left with that honours restarts."""
    kept = []
    for update in updates:
        if update.kind == "restarted":
            kept = [each for each in kept if each.step != update.step]
        elif update.kind == "output":
            kept.append(update)
    return [each.value for each in kept]


def brief(updates):
    return [it.value if it.kind == "output" else (it.kind, it.step) for it in updates[:-1]]


async def parked(queue, added):
    async def look():
        return (await queue.get_job(added.id)).waiting_for

    await until(look)


@pytest.mark.parametrize("executor", [None, "process"])
@pytest.mark.parametrize("handler", [app.stream, app.async_stream])
async def test_output_comes_live_and_waking_repeats_none(queue, handler, executor):
    queue.register("t", handler, executor=executor)
    added, seen = await queue.enqueue("t"), []
    await queue.start_worker()
    async with asyncio.timeout(PATIENCE):
        async for update in queue.follow(added.id):
            seen.append(update)
            if update.value == "b":
                await parked(queue, added)
                await queue.send_event(added.id, "go")
    assert [(it.number, it.kind, it.step) for it in seen] == [
        *[(1, "output", None), (2, "output", "write"), (3, "output", "write")],
        *[(4, "output", None), (4, "ended", None)],
    ]
    assert (brief(seen), seen[-1].value.status) == (["begin", "a", "b", "end"], "completed")
    assert brief(await followed(queue, added.id, after=3)) == ["end"]
    assert brief(await asyncio.to_thread(list, queue.sync.follow(added.id))) == brief(seen)


async def test_waking_repeats_neither_changing_values_nor_those_of_slow_tasks(queue):
    clock = itertools.count()

    @queue.register("t")
    async def handler(job):
        async def branch(name, delay):
            await asyncio.sleep(delay)
            await job.emit(f"{name} waits")
            await job.wait_for(name)
            await job.emit(f"{name} done")

        await job.emit(next(clock))
        await asyncio.gather(branch("slow", 0.05), branch("quick", 0))
        await job.emit("quick waits")

    added = await queue.enqueue("t")
    for name in ("quick", "slow"):
        await drain(queue)
        await queue.send_event(added.id, name)
    await drain(queue)
    assert brief(await followed(queue, added.id)) == [
        *[0, "quick waits", "slow waits", "quick done", "slow done", "quick waits"]
    ]


async def test_code_that_runs_again_is_announced_first(queue):
    tries = itertools.count(1)

    @queue.register("t", retry=0)
    async def handler(job):
        async def write():
            await job.emit(f"try {(nth := next(tries))}")
            if nth < 3:
                raise KeyError

        await job.emit("outside")
        await job.step("first", job.emit, "kept")
        try:
            await job.step("write", write)
        except KeyError:
            if job.runs == 0:
                raise
            await job.step("write", write)

    added = await queue.enqueue("t")
    await queue.start_worker()
    updates = await followed(queue, added.id)
    assert brief(updates) == [
        *["outside", "kept", "try 1", ("restarted", None), ("restarted", "write")],
        *["outside", "try 2", ("restarted", "write"), "try 3"],
    ]
    assert clean(updates) == ["kept", "outside", "try 3"]


async def test_a_dead_job_keeps_its_output_until_it_is_replayed(queue):
    @queue.register("t", max_attempts=1)
    async def handler(job):
        if job.runs == 0:
            await job.emit("partial")
            raise KeyError

    added = await queue.enqueue("t")
    await queue.start_worker()
    assert clean(await followed(queue, added.id)) == ["partial"]
    await queue.replay(added.id)
    assert clean(await followed(queue, added.id)) == []


@pytest.mark.parametrize("how", ["checkpoint", "deferral"])
async def test_a_restart_leaves_what_came_before_the_cursor(queue, how):
    failed = set()

    @queue.register("t", retry=0, max_attempts=9)
    async def handler(job):
        for page in range(job.cursor or 0, 3):
            await job.emit(page)
            if page not in failed:
                failed.add(page)
                raise KeyError
            if how == "deferral":
                job.move_to_delayed(0, cursor=page + 1)
            await job.checkpoint(page + 1)

    added = await queue.enqueue("t")
    await queue.start_worker()
    assert clean(await followed(queue, added.id)) == [0, 1, 2]


@pytest.mark.parametrize("what", ["step", "completion"])
async def test_output_is_stored_before_what_commits_in_the_handlers_transaction(
    queue, url, sql, what
):
    @queue.register("t")
    async def handler(job):
        async def write():
            for n in range(500):
                await job.emit(n)

        async with await psycopg.AsyncConnection.connect(url) as connection:
            if what == "step":
                await job.step(Step("write", connection=connection), write)
            else:
                await write()
                await job.complete(connection=connection)
            counts.extend(sql("SELECT count(*) FROM towpath.output")[0])

    added, counts = await queue.enqueue("t"), []
    await queue.start_worker()
    assert clean(await followed(queue, added.id)) == list(range(500))
    assert counts == [500]


async def test_progress_comes_when_it_changes(queue):
    @queue.register("t")
    async def handler(job):
        await job.progress(1)
        await job.wait_for("go")
        await job.progress(2)

    added, seen = await queue.enqueue("t"), []
    await queue.start_worker()
    async for update in queue.follow(added.id):
        if not seen:
            await queue.send_event(added.id, "go")
        seen.append((update.kind, update.value))
    assert seen[:-1] == [("progress", 1), ("progress", 2)]


async def test_many_followers_and_large_output_have_no_gap(queue, sql):
    @queue.register("t")
    async def handler(job):
        for n in range(2500):
            await job.emit([n, "\x00é" * job.payload])

    added = await queue.enqueue_many([NewJob("t", 1000), *[NewJob("t", 0)] * 9])
    await queue.start_worker(concurrency=10)
    for updates in await asyncio.gather(*(followed(queue, it.id) for it in added * 2)):
        assert [(it.number - 1, it.value[0]) for it in updates[:-1]] == [
            (n, n) for n in range(2500)
        ]
    for each in added:
        await queue.purge(each.id)
    assert sql("SELECT count(*) FROM towpath.output") == [(0,)]


async def test_a_follower_and_a_run_go_on_through_lost_connections(queue, url, sql):
    @queue.register("t")
    async def handler(job):
        for n in range(300):
            await job.emit(n)
            await asyncio.sleep(0.002)

    added, seen = await queue.enqueue("t"), []
    await queue.start_worker()
    async with Queue(url, database_timeout=0.5) as reader:
        async for update in reader.follow(added.id):
            seen.append(update)
            if update.number in (1, 100):
                sql(
                    "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
                    "WHERE datname = current_database() AND pid <> pg_backend_pid()"
                )
    assert clean(seen) == list(range(300))


@pytest.mark.parametrize(("limit", "value"), [("MOST", 3), ("MOST_BYTES", 3)])
async def test_output_past_its_limit_is_refused_and_the_rest_stays(
    queue, monkeypatch, limit, value
):
    monkeypatch.setattr(output, limit, value)

    @queue.register("t")
    async def handler(job):
        for n in range(5):
            await job.emit(n)

    added = await queue.enqueue("t")
    await queue.start_worker()
    assert "output is over the limit" in (await ended(queue, added)).last_error
    assert clean(await followed(queue, added.id)) == [0, 1, 2]


async def test_a_run_that_has_lost_its_lease_adds_nothing(queue, sql):
    @queue.register("t")
    async def handler(job):
        if job.runs == 0:
            sql("UPDATE towpath.running SET token = token - 1, lease = 0")
        await job.emit(job.runs)

    added = await queue.enqueue("t")
    await queue.start_worker(recovery_interval=0.1)
    await idle(queue)
    assert brief(await followed(queue, added.id)) == [1]


async def test_bad_input_and_a_stand_in(queue):
    with pytest.raises(JobNotFound):
        await followed(queue, 404)
    with pytest.raises(InvalidInput, match="after"):
        await followed(queue, 1, -1)
    with StandInJob() as job:
        with pytest.raises(InvalidInput, match="output"):
            await job.emit({1, 2})
        await app.async_stream(job)
    assert job.emitted == ["begin", "a", "b"]


async def test_waking_repeats_nothing_from_either_side_of_a_checkpoint(queue):
    @queue.register("t")
    async def handler(job):
        await job.emit("start")
        await job.checkpoint(1)
        for name in ("one", "two"):
            await job.emit(name)
            await job.sleep(name, 3600)

    added = await queue.enqueue("t")
    await drain(queue, skip_delays=True)
    assert brief(await followed(queue, added.id)) == ["start", "one", "two"]


async def test_the_output_of_a_step_that_no_later_run_calls_is_void(queue):
    @queue.register("t", retry=0)
    async def handler(job):
        async def half():
            await job.emit("half")
            raise KeyError

        await (job.emit("whole") if job.runs else job.step("half", half))

    added = await queue.enqueue("t")
    await queue.start_worker()
    assert clean(await followed(queue, added.id)) == ["whole"]


async def test_pruning_leaves_followers_time_to_see_the_ending(queue, url):
    queue.register("t", lambda job: job.sync.emit(1))
    added = await queue.enqueue("t")
    await drain(queue)
    prune = "SELECT _prune_or_keep(ARRAY[id], ended_at + %s::interval, 0, true) FROM ended"
    with psycopg.connect(url, autocommit=True, options="-c search_path=towpath") as pruner:
        pruner.execute(prune, ["1 s"])
        assert clean(await followed(queue, added.id)) == [1]
        pruner.execute(prune, ["3 s"])
    assert await queue.get_job(added.id) is None


async def test_output_after_waking_from_a_quota_is_not_lost(queue):
    quota = Quota("llm", requests=Rate(1, per=3600))

    @queue.register("t")
    async def handler(job):
        for page in range(job.cursor or 0, 2):
            async with job.spend(quota, requests=1):
                await job.emit(f"text {page}")
            await job.checkpoint(page + 1)
            await job.emit(f"saved {page}")

    added = await queue.enqueue("t")
    await drain(queue, skip_delays=True)
    got = clean(await followed(queue, added.id))
    assert got == ["text 0", "saved 0", "text 1", "saved 1"]


async def test_output_after_waking_from_a_wait_is_not_lost(queue):
    @queue.register("t")
    async def handler(job):
        if job.cursor is None:
            await job.checkpoint(1)
            await job.emit(".")
        await job.wait_for("go")
        await job.emit(".")

    added = await queue.enqueue("t")
    await drain(queue)
    await queue.send_event(added.id, "go")
    await drain(queue)
    assert clean(await followed(queue, added.id)) == [".", "."]
