"""The pages that a call reads stay flat as the backlog grows, under misleading statistics."""

import statistics

import pytest

from towpath import NewJob, Ordering
from towpath.storage.calls import diagnose, maintenance, read

from tests.proofs.driver import Session

SMALL, LARGE = 5_000, 100_000
SAMPLES = 5

pytestmark = pytest.mark.timeout(600)


class Meter(Session):
    def pages(self, step, *arguments, **options):
        """How many times a step asked for a page of the queue's tables and indexes."""
        count = (
            "SELECT sum(pg_stat_get_xact_blocks_fetched(oid)) FROM pg_class"
            " WHERE relnamespace = 'towpath'::regnamespace"
        )
        [(before,)] = self.begin().sql(count)
        self.result = step(*arguments, **options)
        [(after,)] = self.sql(count)
        self.commit()
        assert after > before
        return int(after - before)


@pytest.fixture
def meter(url):
    with Meter(url) as session:
        for (table,) in session.sql("SELECT tablename FROM pg_tables WHERE schemaname = 'towpath'"):
            session.sql(f"ALTER TABLE towpath.{table} SET (autovacuum_enabled = off)")
            session.sql(f"VACUUM ANALYZE towpath.{table}")
        yield session.register()


def costs(meter, lane_of, numbers):
    """Adds a job for each number, and then measures each kind of call."""
    jobs = meter.enqueue_many(NewJob("t", ordering=lane_of(number)) for number in numbers)
    found = {"first claim": [meter.pages(meter.claim, 10)]}
    assert 1 <= len(meter.result) <= 10
    running = meter.result
    while meter.run(maintenance.advance("default")):
        pass

    def measure(name, step, *arguments, **options):
        found.setdefault(name, []).append(meter.pages(step, *arguments, **options))
        return meter.result

    for job in jobs[-SAMPLES:]:
        meter.survey()
        ordering = lane_of(numbers[-1])
        measure("enqueue", meter.enqueue, ordering=ordering, dedup=str(job.id))
        measure("get_job", meter.run, read.get_job(job.id))
        measure("explain", meter.run, diagnose.job_facts(job.id))
        assert measure("cancel", meter.on_job, "cancel", job.id)
        reply = measure("claim", meter.exchange, 10, [meter.outcome(each) for each in running])
        running = [each.id for each in reply.jobs]
        assert 1 <= len(running) <= 10

        # With the flooded lane full, a newcomer is reached at no greater cost.
        newcomer = meter.enqueue(ordering=Ordering("newcomer"), priority=1).id
        assert measure("newcomer's claim", meter.claim, 1) == [newcomer]
        meter.finish(newcomer)
    meter.exchange(0, [meter.outcome(each) for each in running])
    # The doctor has no floors, so it walks the dead entries that vacuum has yet to remove.
    meter.sql("VACUUM (INDEX_CLEANUP ON) towpath.waiting")
    measure("doctor", meter.run, diagnose.signs())
    return {name: statistics.median(pages) for name, pages in found.items()}


@pytest.mark.parametrize(
    "lane_of",
    [lambda n: Ordering("flooded"), lambda n: Ordering(f"key:{n:06}"), lambda n: None],
    ids=["one key", "a key each", "no keys"],
)
def test_pages_read_stay_flat_from_five_thousand_jobs_to_a_hundred_thousand(
    meter, lane_of, monkeypatch
):
    monkeypatch.setattr(diagnose, "COUNT_LIMIT", 1000)  # below both backlogs
    small = costs(meter, lane_of, range(SMALL))
    large = costs(meter, lane_of, range(SMALL, LARGE))
    # Twenty times the jobs may add a level to each index, and no more.
    grown = {name for name in small if large[name] > small[name] * 1.6 + 10}
    assert not grown, {name: (small[name], large[name]) for name in grown}
