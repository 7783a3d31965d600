import asyncio
import contextvars
import dataclasses
import logging
import threading
from datetime import date, timedelta

import pytest

from towpath import Fatal, InvalidInput, JobNotFound, NewJob, Queue, TowpathError, current_job
from towpath.model.backoff import default_backoff

from tests.support import PATIENCE, ended, idle, outcomes, reaches, until


async def test_an_async_handler_gets_its_job_and_its_result_is_kept(queue):
    seen = []

    @queue.register("add")
    async def add(job):
        seen.append((job, current_job(), threading.current_thread()))
        return sum(job.payload)

    await queue.start_worker()
    added = await queue.enqueue("add", [1, 2], queue="sums")
    info = await ended(queue, added)
    [(job, current, thread)] = seen
    [worker] = await queue.get_workers()
    assert (info.status, info.result, info.attempts) == ("completed", 3, 1)
    assert (job.id, job.type, job.queue, job.attempt) == (added.id, "add", "sums", 1)
    assert (job.cursor, job.deferrals, job.worker_id) == (None, 0, worker.id)
    assert job.enqueued_at == job.scheduled_for == info.enqueued_at
    assert (current, thread) == (job, threading.current_thread())
    [run] = await queue.history(added.id)
    assert (run.number, run.worker_id, run.outcome, run.error) == (1, worker.id, "completed", None)
    assert info.enqueued_at <= run.started_at <= run.ended_at


def test_everything_works_with_no_event_loop(url):
    with Queue(url) as queue:
        queue.register("plain", lambda job: [current_job().id, threading.current_thread().daemon])
        queue.register("hidden", lambda job: asyncio.sleep(0, "awaited"))
        queue.sync.start_worker(concurrency=2)
        plain, hidden = queue.sync.enqueue_many([NewJob("plain"), NewJob("hidden")])
        assert queue.sync.wait(plain.id, PATIENCE).result == [plain.id, True]
        assert queue.sync.wait(hidden.id, PATIENCE).result == "awaited"
    with pytest.raises(TowpathError, match="outside a handler"):
        current_job()


async def test_higher_priority_starts_first_across_queues_and_ties_go_in_order(queue):
    order = []
    queue.register("t", lambda job: order.append(job.payload))
    await queue.enqueue_many([
        NewJob("t", "low", priority=-1, queue="a"), NewJob("t", "first", queue="a"),
        NewJob("t", "second", queue="a"), NewJob("t", "high", priority=5, queue="a"),
        NewJob("t", "highest", priority=2**31 - 1, queue="b"),
    ])  # fmt: skip
    await queue.run_worker(burst=True)
    assert order == ["highest", "high", "first", "second", "low"]


async def test_at_equal_priority_queues_take_turns(queue):
    order = []
    queue.register("t", lambda job: order.append(job.queue))
    await queue.enqueue_many([NewJob("t", queue="flood")] * 30 + [NewJob("t", queue="quiet")] * 3)
    await queue.run_worker(burst=True)
    assert order[:6].count("quiet") == 3


async def test_a_worker_takes_only_from_its_queues(queue):
    queue.register("t", lambda job: None)
    await queue.enqueue_many([NewJob("t", queue="mine"), NewJob("t", queue="other")])
    await queue.run_worker(queues=["mine"], burst=True)
    assert ((await queue.stats("mine")).completed, (await queue.stats("other")).pending) == (1, 1)


@pytest.mark.parametrize("kind", ["async", "plain"])
async def test_a_worker_fills_its_slots_and_claims_no_more(queue, kind):
    release, started = threading.Event(), []

    async def waits(job):
        started.append(job.id)
        await until(release.is_set)

    def blocks(job):
        started.append(job.id)
        release.wait(PATIENCE)

    queue.register("t", waits if kind == "async" else blocks)
    await queue.enqueue_many([NewJob("t")] * 100)
    await queue.start_worker(concurrency=40, polling_interval=0.01)
    await until(lambda: len(started) == 40)
    stats = await queue.stats()
    assert (stats.processing, stats.pending) == (40, 60)
    release.set()
    await idle(queue)
    assert len(set(started)) == len(started) == 100


async def test_several_workers_run_each_job_once(url, queue):
    ran = []
    workers = [Queue(url) for _ in range(4)]
    for worker in workers:
        worker.register("t", lambda job: ran.append(job.id))
        await worker.start_worker(concurrency=7)
    added = await queue.enqueue_many([NewJob("t")] * 1500)
    await idle(queue)
    for worker in workers:
        await worker.close()
    assert sorted(ran) == [a.id for a in added]


async def test_new_and_delayed_jobs_start_without_waiting_for_a_poll(queue):
    queue.register("t", lambda job: None)
    await queue.start_worker(polling_interval=3600, recovery_interval=3600)
    for delay in (None, 0.2, None, 0.05):
        job = await ended(queue, await queue.enqueue("t", delay=delay))
        assert job.started_at >= job.scheduled_for


