"""What becomes of a job whose producer, handler or operator has set nothing."""

import asyncio
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest

from towpath import (
    Dedup,
    Fatal,
    InvalidInput,
    NewJob,
    Ordering,
    Queue,
    Quota,
    Rate,
    WrongStatus,
    current_job,
)
from towpath.model.backoff import retry_delay
from towpath.storage.calls import maintenance
from towpath.testing import drain, enqueued

from tests.support import ended, outcomes, reaches, until


async def settle(queue):
    return await drain(queue, skip_delays=True, raise_errors=False, max_runs=30)


def fail(job):
    raise Fatal("as planned")


@pytest.mark.parametrize("call", ["cancel_all", "replay_all", "purge_all", "update_all"])
async def test_a_call_that_changes_jobs_refuses_none(queue, call):
    added = await queue.enqueue("mail")
    changes = [{"priority": 1}] * (call == "update_all")
    with pytest.raises(InvalidInput, match="dedup is None"):
        await getattr(queue, call)(*changes, type="mail", dedup=None)
    assert [job.id for job in await queue.get_jobs(dedup=None, status="pending")] == [added.id]


async def test_a_list_in_a_filter_must_be_equal(queue):
    lists = [[3, 7], [7, 3], [3, 7, 9], [3]]
    await queue.enqueue_many(NewJob("t", {"call": {"args": each, "n": 1}}) for each in lists)
    assert await queue.cancel_all(payload={"call": {"args": [3, 7]}}) == 1
    assert [job.payload["call"]["args"] for job in await queue.get_jobs(status="cancelled")] == [
        [3, 7]
    ]


async def test_an_empty_page_means_that_there_is_none(queue, sql):
    rare = await queue.enqueue("rare")
    # Bare rows, which a search has to walk past like any others.
    sql(
        "INSERT INTO towpath.job (id, enqueued_at, scheduled_for, priority, queue, type, payload)"
        " SELECT nextval('towpath.tick'), now(), now(), 0, 'q', 't', '1'"
        " FROM generate_series(1, 150000)"
    )
    assert [job.id for job in await queue.get_jobs(type="rare")] == [rare.id]
    sql("DELETE FROM towpath.job WHERE type = 't'")


@pytest.mark.parametrize("ending", ["fails", "times out", "expires"])
async def test_the_workers_declarations_apply_where_the_producer_gave_none(queue, sql, ending):
    @queue.task(name="alert", priority=3)
    def alert(job_id: int): ...

    @queue.task(name="charge", max_attempts=1, timeout=0.05, on_failure=alert)
    async def charge():
        await asyncio.sleep(3600 if ending == "times out" else 0)
        raise ConnectionError

    expires = ", expires_at => now()" * (ending == "expires")
    [(job_id,)] = sql(f"SELECT towpath.enqueue('charge'{expires})")
    await settle(queue)
    job, hook = await enqueued(queue)
    assert (hook.type, hook.payload, hook.priority) == ("alert", {"job_id": job_id}, 3)
    if ending != "expires":
        assert (job.status, job.attempts, job.max_attempts) == ("dlq", 1, 1)


async def test_what_the_producer_gave_wins(queue, sql):
    queue.register("t", lambda job: 1 / 0, max_attempts=1)
    sql("SELECT towpath.enqueue('t', max_attempts => 3)")
    assert [job.attempts for job in await settle(queue)] == [3]


async def test_a_job_of_a_declared_type_waits_for_its_fleet(url):
    async with Queue(url, unhandled_timeout=0.01) as queue:

        @queue.declare(name="render")
        def render() -> None: ...

        declared, unknown = await render.enqueue(), await queue.enqueue("unknown", delay=0.2)
        await queue.start_worker(polling_interval=0.02)
        assert (await ended(queue, unknown)).status == "dlq"
        assert (await queue.get_job(declared.id)).ended_at is None


