"""Schedules, dedup keys, counts and pruning."""

import asyncio
import math

from towpath import Dedup, NewJob
from towpath.storage.calls import maintenance, read
from towpath.worker.maintenance.cron import Cron

from tests.costs.table import row

DEBOUNCE = Dedup("k", "debounce", window=0.001)


def add_schedules(meter, count, next_at, paused=False):
    meter.sql(
        """
        INSERT INTO towpath.schedule (
            name, cron, timezone, catch_up, overlap, in_code, job, next_at, paused)
        SELECT gen_random_uuid(), '@yearly', 'UTC', 'latest', true, false,
               '{"type": "t", "payload": "null"}', %s::timestamptz, %s
        FROM generate_series(1, %s)
        """,
        next_at,
        paused,
        count,
    )


def add_ended(meter, count, queue, age):
    meter.sql(
        """
        WITH bodies AS (
            INSERT INTO towpath.job (
                id, enqueued_at, scheduled_for, priority, max_attempts, queue, type, payload)
            SELECT nextval('towpath.tick'), now(), now(), 0, 3, %s, 't', 'null'
            FROM generate_series(1, %s) RETURNING id
        )
        INSERT INTO towpath.ended (id, ended_at, status)
        SELECT id, now() - %s::interval, 'completed' FROM bodies
        """,
        queue,
        count,
        age,
    )


def prune(meter):
    while meter.run(maintenance.prune_jobs(None, 2000)):
        pass


@row(size=500)
def a_tick_among_other_schedules(meter, size):
    add_schedules(meter, size, "2200-01-01Z")
    add_schedules(meter, size, None, paused=True)
    add_schedules(meter, 20, "2020-01-01Z")
    with meter.measure(jobs=20):
        asyncio.run(Cron(meter, ()).perform())
    assert meter.run(read.stats(None)).pending == 20


@row(size=50)
def a_tick_among_others_that_are_due_too(meter, size):
    add_schedules(meter, 500, "2200-01-01Z")
    add_schedules(meter, size, "2020-01-01Z")
    meter.add(500, queue="other")
    with meter.measure(jobs=size) as counts:
        cron = Cron(meter, ())
        while asyncio.run(cron.perform()) == 0:
            pass
    assert meter.run(read.stats("default")).pending == size
    assert counts["calls"] < size / 10


@row(size=300)
def a_batch_with_one_dedup_key(meter, size):
    """What is written to temporary files, where little memory is allowed."""
    batch = "SELECT towpath._enqueue_v2(json_agg(%s::json), string_agg('1', chr(30)), true)"
    job = '{"type": "t", "dedup_key": "k", "dedup_mode": "unfinished"}'
    meter.begin().sql("SET LOCAL work_mem = '64kB'")
    with meter.measure(jobs=size) as counts:
        explain = f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) {batch} FROM generate_series(1, {size})"
        [(plan,)] = meter.sql(explain, job)
        # The batch itself may be written out, which takes under a block for every 20 jobs.
        counts["temp blocks"] = max(plan[0]["Plan"]["Temp Written Blocks"], size / 20)
    meter.commit()


@row(size=30)
def a_debounced_job_after_earlier_runs_of_its_key(meter, size):
    def run_one():
        job_id = meter.enqueue(dedup=DEBOUNCE).id
        meter.on_job("run_now", job_id)
        assert meter.claim() == [job_id]
        meter.finish(job_id)

    meter.enqueue_many(
        NewJob("t", dedup=Dedup(str(n), "debounce", window=3600)) for n in range(500)
    )
    for _ in range(size):
        run_one()
    meter.sql("VACUUM towpath.debounce, towpath.ready, towpath.running, towpath.scheduled")
    with meter.measure():
        run_one()


@row(size=1009)
def stats_after_single_enqueues_with_no_worker(meter, size):
    meter.sql("SELECT setval('towpath.tick', (nextval('towpath.tick') / 1009 + 1) * 1009 + 100)")
    for _ in range(size // 1009):
        meter.sql("SELECT count(towpath._enqueue_v2('[{\"type\": \"t\"}]', n::text, false))"
                  " FROM generate_series(1, 1009) n")  # fmt: skip
    with meter.measure() as counts:
        counts["rows to add up"] = meter.sql("SELECT count(*) FROM towpath.tally")[0][0]
    assert meter.run(read.stats(None)).pending == size


@row(size=500)
def pruning_beside_jobs_that_are_kept_longer(meter, size):
    meter.run(maintenance.store_retention(None, math.inf, True))
    meter.run(maintenance.store_retention(["brief"], 60, True))
    add_ended(meter, size, "for good", "1 day")
    prune(meter)
    meter.run(maintenance.prune_jobs(7 * 86400, 2000, given=False))  # a process with a longer one
    add_ended(meter, 50, "brief", "1 minute")
    with meter.measure(jobs=50):
        prune(meter)
    assert meter.sql("SELECT count(*) FROM towpath.job") == [(size,)]
