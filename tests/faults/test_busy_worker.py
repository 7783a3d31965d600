"""Many runs finish while a claim is under way, and are completed on a second connection."""

import asyncio
import contextlib
import logging

import psycopg
import pytest

from towpath import NewJob, Ordering, Queue

from tests.support import idle, until

CROWD = 50


@contextlib.asynccontextmanager
async def crowd_behind_a_claim(queue, url):
    """A worker's claim waits for a lock until the block ends, and CROWD runs finish meanwhile."""
    gate, ran = asyncio.Event(), []

    async def handler(job):
        ran.append(job.id)
        await gate.wait()

    queue.register("t", handler)
    await queue.enqueue_many(NewJob("t", ordering=Ordering(f"k{n}")) for n in range(CROWD))
    await queue.start_worker(concurrency=3 * CROWD)
    await until(lambda: len(ran) == CROWD)
    with psycopg.connect(url) as holder:
        holder.execute("SET search_path = towpath")
        holder.execute("SELECT pg_advisory_xact_lock(_lock_key('queue', 'default'))")
        await queue.enqueue("t")
        blocked = "SELECT FROM pg_locks WHERE pg_backend_pid() = ANY (pg_blocking_pids(pid))"
        await until(lambda: holder.execute(blocked).rowcount)
        gate.set()
        yield
    assert (await idle(queue)).completed == len(ran) == len(set(ran)) == CROWD + 1
    assert await queue.check() == []


async def test_outcomes_are_recorded_while_a_claim_waits(queue, url, sql):
    async with crowd_behind_a_claim(queue, url):
        await until(lambda: sql("SELECT count(*) FROM towpath.ended") == [(CROWD,)])


@pytest.mark.parametrize("loss", ["drop_reply", "swallow_request"])
async def test_outcomes_lost_on_the_second_connection_go_by_the_first(cluster, proxy, caplog, loss):
    caplog.set_level(logging.DEBUG, "towpath")
    trap = getattr(proxy, loss)(b'"results"')
    async with Queue(cluster.url_via(proxy)) as queue, crowd_behind_a_claim(queue, cluster.url):
        await until(lambda: trap.sprung)
    assert "Completing runs on a second connection failed" in caplog.text
    assert "refused" not in caplog.text
