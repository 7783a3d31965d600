"""How long each page of the dashboard takes over a large queue.

    python -m benchmarks.dashboard [--jobs 2000000]

It starts its own PostgreSQL and `towpath dashboard`, and exits with 1 if a page misses the target.
Unfinished jobs are really enqueued, and a worker holds some. Ended jobs are written straight into
the tables, as workers leave them, since running that many would take minutes and show nothing more.
"""

import argparse
import asyncio
import contextlib
import http.client
import itertools
import os
import secrets
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator

import psycopg

from towpath import Job, NewJob, Ordering, Queue, Quota, Rate
from towpath.embedded import throwaway

TARGET_MS = 200
TARGET_SECONDS = 10
QUEUES = ["billing", "default", "emails", "reports", "sync"]
SLOTS = 100
TOKEN = secrets.token_urlsafe()

# Of every 140 ended jobs, 4 are in the DLQ and 1 was cancelled.
ENDED = """
SET search_path = towpath;
INSERT INTO job (id, enqueued_at, scheduled_for, priority, max_attempts, runs, attempts, queue,
                 type, payload, lane, cap, strict)
SELECT n, at, at, 0, 3, runs, runs, ({queues})[n % 5 + 1], 'type-' || n % 23,
       json_build_object('account', n % 9973, 'to', 'user' || n || '@example.com'),
       CASE WHEN n % 3 = 0 THEN 'tenant:' || n % {lanes} END, 2, true
FROM generate_series(1, {count}) n,
     LATERAL (SELECT now() - interval '6 days' * (1 - n::float8 / {count}) AS at,
                     3 * (n % 140 < 4)::int AS runs) derived;
INSERT INTO ended (id, ended_at, token, worker_id, started_at, status, cause)
SELECT id, enqueued_at + interval '1 second', done, done, CASE WHEN done = 1 THEN enqueued_at END,
       CASE WHEN done = 1 THEN 'completed' WHEN runs > 0 THEN 'dlq' ELSE 'cancelled' END,
       CASE WHEN runs = 0 THEN NULL WHEN id % 2 = 0 THEN 'TimeoutError: the provider did not answer'
            ELSE 'LookupError: there is no account ' || id END
FROM job, LATERAL (SELECT CASE WHEN id % 140 > 4 THEN 1 END AS done) derived;
INSERT INTO run
SELECT id, number, 1, 1, ended_at, ended_at, 'failed', cause,
       repeat(E'  File "app/jobs.py", line 40, in handle\\n    send(job.payload)\\n', 8) || cause
FROM ended, generate_series(1, 3) number WHERE status = 'dlq';
INSERT INTO total
SELECT queue, 0, 0, count(*) FILTER (WHERE status = 'dlq'),
       count(*) FILTER (WHERE status = 'completed'), count(*) FILTER (WHERE status = 'cancelled')
FROM job JOIN ended USING (id) GROUP BY queue;
INSERT INTO activity
SELECT date_trunc('minute', ended_at), queue, count(*), count(token), sum(runs), count(*) * 0.05
FROM job JOIN ended USING (id) WHERE ended_at > now() - interval '25 hours' GROUP BY 1, 2;
SELECT setval('tick', {count});
"""


def unfinished(count: int, lanes: int) -> Iterator[NewJob]:
    """Of every six: three on one flooded lane, one on some other lane, one plain, one delayed."""
    for n in range(count):
        payload = {"account": n % 9973, "to": f"user{n}@example.com"}
        match n % 6:
            case 0:
                lane = Ordering(f"tenant:{n // 6 % lanes}", concurrency=2)
                yield NewJob("work", payload, queue="sync", ordering=lane)
            case 1:
                yield NewJob("work", payload, queue=QUEUES[n % 5])
            case 2:
                yield NewJob("work", payload, queue="reports", delay=3600 + n % 3600)
            case _:
                yield NewJob("work", payload, queue="sync", ordering=Ordering("flood"), priority=1)


