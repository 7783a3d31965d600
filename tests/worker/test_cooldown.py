"""One idle worker answers notifications for the others. None of them polls in these tests."""

import asyncio
import contextlib

import pytest

from towpath import NewJob, Queue
from towpath.api.core import core_of

from tests.support import ended, until

WORKERS = 6


def cooldown_of(queue):
    return core_of(queue).worker._engine._fetcher.cooldown


@pytest.fixture
async def fleet(url, queue, monkeypatch):
    """Workers of one slot, of which all but the first know that another is the responder."""
    monkeypatch.setattr("towpath.worker.fetching.cooldown._REST", 0)

    async def has_one_responder():
        if sum(not cooldown_of(each)._covered for each in queues) == 1:
            return not any(cooldown_of(each)._unanswered for each in queues)
        await ended(queue, await queue.enqueue("quick"))
        await asyncio.sleep(0.1)  # only to spare the database; the condition decides
        return False

    async def meet(job):
        await barrier.wait()

    barrier = asyncio.Barrier(WORKERS)
    async with contextlib.AsyncExitStack() as stack:
        queues = [await stack.enter_async_context(Queue(url)) for _ in range(WORKERS)]
        for each in queues:
            each.register("quick", lambda job: None)
            each.register("meet", meet)
            await each.start_worker(polling_interval=600, recovery_interval=600)
            stack.push_async_callback(each.stop_worker, 0)
        await until(lambda: all(core_of(q).worker._engine._listener.listening for q in queues))
        await until(has_one_responder)
        yield sorted(queues, key=lambda each: bool(cooldown_of(each)._covered))


async def test_the_others_leave_a_lone_job_to_the_responder(fleet, queue, monkeypatch):
    monkeypatch.setattr("towpath.worker.fetching.cooldown._DELAY_PER_WORKER", 600)
    looks = []
    for cooldown in map(cooldown_of, fleet):
        look = cooldown._fetch
        monkeypatch.setattr(cooldown, "_fetch", lambda name, look=look: looks.append(look(name)))
    for _ in range(20):
        await ended(queue, await queue.enqueue("quick"))
    assert 20 <= len(looks) < 20 * WORKERS / 2


async def test_all_of_them_come_for_a_burst(fleet, queue):
    for added in await queue.enqueue_many([NewJob("meet") for _ in range(WORKERS)]):
        assert (await ended(queue, added)).status == "completed"


async def test_all_of_them_come_for_jobs_that_race_with_notices(fleet, queue):
    for _ in range(3):
        added = []
        for _ in range(WORKERS):
            await queue.enqueue("quick")
            added.append(await queue.enqueue("meet"))
        for each in added:
            assert (await ended(queue, each)).status == "completed"


async def test_another_steps_in_when_the_responder_has_gone(fleet, queue):
    await fleet[0].close()
    assert (await ended(queue, await queue.enqueue("quick"))).status == "completed"


async def test_a_job_reaches_the_only_worker_that_can_run_it(fleet, queue):
    await fleet[-1].stop_worker()
    fleet[-1].register("rare", lambda job: None)
    await fleet[-1].start_worker(polling_interval=600)
    for _ in range(5):
        await ended(queue, await queue.enqueue("quick"))
        assert (await ended(queue, await queue.enqueue("rare"))).status == "completed"
