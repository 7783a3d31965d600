"""Corners of asyncio in which a run could misjudge what its tasks are doing."""

import asyncio
import contextlib

import pytest

from towpath import NewJob
from towpath.testing import drain

from tests.support import ended, until
from tests.waits.work import Declined


async def test_a_gathered_failure_is_retried_though_its_task_first_closes_a_client(queue, work):
    @contextlib.asynccontextmanager
    async def client():
        try:
            yield
        finally:
            await asyncio.sleep(0.02)

    @queue.register("t")
    async def handler(job):
        semaphore = asyncio.Semaphore(4)

        async def copy(number):
            async with semaphore, client():
                await work.step(f"get {number}", fails=number == 1)
                await work.step(f"put {number}")

        await asyncio.gather(*map(copy, range(12)))

    added = await queue.enqueue("t")
    await queue.start_worker()
    assert (await ended(queue, added)).status == "completed"
    assert (work.calls["get 1"], len(work.done)) == (2, 24)


async def test_a_shielded_wait_parks(queue):
    @queue.register("t")
    async def handler(job):
        return await asyncio.shield(job.wait_for("go"))

    added = await queue.enqueue("t")
    await queue.start_worker()

    async def has_parked():
        return (await queue.get_job(added.id)).deferrals

    await until(has_parked)
    await queue.send_event(added.id, "go", 7)
    assert (await ended(queue, added)).result == 7


async def test_a_handler_that_works_beside_a_wait_keeps_its_slot(queue):
    downloaded, began = asyncio.Event(), []

    @queue.register("t")
    async def handler(job):
        began.append(job)
        abort = asyncio.create_task(job.wait_for("abort"))
        while not downloaded.is_set():
            await asyncio.sleep(0.02)
        abort.cancel()

    first, second = await queue.enqueue_many([NewJob("t")] * 2)
    await queue.start_worker(concurrency=1)

    async def stays():
        return "awaiting something else" in await queue.explain(first.id)

    await until(stays)
    assert (await queue.get_job(second.id)).status == "pending"
    assert [job._port.context.room() for job in began] == [0]
    downloaded.set()
    assert (await ended(queue, second)).status == "completed"


async def fail_in_a_group(work):
    """Before Python 3.13, this leaves the task marked as cancelling."""
    try:
        async with asyncio.TaskGroup() as group:
            group.create_task(work.step("bad", fails=1))
    except* Declined:
        pass


async def test_a_timeout_stops_a_handler_that_has_outlived_a_failed_group(queue, work):
    @queue.register("t")
    async def handler(job):
        await fail_in_a_group(work)
        await asyncio.Event().wait()

    added = await queue.enqueue("t", timeout=0.5, max_attempts=1)
    await queue.start_worker()
    assert "passed its timeout" in (await ended(queue, added)).last_error


@pytest.mark.parametrize("place", ["after a failed group", "in a loser's cleanup"])
async def test_a_timeout_is_met_again_in_a_task_that_was_cancelled_before(queue, work, place):
    @queue.register("t")
    async def handler(job):
        async def timed():
            try:
                async with asyncio.timeout(0.2):
                    await job.step("slow", asyncio.Event().wait)
            except TimeoutError:
                got.append(await work.step("fallback"))

        async def loser():
            try:
                await job.wait_for("never")
            finally:
                await timed()

        got = []
        if place == "after a failed group":
            await fail_in_a_group(work)
            await timed()
        else:
            task = asyncio.create_task(loser())
            await work.step("winner")
            task.cancel()
            await asyncio.wait([task])
        await job.sleep("a day", 86400)
        return got

    await queue.enqueue("t")
    assert (await drain(queue, skip_delays=True))[0].result == ["fallback"]


async def test_a_run_ends_though_a_step_left_behind_has_an_answer_on_its_way(queue):
    @queue.register("t")
    async def handler(job):
        async def nested():
            await job.wait_for("sent already")

        left = asyncio.create_task(job.step("nested", nested))
        while not any(call.entry.turn for call in job._flow.blocked if call.step):
            await asyncio.sleep(0)
        return left.done()

    added = await queue.enqueue("t")
    await queue.send_event(added.id, "sent already")
    await queue.start_worker()
    assert (await ended(queue, added)).result is False


@pytest.mark.parametrize("first", ["step", "wait_for"])
async def test_no_step_begins_until_the_answer_before_it_is_safe_from_a_timer(queue, sql, first):
    """After a crash in the second step, a timer could otherwise cancel the first call as it is
    replayed, and the handler would take the other branch as well.
    """

    @queue.register("t")
    async def handler(job):
        async def branch():
            async with asyncio.timeout(600):
                await (job.step("first", int) if first == "step" else job.wait_for("first"))
            return await job.step(
                "then", lambda: dict(sql("SELECT name, given FROM towpath.journal"))
            )

        return await asyncio.create_task(branch())

    added = await queue.enqueue("t")
    await queue.send_event(added.id, "first")
    await drain(queue)
    assert (await queue.get_job(added.id)).result == {"first": True}