async def wait_in_line(queue: Queue, count: int) -> int:
    """Parks that many jobs for one quota. Returns one that has many steps and much output too."""

    @queue.register("ask", queue="model")
    async def ask(job: Job) -> None:
        for n in range(job.payload):
            await job.step(f"page {n}", job.emit, {"page": n})
        async with job.spend(Quota("model", requests=Rate(1, per=86400)), requests=1):
            pass

    async with queue.spend(Quota("model", requests=Rate(1, per=86400)), requests=1):
        longest = await queue.enqueue("ask", count // 10)
    lanes = (Ordering(f"tenant:{n % 50}", concurrency=20, strict=False) for n in range(count - 1))
    await queue.enqueue_many(NewJob("ask", 0, ordering=lane) for lane in lanes)
    await queue.run_worker(queues=["model"], concurrency=200, burst=True)
    return longest.id


async def load(queue: Queue, url: str, jobs: int) -> dict[str, str]:
    """Fills the database, leaves a worker running on it, and returns the pages to time."""
    ended, lanes = jobs * 7 // 10, max(jobs // 100, 1)
    await queue.migrate()
    async with await psycopg.AsyncConnection.connect(url, autocommit=True) as connection:
        script = ENDED.format(count=ended, lanes=lanes, queues=f"ARRAY{QUEUES}")
        await connection.execute(script.encode())
    longest = await wait_in_line(queue, jobs // 200)
    source = unfinished(jobs - ended - jobs // 200, lanes)
    while batch := list(itertools.islice(source, 10_000)):
        await queue.enqueue_many(batch)
    last = (await queue.enqueue("work", queue="sync", ordering=Ordering("flood"))).id

    @queue.register("work")
    async def hold(job: Job) -> None:
        await asyncio.Event().wait()

    await queue.start_worker(queues=QUEUES, concurrency=SLOTS)
    async with await psycopg.AsyncConnection.connect(url, autocommit=True) as connection:
        async with asyncio.timeout(300):
            while (await connection.execute("SELECT FROM towpath.signal LIMIT 1")).rowcount:
                await asyncio.sleep(0.2)
        await connection.execute("VACUUM ANALYZE")  # as autovacuum would have, over those days
    if breaches := await queue.check():
        raise SystemExit(f"The loaded database is not one that workers could leave: {breaches}")
    return {
        "Overview, last hour": "/",
        "Overview, last day": "/?span=day",
        "Lanes, the flooded one among them": "/lanes",
        "Lanes, longest backlog": "/lanes?order=backlog",
        "The flooded lane": "/lane?queue=sync&lane=flood",
        "Jobs": "/jobs",
        "Jobs, pending in one queue": "/jobs?status=pending&queue=billing",
        "Jobs, completed in one queue": "/jobs?status=completed&queue=billing",
        "Jobs, completed in the flooded lane (none)": "/jobs?status=completed&lane=flood",
        "Jobs of a type that none has": "/jobs?type=nothing",
        "A job at the back of the flooded lane": f"/jobs/{last}",
        "A job with many steps, in a quota's line": f"/jobs/{longest}",
        "A job in the DLQ": "/jobs/1",
        "DLQ": "/dlq",
        "DLQ, by a type that none has": "/dlq?type=nothing",
        "Types": "/types",
        "Lanes, by a part of the key": "/lanes?search=NT:199",
        "Workers": "/workers",
        "Quotas": "/quotas",
        "A quota with a long line": "/quota?name=model",
        "Schedules": "/schedules",
        "Leases": "/leases",
    }


@contextlib.contextmanager
def dashboard(url: str) -> Iterator[int]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "towpath", "dashboard", "--port", str(port)]
    env = {**os.environ, "TOWPATH_DATABASE_URL": url, "TOWPATH_DASHBOARD_TOKEN": TOKEN}
    with subprocess.Popen(command, env=env) as process:
        try:
            while True:
                if process.poll() is not None:
                    raise SystemExit("The dashboard did not start.")
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            yield port
        finally:
            process.terminate()


def fetch(port: int, path: str) -> float:
    """Milliseconds from connecting to the last byte."""
    began = time.perf_counter()
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as client:
        client.request("GET", path, headers={"Authorization": f"Bearer {TOKEN}"})
        response = client.getresponse()
        response.read()
    if response.status != 200:
        raise SystemExit(f"{path} answered with status {response.status}.")
    return (time.perf_counter() - began) * 1000


def report(url: str, pages: dict[str, str], repeats: int) -> bool:
    with dashboard(url) as port:
        print(f"\n| page | median, ms | slowest, ms | under {TARGET_MS} ms |\n|---|--:|--:|---|")
        met = []
        for name, path in pages.items():
            fetch(port, path)  # opens connections and compiles the template
            times = [fetch(port, path) for _ in range(repeats)]
            met.append((median := statistics.median(times)) < TARGET_MS)
            print(f"| {name} | {median:.0f} | {max(times):.0f} | {'yes' if met[-1] else 'NO'} |")
    return all(met)


async def report_bulk(queue: Queue) -> bool:
    """The searches find the oldest job, and so read all the others first."""
    calls = {
        "A search by a field of the payload": lambda: queue.get_jobs(
            payload={"to": "user1@example.com"}
        ),
        "A search for text": lambda: queue.get_jobs(search="USER1@example"),
        "Figures for each type": queue.get_types,
        "Cancelling the delayed jobs": lambda: queue.cancel_all(queue="reports", status="pending"),
    }
    print(f"\n| call | found | s | under {TARGET_SECONDS} s |\n|---|--:|--:|---|")
    met = []
    for name, call in calls.items():
        began = time.perf_counter()
        found = await call()
        met.append((seconds := time.perf_counter() - began) < TARGET_SECONDS)
        count = found if isinstance(found, int) else len(found)
        print(f"| {name} | {count:,} | {seconds:.1f} | {'yes' if met[-1] else 'NO'} |")
    return all(met)


async def measure(url: str, jobs: int, repeats: int) -> bool:
    async with Queue(url, database_timeout=600) as queue:
        try:
            print(f"Loading {jobs:,} jobs.", flush=True)
            pages = await load(queue, url, jobs)
            print(await queue.stats(), flush=True)
            met = await asyncio.to_thread(report, url, pages, repeats)
            met &= await report_bulk(queue)
        finally:
            await queue.stop_worker(timeout=0)
    print(f"\n{os.cpu_count()} cores, load average {os.getloadavg()[0]:.1f}")
    return met


def main() -> None:
    parser = argparse.ArgumentParser(description="Time each page of the dashboard.")
    parser.add_argument("--jobs", type=int, default=2_000_000)
    parser.add_argument("--repeats", type=int, default=11, help="requests for each page")
    arguments = parser.parse_args()
    if arguments.jobs < 1000 or arguments.repeats < 1:
        parser.error("--jobs must be at least 1000, and --repeats at least 1")
    # These speed up the loading, and have no bearing on reads.
    with throwaway({"fsync": "off", "full_page_writes": "off", "max_wal_size": "2GB"}) as url:
        met = asyncio.run(measure(url, arguments.jobs, arguments.repeats))
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main()
