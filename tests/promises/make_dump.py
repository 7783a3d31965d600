"""Stores what this release writes, for test_upgrade.py to open in every later one.

Run `python -m tests.promises.make_dump` once for each schema version, and never replace the dump
of a version that has been released.
"""

import asyncio
import gzip
import os
import subprocess
import sys
from pathlib import Path

from towpath import Dedup, Fatal, NewJob, Ordering, Queue, Rate
from towpath.embedded import find_binaries, throwaway
from towpath.storage.schema import script as schema

from tests.promises import waiters
from tests.promises.waiters import FAR
from tests.support import reaches


def handlers(queue):
    def dies(job):
        raise Fatal("declined")

    def defers(job):
        job.sync.progress({"done": 1})
        job.move_to_delayed(FAR, cursor={"page": 2})

    queue.register("completed", lambda job: {"ok": True})
    queue.register("dlq", dies)
    queue.register("retrying", lambda job: 1 / 0, retry=FAR)
    queue.register("deferred", defers)


async def crash(url):
    """Leaves a running job, a held lease and a worker that never stopped."""

    async def dies_holding_a_lease(job):
        async with job.lease("provider", ttl=FAR) as lease:
            lease.cool_down(FAR)
            while len([held for held in await queue.get_leases() if held.name == "provider"]) < 2:
                await asyncio.sleep(0.01)
            os._exit(0)

    queue = Queue(url)
    queue.register("processing", dies_holding_a_lease)
    await queue.run_worker(queues=["crashes"], lease_duration=1, global_concurrency=2)


async def fill(url):
    async with Queue(url) as queue:
        handlers(queue)
        waiters.register(queue, mended=False)
        await waiters.enqueue(queue)
        await queue.enqueue_many(
            NewJob(type, {"text": "é \0 '"}, headers={"trace": "t"}, **options)
            for type, options in [
                ("completed", {"dedup": Dedup("once", "retained")}),
                ("dlq", {"ordering": Ordering("blocked", on_dlq="pause")}),
                ("behind dlq", {"ordering": Ordering("blocked", on_dlq="pause")}),
                ("retrying", {"ordering": Ordering("strict")}),
                ("behind retrying", {"ordering": Ordering("strict"), "priority": 9}),
                ("deferred", {"ordering": Ordering("loose", 2, strict=False, rate=Rate(9, 1))}),
                ("delayed", {"delay": FAR}),
                ("debounced", {"dedup": Dedup("doc", "debounce", window=FAR)}),
                ("unhandled", {}),
            ]
        )
        await queue.cancel((await queue.enqueue("cancelled")).id)
        await queue.run_worker(burst=True)
        running = await queue.enqueue("processing", queue="crashes", ordering=Ordering("k"))
        subprocess.run([sys.executable, "-m", __spec__.name, url], check=True)
        await reaches(queue, running.id, "processing")
        await queue.enqueue("ready")
        await queue.enqueue("signalled", ordering=Ordering("new"))
        await queue.set_lane("overridden", concurrency=7)
        await queue.set_queue("shared", require_ordering=True, rate=Rate(5, 60))
        await queue.schedule("nightly", NewJob("tick"), cron="0 3 * * *", timezone="Europe/Paris",
                             catch_up="none")  # fmt: skip


def main():
    with throwaway() as url:
        asyncio.run(fill(url))
        anonymous = """
            UPDATE towpath.worker SET host = 'host';
            UPDATE towpath.run SET traceback = regexp_replace(traceback, '"/[^"]*/', '"', 'g')
        """
        subprocess.run([find_binaries() / "psql", "-qc", anonymous, url], check=True)
        command = [find_binaries() / "pg_dump", "--inserts", "--no-owner", "-n", "towpath", url]
        lines = subprocess.run(command, check=True, capture_output=True).stdout.splitlines(True)
    # Without what only psql, or only a newer server, understands.
    unportable = (b"\\restrict", b"\\unrestrict", b"SET transaction_timeout")
    dump = b"".join(line for line in lines if not line.startswith(unportable))
    path = Path(__file__).with_name(f"version_{schema.version()}.sql.gz")
    path.write_bytes(gzip.compress(dump, mtime=0))


if __name__ == "__main__":
    asyncio.run(crash(sys.argv[1])) if sys.argv[1:] else main()