async def test_a_failing_job_is_retried_and_then_goes_to_the_dlq(queue):
    attempts = []

    @queue.register("t")
    async def fails(job):
        attempts.append((job.attempt, job.scheduled_for))
        raise ValueError(f"try {job.attempt}")

    await queue.start_worker()
    added = await queue.enqueue("t")
    job = await ended(queue, added)
    assert (job.status, job.attempts, job.last_error) == ("dlq", 3, "ValueError: try 3")
    assert attempts == [(n, job.scheduled_for) for n in (1, 2, 3)]
    history = await queue.history(added.id)
    assert [(run.number, run.outcome) for run in history] == [(n, "failed") for n in (1, 2, 3)]
    assert history[0].traceback.splitlines()[1].endswith("in fails")
    assert (await queue.stats()).dlq == 1


async def test_the_default_backoff_doubles_from_ten_seconds_up_to_an_hour(url):
    async with Queue(url) as queue:
        queue.register("t", lambda job: 1 / 0)
        await queue.start_worker()
        added = await queue.enqueue("t", max_attempts=9)
        for attempt, wait in ((1, 10), (2, 20)):
            await until(lambda n=attempt: _failures(queue, added, n))
            job, [*_, run] = await queue.get_job(added.id), await queue.history(added.id)
            assert 0.89 * wait <= (job.due_at - run.ended_at).total_seconds() <= wait
            assert (job.status, (await queue.stats()).failed) == ("retrying", 1)
            await queue.run_now(added.id)
    assert 3240 <= default_backoff(10) <= 3600
    assert 3240 <= default_backoff(10**9) <= 3600


async def _failures(queue, added, count):
    return await outcomes(queue, added) == ["failed"] * count


async def test_a_handlers_own_retry_wins_and_a_broken_one_falls_back(queue):
    queue.register("own", lambda job: 1 / 0, retry=lambda attempt: timedelta(hours=attempt + 1))
    queue.register("broken", lambda job: 1 / 0, retry=lambda attempt: "soon")
    await queue.start_worker()
    for type, wait in (("own", 7200), ("broken", 10)):
        job = await reaches(queue, (await queue.enqueue(type)).id, "retrying")
        [run] = await queue.history(job.id)
        assert (job.due_at - run.ended_at).total_seconds() == pytest.approx(wait, rel=0.11)


async def test_fatal_goes_straight_to_the_dlq(queue):
    @queue.register("t")
    async def fatal(job):
        raise Fatal("card declined")

    await queue.start_worker()
    job = await ended(queue, await queue.enqueue("t"))
    assert (job.status, job.attempts, job.last_error) == ("dlq", 1, "Fatal: card declined")


class Unprintable(Exception):
    def __str__(self):
        raise SystemExit

    def __bool__(self):
        return False


@pytest.mark.parametrize("kind", ["async", "plain"])
async def test_a_handler_may_end_in_any_way_and_the_worker_keeps_its_slot(queue, kind):
    endings = [SystemExit(1), KeyboardInterrupt(), asyncio.CancelledError(), GeneratorExit(),
               StopIteration(), MemoryError(), Unprintable(), ValueError("\0 \ud800"),
               BaseExceptionGroup("many", [SystemExit()])]  # fmt: skip

    def plain(job):
        raise endings[job.payload]

    async def asynchronous(job):
        plain(job)

    queue.register("t", plain if kind == "plain" else asynchronous, max_attempts=1)
    await queue.start_worker()
    added = await queue.enqueue_many(NewJob("t", n) for n in range(len(endings)))
    jobs = [await ended(queue, each) for each in added]
    assert {job.status for job in jobs} == {"dlq"}
    assert jobs[7].last_error == r"ValueError: \x00 \ud800"


async def test_a_huge_error_is_cut_and_the_cut_is_marked(queue):
    @queue.register("t", max_attempts=1)
    def shouts(job):
        raise ValueError("é" * 5_000_000 + " the end")

    await queue.start_worker()
    job = await ended(queue, await queue.enqueue("t"))
    [run] = await queue.history(job.id)
    assert len((run.error + run.traceback).encode()) <= 32 * 1024
    assert "cut from 5,000,020 characters" in run.error
    assert run.error.endswith("the end")


async def test_a_result_takes_its_json_form_or_ends_the_job_with_no_rerun(queue):
    @dataclasses.dataclass
    class Report:
        day: date
        rows: tuple

    queue.register("rich", lambda job: {1: Report(date(2026, 1, 2), (1, 2))})
    queue.register("opaque", lambda job: [object()])
    await queue.start_worker()
    rich = await ended(queue, await queue.enqueue("rich"))
    assert rich.result == {"1": {"day": "2026-01-02", "rows": [1, 2]}}
    opaque = await ended(queue, await queue.enqueue("opaque"))
    assert (opaque.status, opaque.attempts) == ("dlq", 1)
    assert "succeeded, but its result[0] is of type object" in opaque.last_error


