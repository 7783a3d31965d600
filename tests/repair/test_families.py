"""Nothing ships that was refunded, and nothing is charged twice, across relatives and reruns."""

import asyncio
import contextlib

import pytest

from towpath import Fatal, NewJob, Ordering, Step, WrongStatus
from towpath.testing import drain

from tests.support import ended, idle


class Shop:
    def __init__(self, queue):
        self.queue, self.log, self.broken = queue, [], set()
        for type in ("refund", "ship"):
            queue.register(type, lambda job: self.do(job.type))
        queue.register("pay", self.pay)

    def do(self, what):
        if what in self.broken:
            raise Fatal(what)
        self.log.append(what)

    async def charge(self, job):
        await job.step(Step("charge", undo="refund"), self.do, "charge")

    async def pay(self, job):
        await self.charge(job)
        self.do("paid")

    async def run(self, *broken):
        self.broken = set(broken)
        await drain(self.queue, raise_errors=False)


@pytest.fixture
def shop(queue):
    return Shop(queue)


@pytest.mark.parametrize("payer", ["parent", "sibling"])
async def test_no_relative_of_a_refunded_job_is_replayed(queue, shop, payer):
    @queue.register("order")
    async def order(job):
        if payer == "parent":
            await shop.charge(job)
        await job.join("parts", [NewJob("ship"), *[NewJob("pay")] * (payer == "sibling")])

    added = await queue.enqueue("order")
    await shop.run("ship", "paid")
    with pytest.raises(WrongStatus, match="only a rerun"):
        await queue.replay(added.id)
    assert await queue.replay_all() == 0
    await queue.rerun(added.id)
    assert await queue.replay_all() == 0
    await shop.run()
    assert [it for it in shop.log if it != "paid"] in (
        ["charge", "refund", "charge", "ship"],
        ["charge", "refund", "ship", "charge"],
    )


async def test_a_parent_that_went_on_past_a_refunded_child_can_be_replayed(queue, shop):
    @queue.register("order")
    async def order(job):
        await job.join("card", [NewJob("pay")], allow_failures=True)
        shop.do("invoice")

    added = await queue.enqueue("order")
    await shop.run("paid", "invoice")
    await queue.replay(added.id)
    await shop.run()
    assert shop.log == ["charge", "refund", "invoice"]


async def test_the_children_of_an_undone_job_are_cancelled(queue, shop):
    @queue.register("order")
    async def order(job):
        await shop.charge(job)
        await job.checkpoint(1, enqueue=[NewJob("ship", delay=3600)], group="parts")
        raise Fatal

    await queue.enqueue("order")
    await queue.start_worker()
    await idle(queue)
    assert shop.log == ["charge", "refund"]


async def test_only_one_rerun_of_an_original_is_ever_alive(queue, shop):
    first = await queue.enqueue("pay")
    await shop.run("charge")
    second = await queue.rerun(first.id)
    await shop.run("paid", "refund")
    with pytest.raises(WrongStatus, match=f"undos of job {second.id}"):
        await queue.rerun(first.id)
    await queue.rerun((await queue.get_dlq(type="refund"))[0].id)
    await shop.run()
    third = await queue.rerun(second.id)
    assert (await queue.rerun(first.id)).id == third.id
    await shop.run("charge")
    await queue.rerun(first.id)
    assert await queue.replay_all() == 0
    await shop.run()
    assert shop.log == ["charge", "refund", "charge", "paid"]


async def test_a_rerun_waits_for_the_undos_of_children(queue, shop):
    @queue.register("order")
    async def order(job):
        await job.join("parts", [NewJob("pay")])

    added = await queue.enqueue("order")
    await shop.run("paid", "refund")
    with pytest.raises(WrongStatus, match="is dlq"):
        await queue.rerun(added.id)


async def test_a_charge_that_was_cut_off_stays_unknown_though_its_retry_fails(queue):
    @queue.register("pay", timeout=0.5, max_attempts=2, retry=0)
    async def pay(job):
        async def charge():
            await asyncio.Event().wait() if job.runs == 0 else int("x")

        await job.step(Step("charge", undo="refund"), charge)

    added = await queue.enqueue("pay")
    await queue.start_worker()
    assert "it was not undone" in (await ended(queue, added)).last_error
    assert [it.status for it in await queue.get_steps(added.id)] == ["unknown"]


@pytest.mark.parametrize("how", ["rerun", "replay"])
async def test_a_charge_that_the_handler_gave_up_on_is_not_made_again(queue, shop, how):
    @queue.register("order")
    async def order(job):
        async def card():
            shop.do("card")
            limit.reschedule(0)
            await asyncio.Event().wait()

        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0.05 if shop.log else None) as limit:
                await job.step(Step("card", undo="refund"), card)
        await job.step("invoice", shop.do, "invoice")
        await job.step("ship", shop.do, "ship")

    added = await queue.enqueue("order")
    await shop.run("ship")
    await (queue.rerun(added.id, "ship") if how == "rerun" else queue.replay(added.id))
    await shop.run()
    assert shop.log == ["card", "invoice", "ship"]


async def test_an_undo_runs_though_its_job_has_paused_their_lane(queue):
    lane, log = Ordering("order:7", on_dlq="pause"), []
    queue.register("refund", lambda job: log.append("refund"), ordering=lane)

    @queue.register("order", ordering=lane)
    async def order(job):
        await job.step(Step("charge", undo="refund"), int)
        raise Fatal

    await queue.enqueue("order")
    await drain(queue, raise_errors=False)
    assert log == ["refund"]
