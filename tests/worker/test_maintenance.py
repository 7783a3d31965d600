"""No maintenance waits for a user's transaction, or holds up other maintenance or a start."""

import asyncio
from datetime import timedelta
from itertools import pairwise

import psycopg
import pytest

from towpath import NewJob, Queue, Scheduler
from towpath.storage.calls import schedules
from towpath.worker.maintenance.cron import Cron

from tests.proofs.driver import Session
from tests.support import ended, until


def ticks(sql, type):
    rows = sql("SELECT scheduled_for FROM towpath.jobs WHERE type = %s ORDER BY id", type)
    return [tick for (tick,) in rows]


def waiting_for_locks(sql):
    return sql(
        "SELECT 1 FROM pg_stat_activity WHERE datname = current_database()"
        " AND wait_event_type = 'Lock' AND query_start < now() - interval '0.3 seconds'"
    )


async def test_a_schedule_whose_key_is_in_an_open_transaction_waits_alone(queue, url, sql):
    await queue.schedule("a", NewJob("locked", dedup="k"), cron="@yearly")
    await queue.schedule("b", NewJob("free"), every=0.1, catch_up="all")
    [(tick,)] = sql(
        "UPDATE towpath.schedule SET next_at = date_trunc('year', now(), 'UTC')"
        " WHERE name = 'a' RETURNING next_at"
    )
    async with await psycopg.AsyncConnection.connect(url) as connection:
        await queue.enqueue("locked", dedup="k", connection=connection)
        by_hand = asyncio.create_task(queue.run_schedule("a"))
        await queue.start_worker(queues=["none"])
        await until(lambda: len(ticks(sql, "free")) >= 6)
        assert (waiting_for_locks(sql), ticks(sql, "locked"), by_hand.done()) == ([], [], False)
        by_hand.cancel()
        await connection.rollback()
    await until(lambda: sql("SELECT 1 FROM towpath.schedule WHERE name = 'a' AND next_at > now()"))
    assert len(ticks(sql, "locked")) == 1
    assert ticks(sql, "locked")[0] >= tick
    assert {b - a for a, b in pairwise(ticks(sql, "free"))} == {timedelta(seconds=0.1)}


async def test_ticks_go_on_while_enqueues_that_wait_for_a_key_fill_the_pool(url, sql):
    async with Queue(url, pool_size=1) as queue:
        await queue.schedule("s", NewJob("free"), every=0.1, catch_up="all")
        async with await psycopg.AsyncConnection.connect(url) as connection:
            await queue.enqueue("t", dedup="k", connection=connection)
            blocked = asyncio.gather(*(queue.enqueue("t", dedup="k") for _ in range(20)))
            await until(lambda: waiting_for_locks(sql))
            async with Scheduler(queue):
                await until(lambda: len(ticks(sql, "free")) >= 8)
        assert not any(each.created for each in await blocked)


async def test_a_schedule_that_cannot_be_fired_is_logged_and_holds_up_no_other(queue, sql, caplog):
    for name in ("broken", "fine", "unreadable"):
        await queue.schedule(name, NewJob(name), cron="@yearly")
    sql("""
        UPDATE towpath.schedule SET next_at = date_trunc('year', now(), 'UTC');
        UPDATE towpath.schedule SET job = '{"type": "t", "payload": "{"}' WHERE name = 'broken';
        UPDATE towpath.schedule SET timezone = 'Mars/Olympus' WHERE name = 'unreadable'
    """)
    async with Scheduler(queue):
        await until(lambda: "'broken' could not be fired" in caplog.text)
        await until(lambda: "cannot fire the schedule 'unreadable'" in caplog.text)
    assert sql("SELECT type FROM towpath.jobs") == [("fine",)]
    assert sql("SELECT name FROM towpath.schedule WHERE next_at > now()") == [("fine",)]


async def test_a_worker_starts_and_does_its_other_duties_beside_one_that_is_stuck(url, sql):
    async with Queue(url, retention=0) as queue:
        queue.task(name="tick", every=0.1)(lambda: None)
        queue.register("t", lambda job: None)
        async with await psycopg.AsyncConnection.connect(url) as connection:
            await connection.execute("LOCK towpath.schedule")
            await queue.start_worker(recovery_interval=0.05)
            await queue.enqueue("t")
            await until(lambda: sql("SELECT 1 FROM towpath.total WHERE completed = 1"))
            await until(lambda: sql("SELECT 1 FROM towpath.job") == [])
        await until(lambda: sql("SELECT 1 FROM towpath.schedule WHERE last_job_id IS NOT NULL"))


async def test_a_failing_service_or_step_keeps_no_other_from_being_done(url, sql, caplog):
    sql("""
        CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE ''no''; END';
        CREATE TRIGGER refuse BEFORE INSERT ON towpath.total EXECUTE FUNCTION refuse();
        CREATE TRIGGER refuse BEFORE INSERT ON towpath.retention EXECUTE FUNCTION refuse()
    """)
    async with Queue(url, retention=3600) as queue:
        queue.register("t", lambda job: None)
        await queue.start_worker(recovery_interval=0.05)
        await ended(queue, await queue.enqueue("t"))
        sql("UPDATE towpath.ended SET ended_at = ended_at - interval '1 day'")
        await until(lambda: sql("SELECT 1 FROM towpath.job") == [])
        await until(lambda: "Pruning failed" in caplog.text)
        sql("DROP FUNCTION refuse CASCADE")
        await until(lambda: sql("SELECT seconds FROM towpath.retention") == [(3600,)])


@pytest.mark.parametrize(("catch_up", "jobs"), [("none", 0), ("all", 100)])
async def test_ticks_that_get_no_job_are_logged(queue, sql, caplog, catch_up, jobs):
    await queue.schedule("s", NewJob("t"), cron="@yearly", catch_up=catch_up)
    sql("UPDATE towpath.schedule SET next_at = '1900-01-01Z'")
    async with Scheduler(queue):
        await until(lambda: f"got no job, as catch_up is '{catch_up}': 's'" in caplog.text)
    assert len(ticks(sql, "t")) == jobs


class SlowBatches(Session):
    """The database as a service sees it, if each batch of schedules takes nine seconds to fire."""

    late_by = timedelta()

    async def execute(self, operation, timeout):
        reply = self.run(operation)
        if isinstance(reply, schedules.DueSchedules):
            reply.now += self.late_by
            self.late_by += timedelta(seconds=9)
        return reply


async def test_a_tick_that_only_waits_behind_others_is_not_dropped(queue, url, sql):
    await queue.schedule("s", NewJob("t"), cron="@yearly", catch_up="none")
    sql("""
        INSERT INTO towpath.schedule (
            name, cron, timezone, catch_up, overlap, in_code, job, next_at)
        SELECT n, cron, timezone, catch_up, overlap, in_code, job, now() - interval '10 seconds'
        FROM towpath.schedule, generate_series(1, 200) n
    """)
    with SlowBatches(url) as database:
        await Cron(database, ()).perform()
    assert len(ticks(sql, "t")) == 200
