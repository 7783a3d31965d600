"""Following jobs' output. Each call is one repeat."""

import asyncio
import contextlib
import statistics
import subprocess
import sys
import time

import psycopg

from benchmarks.checks import Failure
from benchmarks.trial import Bench
from towpath import Job, NewJob, Queue

_A_SECOND = 50


async def _emit(job: Job) -> None:
    began = time.time()
    for number in range(job.payload):
        await asyncio.sleep(began + number / _A_SECOND - time.time())
        await job.emit([number, time.time()])


def following(bench: Bench) -> None:
    """200 jobs each emit 50 values a second for ten seconds, and another process follows them."""
    with (
        bench.trial("flows") as trial,
        subprocess.Popen([sys.executable, "-m", __name__, trial.url]) as worker,
    ):
        try:
            lags = asyncio.run(_follow(trial.url, bench.scaled(200), bench.scaled(500)))
        finally:
            worker.terminate()
    bench.record("lag_p50", 1000 * statistics.median(lags))
    bench.record("lag_p99", 1000 * sorted(lags)[len(lags) * 99 // 100])


async def _follow(url: str, jobs: int, values: int) -> list[float]:
    async def read(job_id: int) -> list[float]:
        seen = [(it.value, time.time()) async for it in queue.follow(job_id) if it.kind == "output"]
        if [value[0] for value, _ in seen] != list(range(values)):
            raise Failure(f"The output of job {job_id} has a gap or a repeat.")
        return [at - value[1] for value, at in seen]

    async with Queue(url) as queue:
        added = await queue.enqueue_many([NewJob("emit", values)] * jobs)
        return [
            lag for lags in await asyncio.gather(*(read(it.id) for it in added)) for lag in lags
        ]


def idle_followers(bench: Bench) -> None:
    """One follower, and then 1,000, of jobs that emit nothing."""
    for name, count in (("one", 1), ("many", bench.scaled(1000))):
        with bench.trial("flows") as trial:
            used = asyncio.run(_idle(trial.url, count, bench.scaled(50) / 10))
        bench.record(f"{name}_idle", 1000 * used)


async def _idle(url: str, count: int, seconds: float) -> float:
    """The seconds that their process and the server work, for each second."""
    async with Queue(url) as queue:
        added = await queue.enqueue_many([NewJob("emit", delay=3600)] * count)
        readers = asyncio.gather(*(anext(queue.follow(it.id)) for it in added))
        await asyncio.sleep(seconds)  # until they look as seldom as they ever will
        before = time.process_time() + _active_time(url)
        await asyncio.sleep(seconds)
        used = time.process_time() + _active_time(url) - before
        readers.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await readers
    return used / seconds


def _active_time(url: str) -> float:
    active = "SELECT active_time / 1000 FROM pg_stat_database WHERE datname = current_database()"
    with psycopg.connect(url) as connection:
        return float(connection.execute(active).fetchall()[0][0])


if __name__ == "__main__":
    with Queue(sys.argv[1]) as emitting:
        emitting.register("emit", _emit)
        emitting.sync.run_worker(concurrency=200)
