"""Nothing ships that was refunded, and nothing is charged twice, across relatives and reruns."""

import asyncio
import contextlib

import psycopg
import pytest

from towpath import ChildFailed, Fatal, NewJob, Ordering, Step, WrongStatus
from towpath.testing import drain

from tests.support import ended, idle, until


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


async def dead(queue, type):
    return (await queue.get_dlq(type=type))[0].id


def charge_then_ship(queue, shop, **child):
    @queue.register("order")
    async def order(job):
        await shop.charge(job)
        await job.join("parts", [NewJob("ship", **child)])


@pytest.mark.parametrize("rerun", [False, True])
async def test_child_stays_final_after_its_parent_is_purged(queue, shop, rerun):
    charge_then_ship(queue, shop)
    added = await queue.enqueue("order")
    await shop.run("ship")
    if rerun:
        await queue.rerun(added.id)
        await shop.run()
    before = list(shop.log)
    await queue.purge(added.id)
    await queue.replay_all()
    await shop.run()
    assert shop.log == before


async def test_child_stays_final_after_its_cancelled_parent_is_pruned(queue, shop):
    @queue.register("order")
    async def order(job):
        await shop.charge(job)
        await job.join("parts", [NewJob("ship"), NewJob("slow", delay=3600)])

    added = await queue.enqueue("order")
    await shop.run("ship")
    await queue.cancel(added.id)
    await shop.run()
    assert await queue.replay_all() == 0
    await queue.set_queue("default", retention=0)
    await queue.start_worker(recovery_interval=0.1)

    async def gone():
        return await queue.get_job(added.id) is None

    await until(gone)
    await queue.replay_all()
    await idle(queue)
    assert shop.log == ["charge", "refund"]


async def test_child_of_a_refunded_order_is_not_rerun(queue, shop):
    charge_then_ship(queue, shop)
    await queue.enqueue("order")
    await shop.run("ship")
    for repair in (queue.replay, queue.rerun):
        with pytest.raises(WrongStatus, match=f"only a rerun of job {await dead(queue, 'order')}"):
            await repair(await dead(queue, "ship"))
    await shop.run()
    assert shop.log == ["charge", "refund"]


@pytest.mark.parametrize("first", ["child", "parent"])
async def test_rerun_of_child_and_of_parent_are_not_both_alive(queue, shop, first):
    @queue.register("order")
    async def order(job):
        await job.join("parts", [NewJob("pay")])

    added = await queue.enqueue("order")
    await shop.run("paid")
    ids = [await dead(queue, "pay"), added.id]
    for id in ids if first == "child" else ids[::-1]:
        with contextlib.suppress(WrongStatus):
            await queue.rerun(id)
    await shop.run()
    assert shop.log == ["charge", "refund", "charge", "paid"]


async def test_sibling_is_final_though_the_parent_cleaned_up(queue, shop):
    @queue.register("order")
    async def order(job):
        try:
            await job.join("parts", [NewJob("pay"), NewJob("ship")])
        except ChildFailed:
            await job.step("tell", int)
            raise

    await queue.enqueue("order")
    await shop.run("paid", "ship")
    await queue.replay_all()
    await shop.run()
    assert shop.log == ["charge", "refund"]


async def test_sibling_is_final_while_the_doomed_parent_still_waits(queue, shop):
    @queue.register("order")
    async def order(job):
        await job.join("parts", [NewJob("pay"), NewJob("ship"), NewJob("slow", delay=3600)])

    await queue.enqueue("order")
    await shop.run("paid", "ship")
    await queue.replay_all()
    await shop.run()
    assert shop.log == ["charge", "refund"]


async def test_a_completed_child_with_a_refund_below_does_not_block_replay(queue, shop):
    @queue.register("collect")
    async def collect(job):
        await job.join("card", [NewJob("pay")], allow_failures=True)
        shop.do("invoice")

    @queue.register("order")
    async def order(job):
        await job.join("parts", [NewJob("collect"), NewJob("ship")])

    added = await queue.enqueue("order")
    await shop.run("paid", "ship")
    await queue.replay(added.id)
    await shop.run()
    assert sorted(shop.log) == ["charge", "invoice", "refund", "ship"]


LANE = Ordering("order:7", on_dlq="pause")


