"""How long an upgrade holds its locks, from each stored format.

    python -m benchmarks.upgrade [--jobs 2000000]

It starts its own PostgreSQL, and exits with 1 if an upgrade misses the target. Each starts from
the dump that its release wrote, with more jobs written straight into the tables. A migration is one
transaction, which takes its locks first, so its whole time counts.
"""

import argparse
import gzip
import sys
import time

import psycopg

from benchmarks.systems import ROOT
from towpath import Queue
from towpath.embedded import throwaway

TARGET_SECONDS = 4

# Seven in ten have completed. Of the rest a third each is ready, delayed and in a lane. One in four
# has a dedup key.
JOBS = """
SET search_path = towpath;
INSERT INTO job (id, enqueued_at, scheduled_for, priority, max_attempts, queue, type, payload,
                 lane, cap, strict, dedup_key, dedup_mode)
SELECT n, now(), now(), 0, 3, 'bulk', 'type-' || n % 23, json_build_object('account', n % 9973),
       CASE WHEN n % 10 = 9 THEN 'tenant:' || n % 20000 END, 1, true,
       CASE WHEN n % 4 = 0 THEN n::text END, CASE WHEN n % 4 = 0 THEN 'unfinished' END
FROM generate_series(1000001, 1000000 + {count}) n;
CREATE TEMPORARY VIEW bulk AS SELECT * FROM job WHERE queue = 'bulk';
INSERT INTO ended (id, ended_at, status) SELECT id, now(), 'completed' FROM bulk WHERE id % 10 < 7;
INSERT INTO ready (id, rank, turn, due_at, queue)
SELECT id, 0, id, now(), queue FROM bulk WHERE id % 10 = 7;
INSERT INTO scheduled (id, rank, due_at, queue)
SELECT id, 0, now() + interval '1 hour', queue FROM bulk WHERE id % 10 = 8;
INSERT INTO waiting (id, rank, due_at, position, queue, lane)
SELECT id, 0, now(), id, queue, lane FROM bulk WHERE id % 10 = 9;
INSERT INTO dedup (queue, type, key, job_id, version)
SELECT queue, type, dedup_key, id, 1 FROM bulk WHERE dedup_key IS NOT NULL;
SELECT setval('tick', 1000000 + {count});
"""
# From format 2 on, one job in five has also stored two steps and slept.
STEPS = """
INSERT INTO step (job_id, name, stored_at, value)
SELECT id, name, now(), '{"receipt": 1}' FROM bulk, unnest('{charge, ship}'::text[]) AS name
WHERE id % 5 = 3;
INSERT INTO wait (job_id, kind, name, began_at, due_at, answered_at, closed)
SELECT id, 'sleep', 'a day', now(), now(), now(), true FROM bulk WHERE id % 5 = 3;
"""


def upgrade_from(format: int, jobs: int) -> float:
    dump = ROOT / f"tests/promises/version_{format}.sql.gz"
    with throwaway() as url:
        with psycopg.connect(url, autocommit=True) as connection:
            connection.execute(gzip.decompress(dump.read_bytes()))
            connection.execute((JOBS.format(count=jobs) + STEPS * (format >= 2)).encode())
            connection.execute("VACUUM ANALYZE")
            connection.execute("CHECKPOINT")
        with Queue(url) as queue:
            began = time.perf_counter()
            if not queue.sync.migrate():
                raise SystemExit(f"There was nothing to upgrade in format {format}.")
            return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--jobs", type=int, default=2_000_000)
    jobs = parser.parse_args().jobs
    times = {format: upgrade_from(format, jobs) for format in (1, 2)}
    for format, seconds in times.items():
        print(f"From format {format}, {jobs:,} jobs: {seconds:.1f} s, wanted {TARGET_SECONDS} s")
    sys.exit(max(times.values()) > TARGET_SECONDS)


if __name__ == "__main__":
    main()
