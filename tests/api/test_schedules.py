import asyncio
from datetime import timedelta

import pytest

from towpath import InvalidInput, NewJob, Queue, Scheduler

from tests.support import until


def ticks(sql):
    return [tick for (tick,) in sql("SELECT scheduled_for FROM towpath.jobs ORDER BY id")]


async def test_each_tick_gets_one_job_however_many_workers_run(queue, url, sql):
    seen = []
    workers = [Queue(url) for _ in range(3)]
    for worker in workers:
        worker.register("t", lambda job: seen.append((job.scheduled_for, job.payload, job.queue)))
        await worker.start_worker(recovery_interval=3600)
    await queue.schedule("often", NewJob("t", {"n": 1}, queue="q"), every=0.1, catch_up="all")
    await until(lambda: len(seen) >= 6)
    assert await queue.unschedule("often") is True
    assert await queue.unschedule("often") is False
    for worker in workers:
        await worker.close()
    fired = ticks(sql)
    assert fired == [fired[0] + n * timedelta(seconds=0.1) for n in range(len(fired))]
    assert (fired[0], {"n": 1}, "q") in seen


@pytest.mark.parametrize(("catch_up", "jobs"), [("latest", 1), ("all", 100), ("none", 0)])
async def test_missed_ticks_follow_the_catch_up_policy(queue, sql, catch_up, jobs):
    [(hour,)] = sql("SELECT (date_part('hour', now() AT TIME ZONE 'UTC')::int + 12) % 24")
    await queue.schedule("daily", NewJob("t"), cron=f"0 {hour} * * *", catch_up=catch_up)
    [upcoming] = await queue.get_schedules()
    sql("UPDATE towpath.schedule SET next_at = next_at - interval '6000 hours'")
    await queue.schedule("daily", NewJob("t", "changed"), cron=f"0 {hour} * * *", catch_up=catch_up)
    async with Scheduler(queue):
        assert ticks(sql) == [upcoming.next_at - timedelta(days=n) for n in range(jobs, 0, -1)]
    assert (await queue.get_schedules())[0].next_at == upcoming.next_at


async def test_without_overlap_ticks_are_skipped_while_the_last_job_is_unfinished(queue, sql):
    release = asyncio.Event()
    queue.register("t", lambda job: release.wait())
    await queue.schedule("often", NewJob("t"), every=0.1, overlap=False)
    await queue.start_worker(concurrency=5)
    [first] = await until(lambda: ticks(sql))
    await until(
        lambda: sql(
            "SELECT 1 FROM towpath.schedule WHERE next_at > %s", first + timedelta(seconds=0.35)
        )
    )
    assert ticks(sql) == [first]
    release.set()
    await until(lambda: len(ticks(sql)) > 1)


async def test_a_schedule_removed_from_the_code_stops_firing(url, sql):
    async with Queue(url) as old:
        old.task(name="tick", every=0.1)(lambda: None)
        await old.start_worker()
        await until(lambda: ticks(sql))
        with pytest.raises(InvalidInput, match="declared in code"):
            await old.unschedule("tick")
    fired = ticks(sql)
    async with Queue(url) as new:
        [kept] = await new.get_schedules()  # with no worker at all, it is merely down
        assert (kept.name, kept.every, kept.in_code) == ("tick", 0.1, True)
        await new.start_worker()
        await new.schedule("witness", NewJob("witness"), every=0.2)
        await until(lambda: len(sql("SELECT 1 FROM towpath.jobs WHERE type = 'witness'")) >= 2)
        listed = {schedule.name: schedule.retired for schedule in await new.get_schedules()}
        assert listed == {"tick": True, "witness": False}
    assert len(sql("SELECT 1 FROM towpath.jobs WHERE type = 'tick'")) == len(fired)


async def test_a_refused_tick_is_logged_and_holds_up_no_other_schedule(queue, sql, caplog):
    await queue.set_queue("shared", require_ordering=True)
    await queue.schedule("refused", NewJob("t", queue="shared"), every=0.1)
    await queue.schedule("fine", NewJob("t"), every=0.1)
    async with Scheduler(queue):
        await until(lambda: len(ticks(sql)) >= 2 and "'refused' missed a tick" in caplog.text)


async def test_a_schedules_job_has_no_time_of_its_own(queue):
    with pytest.raises(InvalidInput, match="leave out delay"):
        await queue.schedule("s", NewJob("t", delay=5), cron="@daily")
