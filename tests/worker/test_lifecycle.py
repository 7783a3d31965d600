import asyncio
import contextlib
import gc
import os
import socket
import threading

import pytest

from towpath import InvalidInput, NewJob, Ordering, Queue, Scheduler, TowpathError
from towpath.worker import collector

from tests.support import BACKENDS, PATIENCE, ended, outcomes, reaches, until, until_sync


async def test_the_register_shows_a_worker_online_and_then_offline(queue):
    queue.register("t", print)
    await queue.start_worker(queues=["b", "a"], concurrency=3, heartbeat_interval=0.02)
    [worker] = await queue.get_workers()
    assert (worker.host, worker.pid, worker.online) == (socket.gethostname(), os.getpid(), True)
    assert (worker.queues, worker.types, worker.concurrency) == (["a", "b"], ["t"], 3)

    async def has_beaten():
        return (await queue.get_workers())[0].heartbeat_at > worker.heartbeat_at

    await until(has_beaten)
    await queue.stop_worker()
    await queue.stop_worker()
    [worker] = await queue.get_workers()
    assert not worker.online
    assert worker.stopped_at


async def test_stopping_claims_no_more_and_renews_leases_until_running_jobs_end(queue, sql):
    release, begun = asyncio.Event(), []
    queue.register("t", lambda job: begun.append(job) or release.wait())
    first, second = await queue.enqueue_many([NewJob("t"), NewJob("t")])
    await queue.start_worker(heartbeat_interval=0.02)
    await until(lambda: begun)
    stopping = asyncio.create_task(queue.stop_worker())
    [(beat,)] = sql("SELECT beat FROM towpath.worker")
    await until(lambda: sql("SELECT beat FROM towpath.worker")[0][0] > beat + 3)
    assert not stopping.done()
    release.set()
    await stopping
    assert [(await queue.get_job(a.id)).status for a in (first, second)] == ["completed", "pending"]


async def test_past_the_timeout_jobs_are_handed_back_first_in_line_with_no_attempt_spent(queue):
    runs = []

    @queue.register("t", max_attempts=1)
    async def hangs_once(job):
        runs.append((job.payload, job.attempt))
        if len(runs) == 1:
            await asyncio.Event().wait()

    first, _ = await queue.enqueue_many([NewJob("t", "first"), NewJob("t", "second")])
    await queue.start_worker()
    await until(lambda: runs)
    await queue.stop_worker(timeout=0.01)
    assert (await queue.get_job(first.id)).status == "pending"
    await queue.run_worker(burst=True)
    assert runs == [("first", 1), ("first", 1), ("second", 1)]
    assert await outcomes(queue, first) == ["released", "completed"]


async def test_a_thread_that_outlasts_the_shutdown_keeps_its_lease_and_is_recorded(queue, caplog):
    started, release = threading.Event(), threading.Event()
    queue.register("t", lambda job: started.set() or release.wait(PATIENCE))
    added = await queue.enqueue("t")
    await queue.start_worker()
    await until(started.is_set)
    await queue.stop_worker(timeout=0)
    assert "has not stopped" in caplog.text
    assert (await queue.get_job(added.id)).status == "processing"
    release.set()
    assert (await ended(queue, added)).status == "completed"


async def test_a_handler_can_stop_its_own_worker(queue):
    queue.register("t", lambda job: queue.sync.stop_worker())
    added = await queue.enqueue("t")
    await queue.run_worker()
    assert (await queue.get_job(added.id)).status == "completed"


def test_a_worker_follows_one_event_loop_after_another(url):
    queue = Queue(url)
    queue.register("t", lambda job: job.payload)

    async def once(n):
        await queue.start_worker()
        return (await ended(queue, await queue.enqueue("t", n))).result

    with queue:
        assert [asyncio.run(once(n)) for n in range(2)] == [0, 1]
        assert [worker.online for worker in queue.sync.get_workers()] == [False, False]


