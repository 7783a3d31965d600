import asyncio
from datetime import UTC, datetime, timedelta

import psycopg
import pytest

from towpath import InvalidInput, JobNotFound, WrongStatus
from towpath.testing import drain

from tests.support import ended, until


async def test_an_early_event_is_kept_and_the_first_of_a_name_wins(queue):
    @queue.register("t")
    async def handler(job):
        values = [await job.wait_for(name) for name in ("none", "large")]
        await job.sleep("again", 60)
        return values

    added = await queue.enqueue("t")
    sent = [("none", None), ("none", 2), ("large", "\0" * 5000), ("unasked", 1)]
    assert [await queue.send_event(added.id, *each) for each in sent] == [True, False, True, True]
    [job] = await drain(queue, skip_delays=True)
    assert (job.result, job.deferrals) == ([None, "\0" * 5000], 1)
    with pytest.raises(WrongStatus, match="is completed"):
        await queue.send_event(added.id, "late")
    with pytest.raises(JobNotFound):
        await queue.send_event(added.id + 1000, "lost")
    with pytest.raises(InvalidInput, match="An event's value"):
        await queue.send_event(added.id, "bad", object())


async def test_a_timeout_is_an_answer_that_no_later_event_changes(queue):
    seen = []

    @queue.register("t")
    async def handler(job):
        try:
            seen.append(await job.wait_for("approval", timeout=timedelta(days=3)))
        except TimeoutError:
            seen.append("timed out")
        await job.wait_for("end")

    added = await queue.enqueue("t")
    [job] = await drain(queue, skip_delays=True)
    assert job.waiting_for == 'the event "approval"'
    assert job.due_at > datetime.now(UTC) + timedelta(days=2)
    [job] = await drain(queue, skip_timeouts=True)
    assert job.waiting_for == 'the event "end"'
    assert not await queue.send_event(added.id, "approval", "late")
    await queue.send_event(added.id, "end")
    await drain(queue)
    assert seen == ["timed out", "timed out"]


async def test_an_open_transaction_blocks_no_worker_and_its_event_counts_only_if_it_commits(
    queue, url, waits
):
    @queue.register("t")
    async def handler(job):
        try:
            return await job.wait_for("go", timeout=job.payload)
        except TimeoutError:
            return "timed out"

    patient, hasty = await queue.enqueue("t"), await queue.enqueue("t", 0.1)
    async with await psycopg.AsyncConnection.connect(url) as connection:
        for added in (patient, hasty):
            assert await queue.send_event(added.id, "go", "rolled back", connection=connection)
        await queue.start_worker(polling_interval=3600)
        assert (await ended(queue, hasty)).result == "timed out"
        await waits(patient)
        await connection.rollback()
        with pytest.raises(WrongStatus):
            await queue.send_event(hasty.id, "go", connection=connection)
        assert await queue.send_event(patient.id, "go", "committed", connection=connection)
    assert (await ended(queue, patient)).result == "committed"


async def test_a_sleeps_end_is_fixed_by_its_first_call_and_any_of_several_waits_wakes(queue):
    woken = []

    async def branch(job, name):
        await job.wait_for(name)
        await job.step(name, woken.append, name)

    @queue.register("t")
    async def handler(job):
        nap = job.sleep("nap", 3600 * (job.deferrals + 1))
        await asyncio.gather(nap, branch(job, "a"), branch(job, "b"))

    added = await queue.enqueue("t")
    [first] = await drain(queue)
    assert all(words in first.waiting_for for words in ('sleep "nap"', '"a"', '"b"'))
    await queue.send_event(added.id, "b")
    [job] = await drain(queue)
    assert (woken, job.due_at) == (["b"], first.due_at)
    await queue.run_now(added.id)
    [job] = await drain(queue)
    assert job.waiting_for == 'the event "a"'


async def test_a_wait_stands_even_if_its_exception_is_swallowed(queue):
    @queue.register("t")
    async def handler(job):
        return await asyncio.gather(job.wait_for("go"), return_exceptions=True)

    await queue.enqueue("t")
    [job] = await drain(queue)
    assert (job.status, job.waiting_for) == ("pending", 'the event "go"')


async def test_the_log_tells_a_wait_from_a_deferral(queue, caplog):
    caplog.set_level("INFO", "towpath")
    queue.register("asks", lambda job: job.sync.wait_for("answer"))
    queue.register("naps", lambda job: job.move_to_delayed(3600))
    asks, naps = [(await queue.enqueue(type)).id for type in ("asks", "naps")]
    await queue.start_worker()
    await until(lambda: f"Job {asks} ('asks') is waiting; `towpath job {asks}`" in caplog.text)
    await until(lambda: f"Job {naps} ('naps') was deferred" in caplog.text)