@pytest.mark.parametrize("line", ["quota", "lease"])
@pytest.mark.parametrize("stays", [False, True])
async def test_a_job_expires_in_the_line_that_it_joins_first(queue, sql, line, stays):
    quota, sent = Quota("sms", requests=Rate(1, 3600)), []

    @queue.register("code")
    async def code(job):
        async with asyncio.timeout(3600 if stays else None):
            async with job.spend(quota, requests=1) if line == "quota" else job.lease("sms"):
                sent.append(job.id)

    async with queue.spend(quota, requests=1), queue.lease("sms"):
        added = await queue.enqueue("code", expires=3600)
        await queue.start_worker(recovery_interval=3600, polling_interval=0.05)
        await until(lambda: sql("SELECT FROM towpath.wait WHERE awaited"))
        await reaches(queue, added.id, "processing" if stays else "pending")
        sql("UPDATE towpath.job SET expires_at = now(); DELETE FROM towpath.expiry")
        await queue.set_quota("sms", requests=Rate(10, 3600))
    assert ((await ended(queue, added)).status, sent) == ("cancelled", [])


async def test_a_job_that_has_begun_its_work_does_not_expire(queue, sql):
    quota = Quota("sms", requests=Rate(1, 3600))

    @queue.register("t")
    async def handler(job):
        for number in range(2):
            async with job.spend(quota, requests=1):
                await job.step(f"send {number}", lambda: None)

    await queue.enqueue("t", expires=3600)
    await drain(queue)
    sql("UPDATE towpath.job SET expires_at = now()")
    assert [job.status for job in await settle(queue)] == ["completed"]


@pytest.mark.parametrize(("cursors", "runs"), [([5], 3), ([1, 2], 3), (None, 8)])
async def test_only_progress_renews_attempts(queue, cursors, runs):
    seen = []

    @queue.register("t")
    async def handler(job):
        for cursor in cursors or [min((job.cursor or 0) + 1, 6)]:
            await job.checkpoint(cursor)
        seen.append(job.attempt)
        raise ConnectionError

    added = await queue.enqueue("t", max_attempts=3)
    assert [job.status for job in await settle(queue)] == ["dlq"]
    assert (len(await outcomes(queue, added)), seen[-3:]) == (runs, [1, 2, 3])


def prune(session):
    while session.run(maintenance.prune_jobs(0, 100)):
        pass


def test_a_job_is_kept_for_its_failure_hook(sessions):
    worker, *_ = sessions
    job = worker.enqueue(on_failure="t")
    worker.on_job("cancel", job.id)
    prune(worker)
    assert worker.job(job.id).status == "cancelled"
    assert len(worker.drain()) == 1
    worker.sql("UPDATE towpath.kept SET retry_at = now()")
    prune(worker)
    assert worker.job(job.id) is None


def test_a_dependency_that_completes_before_the_commit_is_not_pruned_under_it(sessions):
    worker, producer, *_ = sessions
    first = worker.enqueue()
    second = producer.begin().enqueue(after=first)
    assert worker.drain() == [first.id]
    prune(worker)
    producer.commit()
    assert worker.drain() == [second.id]


@pytest.mark.parametrize("ending", ["completed", "cancelled"])
def test_a_throttled_duplicate_counts_as_its_job_ended_though_that_is_pruned(sessions, ending):
    worker, *_ = sessions
    throttled = NewJob("t", dedup=Dedup("k", "throttle", window=3600))
    [first] = worker.enqueue_many([throttled])
    worker.drain() if ending == "completed" else worker.on_job("cancel", first.id)
    prune(worker)
    assert worker.job(first.id) is None
    _, second = worker.enqueue_many([throttled, NewJob("t", after=throttled)])
    worker.drain()
    assert worker.job(second.id).status == ending


