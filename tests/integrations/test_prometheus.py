import asyncio
import time

import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from towpath import ConfigurationError, NewJob, Ordering, Queue, Quota, Rate
from towpath.integrations.prometheus import instrument

from tests.support import idle, reaches, until


@pytest.fixture
def registry(queue):
    return instrument(queue, registry=CollectorRegistry())


def scrape(registry):
    """As Prometheus reads it: {(name, label values in the order of their names): value}."""
    families = text_string_to_metric_families(generate_latest(registry).decode())
    return {
        (sample.name, *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in families
        for sample in family.samples
    }


async def test_depth_and_oldest_wait_come_from_the_database(url, registry):
    name = 'mail "eu"\n\\'
    async with Queue(url) as other:
        await other.enqueue_many(NewJob("send", queue=name) for _ in range(3))
        await other.pause(name)
        before = (await other.stats(name)).oldest_wait
        found = scrape(registry)
        after = (await other.stats(name)).oldest_wait
    assert found["towpath_jobs", name, "pending"] == 3
    assert found["towpath_jobs", name, "dlq"] == 0
    assert found["towpath_paused", name] == found["towpath_database_up",] == 1
    assert 0 < before <= found["towpath_oldest_wait_seconds", name] <= after


async def test_quotas_come_from_the_database(queue, registry):
    async with queue.spend(Quota("llm", tokens=Rate(100, per=3600)), tokens=40) as spending:
        spending.settle(tokens=30, cents=2)
    found = scrape(registry)
    assert found["towpath_quota_limit", "llm", "tokens"] == 100
    assert found["towpath_quota_used", "llm", "tokens"] == 30
    assert found["towpath_quota_spent", "llm", "cents"] == 2
    assert found["towpath_quota_waiting", "llm"] == 0


async def test_runs_are_counted_and_timed_with_no_label_for_a_lane(queue, registry):
    @queue.register("charge", max_attempts=2)
    def charge(job):
        time.sleep(0.01)
        if job.payload == "bad":
            raise ValueError("declined")

    await queue.enqueue("charge", "good", ordering=Ordering("tenant:acme"))
    await queue.enqueue("charge", "bad", ordering=Ordering("tenant:zenith"))
    await queue.start_worker()
    await idle(queue)
    await queue.stop_worker()

    found = scrape(registry)
    assert found["towpath_runs_total", "completed", "default", "charge"] == 1
    assert found["towpath_runs_total", "failed", "default", "charge"] == 2
    assert found["towpath_lost_leases_total", "default", "charge"] == 0
    assert found["towpath_run_seconds_sum", "default", "charge"] >= 0.03
    assert found["towpath_wait_seconds_count", "default", "charge"] == 3
    assert found["towpath_wait_seconds_sum", "default", "charge"] >= 0.01  # behind the first job
    assert found["towpath_jobs", "default", "dlq"] == 1
    assert b"tenant" not in generate_latest(registry)


async def test_a_run_that_another_worker_took_over_counts_as_a_lost_lease(queue, registry, sql):
    release = asyncio.Event()

    @queue.register("slow")
    async def slow(job):
        await release.wait()

    added = await queue.enqueue("slow")
    await queue.start_worker()
    await reaches(queue, added.id, "processing")
    sql("UPDATE towpath.running SET token = token + 1000")
    release.set()
    await until(lambda: scrape(registry).get(("towpath_lost_leases_total", "default", "slow")))
    assert scrape(registry)["towpath_runs_total", "completed", "default", "slow"] == 0


async def test_a_scrape_outlasts_an_outage_and_shows_no_stale_depth(
    queue, registry, outage, caplog
):
    queue.register("noop", lambda job: None)
    await queue.enqueue("noop")
    await queue.run_worker(burst=True)
    depth = "towpath_jobs", "default", "pending"
    assert depth in scrape(registry)

    with outage():
        scrape(registry)
        found = scrape(registry)
    assert found["towpath_database_up",] == 0
    assert depth not in found
    assert found["towpath_runs_total", "completed", "default", "noop"] == 1
    assert caplog.text.count("Metrics leave out the queues") == 1
    assert scrape(registry)["towpath_database_up",] == 1


async def test_instrumenting_twice_counts_a_run_once(queue, registry):
    assert instrument(queue) is instrument(queue, registry=registry) is registry
    queue.register("noop", lambda job: None)
    await queue.enqueue("noop")
    await queue.run_worker(burst=True)
    assert scrape(registry)["towpath_runs_total", "completed", "default", "noop"] == 1


def test_instrumenting_does_not_connect_so_an_app_factory_can_still_configure(url):
    with Queue() as queue:
        registry = instrument(queue, registry=CollectorRegistry(auto_describe=True))
        queue.configure(url)
        assert scrape(registry)["towpath_database_up",] == 1


async def test_two_queues_cannot_share_a_registry(url, registry):
    with pytest.raises(ConfigurationError, match="Give each Queue its own"):
        instrument(Queue(url), registry=registry)
