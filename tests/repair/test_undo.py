"""Steps that are undone when their job does not complete."""

import asyncio
from dataclasses import dataclass
from decimal import Decimal

import psycopg
import pytest

from towpath import Fatal, InvalidInput, NewJob, Step, WrongStatus, current_job
from towpath.testing import StandInJob, drain

from tests.repair import app
from tests.support import ended, idle, reaches, until


@dataclass
class Receipt:
    name: str
    amount: Decimal


@pytest.fixture
def shop(queue):
    """Its `order` makes three undoable steps, and then does what its payload says."""
    log = []

    @queue.task(name="refund", priority=lambda receipt: len(receipt.name), max_attempts=1)
    async def refund(receipt: Receipt):
        await asyncio.sleep(0.01)
        log.append(receipt)
        if receipt.name == "bb":
            raise KeyError

    @queue.task(name="alert")
    async def alert(job_id: int):
        log.append("alert")

    def charge(name: str) -> Receipt:
        return Receipt(name, Decimal("1.10"))

    @queue.register("order", on_failure=alert, max_attempts=2, retry=0)
    async def order(job):
        for name in ("a", "bb", "ccc"):
            await job.step(Step(name, undo=refund), charge, name)
        if job.payload == "fails":
            raise KeyError
        if job.payload == "waits":
            await job.wait_for("never")

    return log


UNDONE = [*(Receipt(name, Decimal("1.10")) for name in ("ccc", "bb", "a")), "alert"]


@pytest.mark.parametrize("road", ["fails", "cancelled", "parent cancelled", "completes", "purged"])
async def test_undos_run_once_latest_first_and_before_the_hook(queue, shop, road):
    @queue.register("parent")
    async def parent(job):
        await job.join("orders", [NewJob("order", "waits")])

    payload = road if road in ("fails", "completes") else "waits"
    added = await queue.enqueue("parent" if "parent" in road else "order", payload)
    await queue.start_worker(concurrency=5)

    async def is_waiting():
        return any(job.waiting_for for job in await queue.get_jobs(type="order"))

    if payload == "waits":
        await until(is_waiting)
        await (queue.purge if road == "purged" else queue.cancel)(added.id)
    await ended(queue, added) if road != "purged" else None
    await idle(queue)
    assert shop == ([] if road in ("completes", "purged") else UNDONE)


async def test_an_undone_job_is_not_replayed_and_is_rerun_once_its_undos_are_settled(queue, shop):
    added = await queue.enqueue("order", "fails", headers={"customer": "7"})
    await queue.start_worker()
    await ended(queue, added)
    await idle(queue)
    steps = await queue.get_steps(added.id)
    undos = [await queue.get_job(step.undo_id) for step in steps]
    assert [(it.undo_of, it.priority, it.status) for it in undos] == [
        *[(added.id, 1, "completed"), (added.id, 2, "dlq"), (added.id, 3, "completed")]
    ]
    assert undos[0].headers == {"customer": "7"}
    with pytest.raises(WrongStatus, match="only a rerun"):
        await queue.replay(added.id)
    assert await queue.replay_all(type="order") == 0
    with pytest.raises(WrongStatus, match=f"job {undos[1].id} is dlq"):
        await queue.rerun(added.id)
    await queue.purge(undos[1].id)
    await queue.stop_worker()
    assert await queue.get_steps((await queue.rerun(added.id, "ccc")).id) == []


@pytest.mark.parametrize("executor", [None, "process"])
@pytest.mark.parametrize("handler", [app.pay, app.async_pay])
async def test_a_cancel_lets_the_step_finish_and_begins_no_other(
    queue, tmp_path, handler, executor
):
    refunds = []
    queue.register("pay", handler, executor=executor)
    queue.register("refund", lambda job: refunds.append(job.payload))
    added = await queue.enqueue("pay", str(tmp_path))
    await queue.start_worker()
    await until((tmp_path / "begun").exists)
    assert [(it.name, it.status) for it in await queue.get_steps(added.id)] == [("charge", "open")]
    await queue.cancel(added.id)
    [run] = queue._core.worker._engine._context.held
    await until(lambda: run.is_draining)
    (tmp_path / "go").touch()
    assert (await ended(queue, added)).status == "cancelled"
    await idle(queue)
    assert (refunds, (tmp_path / "shipped").exists()) == (["receipt"], False)


