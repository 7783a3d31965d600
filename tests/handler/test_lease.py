import asyncio
from datetime import timedelta

import pytest

from towpath import InvalidInput, LeaseHeld, LeaseLost, NewJob

from tests.support import ended, idle, outcomes, until, until_sync


async def test_a_lease_admits_its_limit_and_its_tokens_rise(queue):
    async with queue.lease("p", limit=2) as first, queue.lease("p", limit=2) as second:
        assert first.token < second.token
        assert [held.token for held in await queue.get_leases()] == [first.token, second.token]
        with pytest.raises(LeaseHeld, match="'p' is held"):
            await queue.lease("p", limit=2).__aenter__()
        async with queue.lease("another name"):
            pass
    assert await queue.get_leases() == []


def test_a_lease_is_renewed_while_blocking_code_runs_and_released_on_any_exit(queue):
    def outlives_its_first_term():
        with queue.lease("p", ttl=1.5):
            [first] = queue.sync.get_leases()
            until_sync(lambda: queue.sync.get_leases()[0].expires_at > first.expires_at)
            raise KeyError

    with pytest.raises(KeyError):
        outlives_its_first_term()
    assert queue.sync.get_leases() == []


async def test_a_cool_down_keeps_everyone_out_after_the_release(queue):
    async with queue.lease("p", limit=9) as lease:
        lease.cool_down(3600)
    with pytest.raises(LeaseHeld, match="cooling down"):
        await queue.lease("p", limit=9).__aenter__()
    with pytest.raises(InvalidInput, match="inside"):
        lease.cool_down(1)


async def test_a_holder_that_lost_its_lease_is_interrupted_and_leaves_the_next_alone(queue, sql):
    async def loses_it():
        async with queue.lease("p", ttl=1.5):
            sql("UPDATE towpath.lease SET token = token + 1000, expires_at = 'tomorrow'::date + 1")
            await asyncio.Event().wait()

    with pytest.raises(LeaseLost):
        await loses_it()
    assert asyncio.current_task().cancelling() == 0
    assert len(await queue.get_leases()) == 1


async def test_a_caller_cancelled_while_acquiring_leaves_nothing_held(queue, sql):
    await queue.stats()
    [(before,)] = sql("SELECT nextval('towpath.tick')")
    acquiring = asyncio.create_task(queue.lease("p", ttl=3600).__aenter__())
    await asyncio.sleep(0)
    acquiring.cancel()
    await until(lambda: sql("SELECT last_value FROM towpath.tick")[0][0] > before)

    async def is_free():
        try:
            async with queue.lease("p"):
                return True
        except LeaseHeld:
            return False

    await until(is_free)


async def test_contention_defers_only_that_job_and_costs_no_attempt(queue):
    inside, most = set(), []

    @queue.register("t", max_attempts=1)
    async def calls_provider(job):
        async with job.lease("provider", limit=2):
            inside.add(job.id)
            most.append(len(inside))
            await until(lambda: _someone_was_deferred(queue))
            inside.discard(job.id)

    await queue.enqueue_many([NewJob("t")] * 5)
    await queue.start_worker(concurrency=5)
    assert (await idle(queue)).completed == 5
    assert max(most) == 2


async def _someone_was_deferred(queue):
    return any(job.deferrals for job in await queue.get_jobs())


async def test_a_lease_is_released_before_a_deferral_and_a_cool_down_sets_the_next_try(queue):
    @queue.register("limited")
    def hears_429(job):
        with job.lease("provider") as lease:
            lease.cool_down(3600)
            job.move_to_delayed(0)

    added = await queue.enqueue("limited")
    await queue.run_worker(burst=True)
    job = await queue.get_job(added.id)
    assert await outcomes(queue, added) == ["deferred", "deferred"]
    assert timedelta(seconds=3600) < job.due_at - job.enqueued_at < timedelta(seconds=3700)
    assert [held.cooling for held in await queue.get_leases()] == [True]


async def test_a_lease_that_a_handler_never_left_ends_with_its_run(queue):
    queue.register("t", lambda job: job.lease("p").__enter__().token)
    await queue.start_worker()
    await ended(queue, await queue.enqueue("t"))
    assert "p" not in [held.name for held in await queue.get_leases()]


async def test_a_ttl_shorter_than_the_jobs_own_lease_is_refused(queue):
    queue.register("t", lambda job: job.lease("p", ttl=60), max_attempts=1)
    await queue.start_worker()
    job = await ended(queue, await queue.enqueue("t", lease_duration=120))
    assert "shorter than this job's own lease of 120 s" in job.last_error


async def test_losing_a_named_lease_interrupts_the_handler_at_no_cost(queue, sql):
    tokens = []

    @queue.register("t", max_attempts=1)
    async def holds(job):
        async with job.lease("p") as lease:
            tokens.append(lease.token)
            if len(tokens) == 1:
                sql("DELETE FROM towpath.lease WHERE name = 'p'")
                await asyncio.Event().wait()

    await queue.start_worker(lease_duration=2)
    added = await queue.enqueue("t")
    await ended(queue, added)
    assert await outcomes(queue, added) == ["released", "completed"]


async def test_a_database_that_cannot_answer_costs_a_lease_or_a_report_no_attempt(
    queue, sql, caplog
):
    sql("""
        CREATE FUNCTION full_disk() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE disk_full;
        END'; CREATE TRIGGER full_disk BEFORE UPDATE OF progress ON towpath.job EXECUTE FUNCTION
        full_disk(); CREATE TRIGGER full_disk BEFORE INSERT ON towpath.lease EXECUTE FUNCTION
        full_disk()
    """)

    @queue.register("t", max_attempts=1)
    async def guarded(job):
        await job.progress("starting")
        async with job.lease("p"):
            pass

    await queue.start_worker(lease_duration=2)
    added = await queue.enqueue("t")
    await until(lambda: "('t') is waiting for the database" in caplog.text)
    sql("DROP FUNCTION full_disk CASCADE")
    await ended(queue, added)
    assert await outcomes(queue, added) == ["completed"]


async def test_a_block_in_another_task_is_stopped_before_its_lease_ends_with_the_run(queue):
    inside, held_when_stopped = asyncio.Event(), []

    async def guarded(job):
        async with job.lease("a"):
            try:
                inside.set()
                await asyncio.Event().wait()
            finally:
                held_when_stopped.extend(held.name for held in await queue.get_leases())

    async def gives_up(job):
        await inside.wait()
        job.move_to_delayed(3600)

    @queue.register("t")
    async def both(job):
        await asyncio.gather(guarded(job), gives_up(job))

    added = await queue.enqueue("t")
    await queue.run_worker(burst=True)
    assert "a" in held_when_stopped
    assert await outcomes(queue, added) == ["deferred"]


async def test_a_job_that_would_wait_for_itself_is_told_so(queue):
    @queue.register("t", max_attempts=1)
    async def nests(job):
        async with job.lease("p", limit=2), job.lease("p", limit=2), job.lease("p", limit=2):
            pass

    await queue.start_worker()
    assert "waiting for itself" in (await ended(queue, await queue.enqueue("t"))).last_error
