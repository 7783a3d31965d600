"""What a release stored opens, whole, in every later one. make_dump.py says what the dumps hold."""

import gzip
from pathlib import Path

import psycopg
import pytest

from towpath import Dedup, InvalidInput, LeaseHeld, Queue, Rate
from towpath.testing import drain, enqueued

from tests.promises import waiters
from tests.support import RELEASES, idle

VERSIONS = RELEASES.keys()
STATUSES = {
    "completed": "completed", "dlq": "dlq", "cancelled": "cancelled", "retrying": "retrying",
    "processing": "processing",
    **dict.fromkeys(["behind dlq", "behind retrying", "deferred", "delayed", "debounced",
                     "unhandled", "ready", "signalled"], "pending"),
}  # fmt: skip


def restore(url, version=1):
    dump = Path(__file__).with_name(f"version_{version}.sql.gz").read_bytes()
    with psycopg.connect(url) as connection:
        connection.execute(gzip.decompress(dump))


@pytest.fixture(params=VERSIONS)
async def upgraded(request, empty_url):
    restore(empty_url, request.param)
    async with Queue(empty_url, retention=None) as queue:
        await queue.migrate()
        yield queue


async def test_a_stored_queue_opens_whole(upgraded):
    jobs = {job.type: job for job in await enqueued(upgraded) if job.queue != waiters.QUEUE}
    assert {type: job.status for type, job in jobs.items()} == STATUSES
    done, deferred = jobs["completed"], jobs["deferred"]
    assert (done.payload, done.headers, done.result) == (
        {"text": "é \0 '"},
        {"trace": "t"},
        {"ok": True},
    )
    assert (deferred.cursor, deferred.progress) == ({"page": 2}, {"done": 1})
    assert [run.error for run in await upgraded.history(jobs["dlq"].id)] == ["Fatal: declined"]
    lanes = {lane.key: lane for lane in await upgraded.get_lanes()}
    assert (lanes["blocked"].paused_by, lanes["strict"].deferred) == (jobs["dlq"].id, 1)
    assert (lanes["overridden"].concurrency, lanes["loose"].rate) == (7, Rate(9, 1))
    queues = {queue.name: queue for queue in await upgraded.get_queues()}
    assert (queues["crashes"].global_concurrency, queues["shared"].rate) == (2, Rate(5, 60))
    [schedule] = await upgraded.get_schedules()
    assert (schedule.cron, schedule.timezone) == ("0 3 * * *", "Europe/Paris")
    assert (await upgraded.enqueue("completed", dedup=Dedup("once", "retained"))).id == done.id
    with pytest.raises(InvalidInput, match="requires an ordering"):
        await upgraded.enqueue("t", queue="shared")
    with pytest.raises(LeaseHeld):
        await upgraded.lease("provider").__aenter__()
    assert await upgraded.check() == []


async def test_a_stored_queue_drains_in_order(upgraded):
    ran = []
    await upgraded.unschedule("nightly")
    for job in await enqueued(upgraded):
        if job.status in ("pending", "retrying") and job.queue != waiters.QUEUE:
            await upgraded.run_now(job.id)
    await upgraded.replay_all(queue="default")
    for type in STATUSES:
        upgraded.register(type, lambda job: ran.append(job.type))
    await upgraded.start_worker(queues=["default", "crashes"], recovery_interval=0.1)
    counts = [(await idle(upgraded, name)).completed for name in ("default", "crashes")]
    assert counts == [len(STATUSES) - 2, 1]
    assert sorted(ran) == sorted(STATUSES.keys() - {"completed", "cancelled"})
    assert ran.index("dlq") < ran.index("behind dlq")
    assert ran.index("retrying") < ran.index("behind retrying")
    assert await upgraded.check() == []


@pytest.mark.parametrize("upgraded", [each for each in VERSIONS if each >= 2], indirect=True)
async def test_jobs_parked_on_every_kind_of_wait_finish_with_no_step_repeated(upgraded):
    async def cases():
        jobs = await upgraded.get_jobs(queue=waiters.QUEUE)
        return {job.headers["case"]: job for job in jobs if job.headers}

    before = await cases()
    assert {name: job.waiting_for for name, job in before.items() if job.waiting_for} == {
        **dict.fromkeys(["event", "timeout", "timed out", "caught join"], 'the event "go"'),
        "sleep": 'the end of the sleep "long"',
        "join": '1 of the 2 jobs of the join "parts"',
        "after": "1 of the 1 jobs that it comes after",
        "quota": 'the quota "lifelong"',
        "lease": 'the lease "cooling"',
    }
    called = waiters.register(upgraded, mended=True)
    for name in ("event", "timeout", "timed out", "caught join"):
        assert await upgraded.send_event(before[name].id, "go", "sent")
    await upgraded.replay(before["dead join"].id)
    await drain(upgraded, queues=[waiters.QUEUE], skip_delays=True)
    assert {name: job.result for name, job in (await cases()).items()} == {
        "retried": [10_000, 2, "last"],
        **dict.fromkeys(["event", "timeout"], [1, "sent", "last"]),  # noqa: RUF024
        "timed out": ["remind", "sent"],
        "sleep": {"kept": True},
        "join": [[1, 2], "last"],
        "dead join": [[1, "breaks"], "last"],
        "caught join": ["refund", "sent"],
        "pages": [1, 2],
        "late": "late",
        "after": ["late"],
        **dict.fromkeys(["spent", "quota", "cooled", "lease"], "call"),
    }
    last = [f"{type} last" for type in ("joins", "joins", "listens", "listens", "retried")]
    assert sorted(called) == sorted([*last, "leases call", "spends call"])
    assert await upgraded.check() == []


def shape(url):
    with psycopg.connect(url) as connection:
        return connection.execute("""
            SELECT concat_ws(' ', table_name, column_name, data_type, is_nullable, column_default)
            FROM information_schema.columns WHERE table_schema = 'towpath'
            UNION ALL SELECT indexdef FROM pg_indexes WHERE schemaname = 'towpath'
            UNION ALL SELECT concat(oid::regprocedure, md5(prosrc)) FROM pg_proc
                      WHERE pronamespace = 'towpath'::regnamespace
            ORDER BY 1
        """).fetchall()


def test_an_upgraded_schema_is_the_same_as_a_fresh_one(upgraded, empty_url, url):
    assert shape(empty_url) == shape(url)
