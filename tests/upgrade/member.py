"""A producer or a worker that uses only the API of format 1, so that any release can run it.

Each appends what it does to a ledger of its own, one JSON array a line.
"""

import asyncio
import itertools
import json
import logging
import sys
import time
from pathlib import Path

import psycopg

from towpath import Dedup, Fatal, NewJob, Ordering, Queue, Rate

LANES = {"serial-0": 1, "serial-1": 1, "serial-2": 1, "wide": 3}
QUEUE_CAP = 2
LEASE_LIMIT = 2


def note(*fields):
    print(json.dumps([*fields, time.monotonic()]), file=ledger, flush=True)


def batch(number):
    """A lane has one producer, so the order of its ids is the order that was promised."""
    for key, cap in LANES.items():
        rate = Rate(1000, 1) if cap > 1 else None
        for quirk in (None, ("fails", "defers", "checkpoints", "completes", "dies")[number % 5]):
            yield NewJob("work", quirk, ordering=Ordering(f"{name}:{key}", cap, rate=rate))
    yield NewJob("work", "leases")
    yield NewJob("work", "leases", priority=1, delay=0.02)
    yield NewJob("work", None, dedup=Dedup(f"{name}:{number}", "retained"))
    yield from [NewJob("work", queue="capped")] * 2


async def produce(queue):
    for number in itertools.count():
        if (folder / "enough").exists():
            return
        jobs = list(batch(number))
        if number % 2:
            async with await psycopg.AsyncConnection.connect(url) as connection:
                added = await queue.enqueue_many(jobs, connection=connection)
        else:
            added = await queue.enqueue_many(jobs)
        added.append(await queue.enqueue("work"))
        for each in added:
            note("enqueued", each.id)
        while (await queue.stats()).pending > 200 and not (folder / "enough").exists():
            await asyncio.sleep(0.02)


async def work(job):
    note("began", job.id)
    try:
        await asyncio.sleep(0.003)
        if job.payload == "leases":
            async with job.lease("shared", limit=LEASE_LIMIT):
                note("entered", job.id)
                await asyncio.sleep(0.003)
                note("left", job.id)
        elif job.payload == "fails" and job.attempt == 1:
            raise ValueError("as planned")
        elif job.payload == "defers" and job.cursor is None:
            job.move_to_delayed(0.01, cursor=1)
        elif job.payload == "checkpoints":
            await job.checkpoint(1)
            await job.progress(1)
        elif job.payload == "dies":
            raise Fatal("as planned")
    finally:
        note("ended", job.id)
    if job.payload == "completes":
        async with await psycopg.AsyncConnection.connect(url) as connection:
            await job.complete(job.id, connection=connection)
    return job.id


async def main():
    async with Queue(url, retry=0.01) as queue:
        if role == "producer":
            await produce(queue)
        else:
            queue.register("work", work)
            await queue.run_worker(concurrency=8, recovery_interval=0.5)


if __name__ == "__main__":
    role, name, url = sys.argv[1:4]
    folder = Path(sys.argv[4])
    logging.basicConfig()
    with (folder / f"{name}.ledger").open("w") as ledger:
        asyncio.run(main())