def test_closing_leaves_no_thread_or_connection(url, sql):
    before = set(threading.enumerate())
    with Queue(url) as queue:
        queue.register("t", lambda job: None)
        queue.sync.start_worker(concurrency=3)
        queue.sync.wait(queue.sync.enqueue("t").id, PATIENCE)
    until_sync(lambda: set(threading.enumerate()) <= before and not sql(f"SELECT 1 {BACKENDS}"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lease_duration": 5, "heartbeat_interval": 6}, "must be shorter than lease_duration"),
        ({"concurrency": 0}, "concurrency"),
        ({"queues": "emails"}, "a list of names"),
        ({"queues": []}, "a list of names"),
        ({"global_concurrency": 2}, "stored with a queue"),
        ({"polling_interval": 0}, "polling_interval"),
        ({"concurency": 2}, "Did you mean concurrency"),
    ],
)
async def test_bad_worker_options_are_refused(options, message):
    with pytest.raises(InvalidInput, match=message):
        await Queue("not even a URL").start_worker(**options)


async def test_a_queue_runs_one_worker_at_a_time(queue):
    await queue.start_worker()
    with pytest.raises(TowpathError, match="already runs a worker"):
        await queue.start_worker()


async def test_a_hook_that_fails_keeps_the_worker_from_starting(queue):
    @queue.around_worker
    def broken():
        raise KeyError("no credentials")
        yield

    with pytest.raises(KeyError):
        await queue.start_worker()
    assert await queue.get_workers() == []


DIES = """
import os, sys
from towpath import Queue
from towpath.worker import collector
queue = Queue(sys.argv[1])
queue.register("t", lambda job: os.kill(os.getpid(), 9))
queue.sync.run_worker(lease_duration=1)
"""


@pytest.mark.parametrize("by", ["worker", "scheduler"])
async def test_a_killed_workers_job_is_recovered_first_in_its_lane(queue, url, processes, by):
    order = []
    queue.register("t", lambda job: order.append((job.payload, job.attempt)))
    first, second = await queue.enqueue_many(
        NewJob("t", n, ordering=Ordering("k"), max_attempts=1) for n in range(2)
    )
    assert processes.start("-c", DIES, url).wait(PATIENCE) == -9
    if by == "scheduler":
        async with Scheduler(queue, recovery_interval=0.05):
            await reaches(queue, first.id, "retrying")
    await queue.start_worker(recovery_interval=0.05 if by == "worker" else 3600)
    await ended(queue, second)
    assert order == [(0, 1), (1, 1)]
    assert await outcomes(queue, first) == ["crashed", "completed"]
    crashed = (await queue.get_workers())[1]
    assert (crashed.online, crashed.stopped_at) == (False, None)


async def test_a_jobs_own_short_lease_is_renewed_at_its_own_pace(queue, sql):
    release = asyncio.Event()
    queue.register("t", lambda job: release.wait())
    await queue.start_worker(lease_duration=3600, recovery_interval=0.05)
    added = await queue.enqueue("t", lease_duration=2)
    outlived = """SELECT 1 FROM towpath.running r, towpath.worker w
                  WHERE r.lease = 2 AND heartbeat_at > r.started_at + '2 s'"""
    await until(lambda: sql(outlived))
    release.set()
    await ended(queue, added)
    assert await outcomes(queue, added) == ["completed"]


@pytest.mark.parametrize(("own", "during"), [(700, 25_000), (0, 0), (90_000, 90_000)])
async def test_the_collector_has_room_for_the_runs_only_while_the_worker_runs(queue, own, during):
    before = gc.get_threshold()
    gc.set_threshold(own)
    try:
        await queue.start_worker(concurrency=500)
        assert gc.get_threshold()[0] == during
        await queue.stop_worker()
        assert gc.get_threshold()[0] == own
    finally:
        gc.set_threshold(*before)


def test_the_collector_is_as_before_once_two_overlapping_workers_have_stopped():
    before = gc.get_threshold()
    with contextlib.ExitStack() as second:
        with collector.room_for(100):
            second.enter_context(collector.room_for(200))
        assert gc.get_threshold()[0] == 10_000
    assert gc.get_threshold() == before