@pytest.mark.parametrize("how", ["killed", "timed out"])
async def test_a_step_that_is_cut_off_for_good_is_unknown(queue, how):
    async def stuck(job):
        await job.step(Step("hold", undo="refund"), str, "held")
        await job.step(Step("charge", undo="refund"), asyncio.Event().wait)

    refunds = []
    queue.register("refund", lambda job: refunds.append(job.payload))
    if how == "killed":
        queue.register("pay", app.die_in_charge, executor="process", max_attempts=1)
    else:
        queue.register("pay", stuck, timeout=1, max_attempts=1)
    added = await queue.enqueue("pay")
    await queue.start_worker()
    job = await ended(queue, added)
    assert job.last_error.endswith('it was not undone: "charge".')
    assert [it.status for it in await queue.get_steps(added.id)] == ["ok", "unknown"]
    await idle(queue)
    assert refunds == ["held"]


async def test_a_step_that_failed_or_was_rolled_back_is_not_undone(queue, url):
    refunds = []
    queue.register("refund", lambda job: refunds.append(job.payload))

    @queue.register("pay", max_attempts=1)
    async def pay(job):
        async with await psycopg.AsyncConnection.connect(url) as connection:
            for name, finish in (("kept", connection.commit), ("lost", connection.rollback)):
                await job.step(Step(name, connection=connection, undo="refund"), str, name)
                await finish()
        await job.step(Step("declined", undo="refund"), int, "x")

    added = await queue.enqueue("pay")
    await queue.start_worker()
    assert (await ended(queue, added)).last_error.startswith("ValueError")
    await idle(queue)
    assert refunds == ["kept"]
    failed = (await queue.get_steps(added.id))[-1]
    assert (failed.name, failed.status, failed.error[:10]) == ("declined", "failed", "ValueError")


async def test_a_value_that_does_not_fit_the_undo_is_not_lost(queue):
    @queue.task(name="refund")
    async def refund(receipt: int): ...

    @queue.task(name="pay")
    async def pay():
        await current_job().step(Step("charge", undo=refund), str, "r-1")
        raise Fatal

    await pay.enqueue()
    await queue.start_worker()
    await until(lambda: queue.get_dlq(type="refund"))
    assert (await queue.get_dlq(type="refund"))[0].payload == {"receipt": "r-1"}


async def test_a_cancelled_undo_is_kept_for_as_long_as_its_job(queue, sql):
    @queue.register("pay")
    async def pay(job):
        await job.step(Step("charge", undo=refund.using(queue="slow")), int)
        raise Fatal

    @queue.task(name="refund")
    async def refund(receipt: int): ...

    added = await queue.enqueue("pay")
    await queue.set_queue("slow", retention=0)
    await queue.start_worker(queues=["default"], recovery_interval=0.1)
    await reaches(queue, added.id, "dlq")
    assert await queue.cancel_all(queue="slow") == 1
    await until(lambda: sql("SELECT FROM towpath.kept WHERE tries > 0"))
    with pytest.raises(WrongStatus, match="is cancelled"):
        await queue.rerun(added.id)


async def test_bad_undos_a_stand_in_and_drain(queue, shop):
    @queue.task(name="two")
    async def two(a: int, b: int): ...

    with pytest.raises(InvalidInput, match="value alone"):
        Step("charge", undo=two)
    with pytest.raises(InvalidInput, match="a task that takes"):
        Step("charge", undo=print)
    with StandInJob() as job:
        await job.step(Step("charge", undo="refund"), int, "5")
    assert job.undos == {"charge": NewJob("refund", 5)}

    added = await queue.enqueue("order", "waits")
    await drain(queue)
    await queue.cancel(added.id)
    await drain(queue, raise_errors=False)
    assert shop == UNDONE


async def test_a_handler_may_end_while_another_task_records_a_steps_beginning(queue):
    @queue.register("t")
    async def handler(job):
        left = asyncio.create_task(job.step(Step("charge", undo="refund"), int))
        while not ((job._flow and job._flow.running) or left.done()):
            await asyncio.sleep(0)

    added = await queue.enqueue("t")
    await queue.start_worker()
    assert (await ended(queue, added)).status == "completed"


async def test_a_cancel_that_was_put_off_takes_effect_when_the_step_begins_a_wait(queue):
    begun = asyncio.Event()

    @queue.register("t")
    async def handler(job):
        async def charge():
            begun.set()
            await until(lambda: job._port.is_draining)
            await job.wait_for("never")

        await job.step(Step("charge", undo="refund"), charge)

    added = await queue.enqueue("t")
    await queue.start_worker(lease_duration=3600)  # so that no heartbeat brings the cancel again
    await begun.wait()
    await queue.cancel(added.id)
    assert (await ended(queue, added)).status == "cancelled"