@pytest.mark.parametrize("way", ["joins", "enqueues", "enqueues a job that does"])
async def test_what_a_hook_starts_does_not_start_that_hook_again(url, way):
    async with Queue(url, on_failure="alert") as queue:
        queue.register("fails", fail)

        async def page(job):
            if way == "joins":
                await job.join("pages", [NewJob("fails")] * 2)
            await queue.enqueue("fails")

        async def forward(job):
            await queue.enqueue("page")

        queue.register("page", page)
        queue.register("alert", forward if "does" in way else page)
        await queue.enqueue("fails")
        await settle(queue)
        assert len(await enqueued(queue, "alert")) == 1


async def test_a_lane_that_a_dead_job_pauses_moves_only_whole(queue):
    queue.register("t", fail)
    lane = Ordering("a", on_dlq="pause")
    dead, behind = await queue.enqueue_many([NewJob("t", ordering=lane)] * 2)
    await settle(queue)
    for job in (dead, behind):
        with pytest.raises(WrongStatus, match="can move only whole"):
            await queue.update(job.id, queue="other")
    assert await queue.update_all({"queue": "other"}, lane="a") == 2
    assert await settle(queue) == []


async def test_replayed_ticks_that_must_not_overlap_do_not(queue):
    queue.register("t", fail)
    await queue.schedule("report", NewJob("t"), every=3600, overlap=False)
    for _ in range(3):
        last = await queue.run_schedule("report")
        await settle(queue)
    assert await queue.replay_all() == 1
    assert not (await queue.run_schedule("report")).created
    with pytest.raises(WrongStatus, match="must not overlap"):
        await queue.replay(last.id)


async def test_a_schedule_that_is_repaired_ticks_again(queue, sql, caplog):
    queue.register("t", lambda job: None)
    await queue.schedule("report", NewJob("t"), cron="* * * * *")
    sql("UPDATE towpath.schedule SET timezone = 'Nowhere/Land', next_at = now()")
    await queue.start_worker(recovery_interval=0.05)
    await until(lambda: "cannot fire the schedule" in caplog.text)
    await queue.schedule("report", NewJob("t"), every=0.1)
    await until(lambda: enqueued(queue))


class Limited(Exception):
    retry_after = 7200


def in_two_hours():
    return datetime.now(UTC) + timedelta(hours=2)


@pytest.mark.parametrize(
    ("retry", "seconds"),
    [
        (lambda attempt, err=None: err.retry_after, 7200),
        (lambda attempt, *, error: error.retry_after, 7200),
        (lambda attempt, base=2, exc=None: exc.retry_after * base, 14400),
        (lambda attempt, base=2: base, 2),
        (lambda attempt: in_two_hours(), 7200),
        (lambda attempt: format_datetime(in_two_hours(), usegmt=True), 7200),
        (lambda attempt: "7200", 7200),
        (lambda attempt: timedelta(seconds=-3), 0),
        (lambda attempt: datetime(2001, 1, 1, tzinfo=UTC), 0),
    ],
)
def test_a_retry_function_is_obeyed(retry, seconds):
    assert retry_delay(retry, 1, Limited()) == pytest.approx(seconds, rel=0.01)


@pytest.mark.parametrize(
    "retry", [lambda: 1, lambda a, b, c: 1, lambda attempt, cap=None: 1, asyncio.sleep]
)
def test_or_is_refused_when_it_is_declared(retry):
    with pytest.raises(InvalidInput, match="retry"):
        Queue(retry=retry)


async def test_a_pattern_for_queues_is_refused(queue):
    with pytest.raises(InvalidInput, match="no patterns"):
        await queue.start_worker(queues=["*"])


async def test_a_handler_that_waits_for_another_job_is_told_of_join(queue):
    @queue.task(max_attempts=1)
    async def parent():
        await queue.wait((await queue.enqueue(current_job().type, delay=3600)).id, timeout=0.01)

    await parent.enqueue()
    with pytest.raises(TimeoutError, match=r"job\.join"):
        await drain(queue)