async def test_rerun_gets_past_a_lane_that_its_old_child_pauses(queue, shop):
    charge_then_ship(queue, shop, ordering=LANE)
    added = await queue.enqueue("order")
    await shop.run("ship")
    await queue.rerun(added.id)
    await shop.run()
    assert await queue.replay_all() == 0
    assert shop.log == ["charge", "refund", "charge", "ship"]


async def test_undo_runs_in_a_lane_that_the_child_pauses(queue):
    log = []
    queue.register("refund", lambda job: log.append("refund"), ordering=LANE)
    queue.register("ship", lambda job: int("x"), ordering=LANE, max_attempts=1)

    @queue.register("order")
    async def order(job):
        await job.step(Step("charge", undo="refund"), int)
        await job.join("parts", [NewJob("ship")])

    added = await queue.enqueue("order")
    await drain(queue, raise_errors=False)
    assert await queue.replay_all() == 0
    with contextlib.suppress(WrongStatus):
        await queue.rerun(added.id)
    await drain(queue, raise_errors=False)
    assert log


async def test_a_dead_undo_holds_up_no_other_in_its_lane(queue):
    log = []
    queue.register("refund", lambda job: log.append("refund"), ordering=LANE)
    queue.register("release", lambda job: int("x"), ordering=LANE, max_attempts=1)

    @queue.register("order")
    async def order(job):
        await job.step(Step("charge", undo="refund"), int)
        await job.step(Step("hold", undo="release"), int)
        raise Fatal

    await queue.enqueue("order")
    await drain(queue, raise_errors=False)
    assert log == ["refund"]


async def test_a_mended_undo_stays_mended_after_pruning(queue, shop):
    added = await queue.enqueue("pay")
    await shop.run("paid", "refund")
    mended = await queue.rerun(await dead(queue, "refund"))
    await shop.run()
    await queue.set_queue("default", retention=0)
    await queue.start_worker(recovery_interval=0.1)

    later = await queue.enqueue("ship")

    async def gone():
        return await queue.get_job(later.id) is None

    await until(gone)
    assert (await queue.get_job(mended.id)).status == "completed"
    assert (await queue.rerun(added.id)).created


async def test_a_child_with_a_follower_is_cancelled_with_its_refunded_parent(queue, shop):
    queue.register("mail", lambda job: None)

    @queue.register("order")
    async def order(job):
        await shop.charge(job)
        [ship] = await job.checkpoint(1, enqueue=[NewJob("ship", delay=3600)], group="parts")
        await queue.enqueue("mail", after=[ship])
        raise Fatal

    await queue.enqueue("order")
    await drain(queue, raise_errors=False, skip_delays=True)
    assert shop.log == ["charge", "refund"]


async def test_a_waiting_child_does_not_start_after_its_parent_is_refunded(queue, shop):
    @queue.register("order")
    async def order(job):
        await shop.charge(job)
        await job.checkpoint(1, enqueue=[NewJob("ship")], group="parts")
        raise Fatal

    await queue.start_worker(concurrency=1)
    for _ in range(5):
        await queue.enqueue("order")
        await idle(queue)
    assert shop.log == ["charge", "refund"] * 5


async def test_replay_while_a_rerun_is_uncommitted(queue, shop, url, sql):
    @queue.register("order")
    async def order(job):
        await job.join("parts", [NewJob("ship")])

    added = await queue.enqueue("order")
    await shop.run("ship")
    with psycopg.connect(url) as held:  # holds the rerun's commit, to widen the window
        held.execute("SELECT towpath._rerun_v1(%s, NULL)", [added.id])
        replay = asyncio.create_task(queue.replay(await dead(queue, "ship")))
        await until(lambda: replay.done() or sql("SELECT 1 FROM pg_locks WHERE NOT granted"))
    await asyncio.gather(replay, return_exceptions=True)
    await shop.run()
    assert shop.log == ["ship"]


async def test_purging_the_refunded_child_keeps_the_sibling_final(queue, shop):
    @queue.register("order")
    async def order(job):
        await job.join("parts", [NewJob("pay"), NewJob("ship")])

    await queue.enqueue("order")
    await shop.run("paid", "ship")
    await queue.purge(await dead(queue, "pay"))
    assert await queue.replay_all() == 0
