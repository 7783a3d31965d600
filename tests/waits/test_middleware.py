"""Middleware may have blocks, steps and waits of its own, on either side of any handler."""

import asyncio

import pytest

from towpath import Quota, Rate
from towpath.testing import drain

from tests.support import ended


async def enqueue(queue, kind, work):
    async def awaited(job):
        await asyncio.gather(work.step("handler"))

    async def batch(items: list[int]) -> None:
        work.do("handler")

    def plain_batch(items: list[int]) -> None:
        work.do("handler")

    if kind.endswith("batch"):
        return await queue.batch_task(size=1)(batch if kind == "batch" else plain_batch).enqueue(1)
    queue.register("t", awaited if kind == "async" else lambda job: work.sync_step("handler"))
    return await queue.enqueue("t")


KINDS = ["async", "plain", "batch", "plain batch"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("block", ["lease", "spend"])
async def test_it_holds_a_block_around_the_handler(queue, work, kind, block):
    quota = Quota("q", requests=Rate(100, 1))

    @queue.around_run
    async def hold(job):
        async with job.lease("l") if block == "lease" else job.spend(quota, requests=1):
            yield
            work.do("inside")

    added = await enqueue(queue, kind, work)
    await queue.start_worker()
    assert (await ended(queue, added)).status == "completed"
    assert work.done == ["handler", "inside"]


@pytest.mark.parametrize("kind", KINDS)
async def test_it_has_steps_after_the_handler(queue, work, kind):
    @queue.around_run
    async def audit(job):
        yield
        await asyncio.gather(work.step("audit"), work.step("bill"))

    await enqueue(queue, kind, work)
    assert [job.status for job in await drain(queue)] == ["completed"]
    assert work.done == ["handler", "audit", "bill"]


@pytest.mark.parametrize("is_async", [True, False])
async def test_it_parks_after_the_handler(queue, work, waits, is_async):
    async def awaited(job):
        yield
        await job.wait_for("sign-off")
        await work.step("after")

    def plain(job):
        yield
        job.sync.wait_for("sign-off")
        work.sync_step("after")

    queue.around_run(awaited if is_async else plain)
    added = await enqueue(queue, "async" if is_async else "plain", work)
    await queue.start_worker()
    await waits(added, "sign-off")
    assert work.done == ["handler"]
    await queue.send_event(added.id, "sign-off")
    assert (await ended(queue, added)).status == "completed"
    assert work.done == ["handler", "after"]


async def test_what_the_handler_left_behind_begins_no_step_meanwhile(queue, work):
    has_returned, left = asyncio.Event(), []

    @queue.around_run
    async def linger(job):
        yield
        has_returned.set()
        await asyncio.wait(left)

    @queue.register("t")
    async def handler(job):
        async def late():
            await has_returned.wait()
            await work.step("late")

        left.append(asyncio.create_task(late()))

    await queue.enqueue("t")
    assert [job.status for job in await drain(queue)] == ["completed"]
    assert (left[0].cancelled(), work.done) == (True, [])
