"""on_crash="dlq": work that may have been done is not done again by itself."""

import asyncio
import os
import threading

import pytest

from towpath import InvalidInput, NewJob
from towpath.handler.job import interruption_of
from towpath.testing import drain

from tests.proofs.driver import Session
from tests.support import ended, outcomes, until, until_sync


def die(job):
    os._exit(1)


async def test_a_lost_run_and_a_dead_child(queue, url):
    with Session(url) as session:
        [(lost,)] = session.register().sql("SELECT towpath.enqueue('t', on_crash => 'dlq')")
        [other] = session.add(1)
        for id in session.claim():
            session.expire(id)
        session.recover()
        assert [session.job(id).status for id in (lost, other)] == ["dlq", "retrying"]
    queue.register("dies", die, executor="process", on_crash="dlq")
    await queue.start_worker()
    job = await ended(queue, await queue.enqueue("dies"))
    assert (job.status, job.attempts) == ("dlq", 1)
    with pytest.raises(InvalidInput, match="on_crash must be one of"):
        NewJob("t", on_crash="dead")


async def test_a_timeout_is_final_and_an_error_a_deferral_or_a_parking_is_not(queue, sql):
    seen = []

    @queue.register("t", on_crash="dlq", timeout=0.5)
    async def handler(job):
        seen.append(job.runs)
        if job.runs == 0:
            raise KeyError
        if job.runs == 1:
            job.move_to_delayed(0)
        await job.sleep("rest", 3600)
        await asyncio.Event().wait()

    sql("SELECT towpath.enqueue('t')")  # so that it is the worker's declaration that counts
    [job] = await drain(queue, skip_delays=True, raise_errors=False)
    assert (job.status, seen) == ("dlq", [0, 1, 2, 3])


@pytest.mark.parametrize(
    ("place", "status"),
    [("code", "dlq"), ("step", "dlq"), ("wait", "pending"), ("thread's step", "pending")],
)
async def test_a_shutdown(queue, place, status):
    reached = threading.Event()

    async def hang():
        reached.set()
        await asyncio.Event().wait()

    async def handler(job):
        if place == "wait":
            async with asyncio.timeout(3600):
                reached.set()
                await job.wait_for("go")
        await (hang() if place == "code" else job.step("pay", hang))

    def plain(job):
        def pay():
            reached.set()
            until_sync(lambda: interruption_of(job))

        job.sync.step("pay", pay)
        job.sync.step("ship", int)

    queue.register("t", plain if place == "thread's step" else handler, on_crash="dlq")
    added = await queue.enqueue("t")
    await queue.start_worker()
    await until(reached.is_set)

    async def stays():
        return place != "wait" or "It stays" in await queue.explain(added.id)

    await until(stays)
    await queue.stop_worker(timeout=0)
    job = await queue.get_job(added.id)
    assert job.status == status
    if status == "dlq":
        assert "cut off by a shutdown" in job.last_error
    else:
        assert await outcomes(queue, added) == ["released"]
