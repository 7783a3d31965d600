"""Orders are charged, shipped, cancelled, expired and rerun, while workers are killed.

For a long run: TOWPATH_TEST_ORDERS=10000 scripts/test tests/faults/test_orders.py -s --timeout 0
"""

import asyncio
import collections
import contextlib
import os
import random
import sys
import time

from towpath import Fatal, NewJob, Queue, Step, WrongStatus

from tests.faults.fleet import kill, says
from tests.support import until_sync

ORDERS = int(os.environ.get("TOWPATH_TEST_ORDERS", 600))


def work(url, path):
    queue, ledger = Queue(url, retry=0.01), os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    async def call(what, receipt):
        """A provider that takes a while, and whose idempotency key is the receipt."""
        await asyncio.sleep(random.uniform(0, 0.05))
        os.write(ledger, f"{what} {receipt}\n".encode())
        await asyncio.sleep(random.uniform(0, 0.05))
        return receipt

    @queue.register("refund")
    async def refund(job):
        await call("refund", job.payload)

    @queue.register("order")
    async def order(job):
        receipt = await job.step(Step("charge", undo="refund"), call, "charge", job.id)
        await job.sleep("pack", random.uniform(0, 0.2))
        if random.random() < 0.25:
            raise random.choice([Fatal, KeyError])
        return await job.step("ship", call, "ship", receipt)

    queue.sync.start_worker(concurrency=40, lease_duration=2, recovery_interval=0.1)
    print("working", flush=True)
    time.sleep(3600)


def test_each_stored_charge_of_a_failed_order_is_refunded_once_and_none_ships_unpaid(
    queue, url, sql, processes, tmp_path
):
    def start():
        says(worker := processes.start("-m", __name__, url, tmp_path / "ledger"), "working")
        return worker

    rng, workers, queue = random.Random(1), [start(), start()], queue.sync
    ids, counts = [], collections.Counter()
    for wave in range(ORDERS // 20):
        jobs = [NewJob("order", expires=rng.choice([0.001, None, None, None])) for _ in range(20)]
        ids += [each.id for each in queue.enqueue_many(jobs)]
        until_sync(lambda: queue.stats().pending < 60)
        for id in rng.sample(ids[-60:], 4):
            counts["cancels"] += queue.cancel(id)
        for id in rng.sample(ids, 6):
            with contextlib.suppress(WrongStatus):
                has_shipped = any(step.name == "ship" for step in queue.get_steps(id))
                again = queue.rerun(id, rng.choice([None, "ship"]) if has_shipped else None)
                ids += [again.id] * again.created
                counts["reruns"] += again.created
        if wave % 6 == 3:
            kill(workers.pop(0))
            workers.append(start())
    until_sync(lambda: not sql("SELECT FROM towpath.jobs WHERE ended_at IS NULL LIMIT 1"))

    first = {}
    for place, line in enumerate((tmp_path / "ledger").read_text().splitlines()):
        what, receipt = line.split()
        assert what != "ship" or ("charge", int(receipt)) in first, f"{receipt} shipped unpaid"
        assert what != "ship" or ("refund", int(receipt)) not in first, f"{receipt} shipped free"
        first.setdefault((what, int(receipt)), place)
    refunds = collections.Counter(
        id for (id,) in sql("SELECT payload FROM towpath.jobs WHERE type = 'refund'")
    )
    for job in map(queue.get_job, ids):
        charge = next((it for it in queue.get_steps(job.id) if it.name == "charge"), None)
        is_own = charge is not None and charge.value == job.id
        is_owed = is_own and job.status != "completed"
        assert (refunds[job.id], ("refund", job.id) in first) == (is_owed, is_owed), job
        if ("charge", job.id) in first and not is_own:
            assert charge.status == "unknown"
            assert "it was not undone" in job.last_error
        counts[job.status] += 1
        counts["refunds"] += is_owed
        counts["unknown"] += charge is not None and charge.status == "unknown"
    print(dict(counts))
    assert all(counts[it] for it in ("completed", "dlq", "cancels", "reruns", "refunds"))


if __name__ == "__main__":
    work(*sys.argv[1:])