async def test_a_timeout_interrupts_an_async_handler_and_uses_an_attempt(queue):
    @queue.register("t", timeout=0.05, max_attempts=2)
    async def hangs(job):
        await asyncio.Event().wait()

    await queue.start_worker()
    added = await queue.enqueue("t")
    assert "timeout of 0.05 s" in (await ended(queue, added)).last_error
    assert await outcomes(queue, added) == ["timed_out", "timed_out"]
    assert "in hangs" in (await queue.history(added.id))[0].traceback


async def test_a_thread_is_told_of_its_timeout_and_keeps_its_slot_until_it_returns(queue):
    jobs, release = [], threading.Event()
    queue.register("t", lambda job: (jobs.append(job), release.wait(PATIENCE)), max_attempts=1)
    await queue.start_worker(polling_interval=0.01)
    first, second = await queue.enqueue_many([NewJob("t", timeout=0.05), NewJob("t")])
    await until(lambda: jobs and jobs[0].interrupted == "timed_out")
    assert [(await queue.get_job(a.id)).status for a in (first, second)] == [
        "processing",
        "pending",
    ]
    release.set()
    assert [(await ended(queue, a)).status for a in (first, second)] == ["dlq", "completed"]


async def test_a_waiting_job_can_be_cancelled_once(queue):
    for options in ({}, {"delay": 60}):
        added = await queue.enqueue("t", **options)
        assert await queue.cancel(added.id) is True
        assert await queue.cancel(added.id) is False
        assert (await ended(queue, added)).status == "cancelled"
    stats = await queue.stats()
    assert (stats.cancelled, stats.pending) == (2, 0)


async def test_cancelling_a_running_job_interrupts_it_and_waits_for_its_clean_up(queue):
    started, cleaning, cleaned = asyncio.Event(), asyncio.Event(), asyncio.Event()

    @queue.register("t")
    async def slow_to_stop(job):
        try:
            started.set()
            await asyncio.Event().wait()
        finally:
            cleaning.set()
            await cleaned.wait()

    await queue.start_worker(lease_duration=3600)  # so no heartbeat falls due
    added = await queue.enqueue("t")
    await started.wait()
    assert await queue.cancel(added.id)
    await until(cleaning.is_set)
    assert (await queue.get_job(added.id)).status == "processing"
    cleaned.set()
    assert (await ended(queue, added)).status == "cancelled"
    assert await outcomes(queue, added) == ["cancelled"]


async def test_wait_times_out_and_unknown_ids_are_named(queue):
    added = await queue.enqueue("t")
    with pytest.raises(TimeoutError, match="still pending"):
        await queue.wait(added.id, timeout=0.02)
    assert await queue.get_job(404) is None
    for call in (queue.wait, queue.cancel, queue.replay, queue.history, queue.purge, queue.run_now):
        with pytest.raises(JobNotFound, match="no job 404"):
            await call(404)
        with pytest.raises(InvalidInput, match="job_id"):
            await call("1")


async def test_a_job_with_no_handler_spends_nothing_and_waits_for_a_worker_that_has_one(
    queue, url, caplog
):
    added = await queue.enqueue("new", max_attempts=1)
    await queue.run_worker(burst=True)
    await queue.start_worker(polling_interval=0.01)
    job = await queue.get_job(added.id)
    assert (job.status, job.attempts, await queue.history(added.id)) == ("pending", 0, [])
    assert job.waiting_for == "a worker that has its handler"
    assert caplog.text.count("no handler for 'new'") == 1
    async with Queue(url) as newer:
        newer.register("new", lambda job: job.attempt)
        await newer.start_worker()
        assert (await ended(queue, added)).result == 1


async def test_a_job_that_finds_no_taker_ends_in_the_dlq_with_that_reason(url):
    async with Queue(url, unhandled_timeout=0.1) as queue:
        await queue.start_worker()
        job = await ended(queue, await queue.enqueue("typo"))
    assert job.status == "dlq"
    assert "no worker had a handler for 'typo'" in job.last_error


async def test_context_variables_do_not_leak_between_jobs(queue):
    variable = contextvars.ContextVar("tenant", default=None)

    def swap(job):
        before = variable.get()
        variable.set(job.id)
        return before

    queue.register("t", swap)
    await queue.start_worker()
    assert [(await ended(queue, await queue.enqueue("t"))).result for _ in range(3)] == [None] * 3


async def test_logs_carry_the_jobs_id_and_type(queue, caplog):
    caplog.set_level(logging.INFO, "towpath")
    queue.register("t", lambda job: 1 / (job.attempt - 1))
    added = await queue.enqueue("t")
    await queue.run_worker(burst=True)
    records = [r for r in caplog.records if getattr(r, "job_id", None) == added.id]
    assert [(r.levelname, r.job_type) for r in records] == [("WARNING", "t"), ("INFO", "t")]
    assert records[0].exc_info[0] is ZeroDivisionError
