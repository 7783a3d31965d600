"""One committer notifies for all, and a worker can tell that others are on their way."""

import asyncio

import psycopg
import pytest

from towpath import NewJob
from towpath.api.core import core_of
from towpath.worker.fetching import fetcher

from tests.proofs.driver import HOUR, Session
from tests.support import ended, until


@pytest.fixture
def hints(url):
    """The hints that have come since it was last called."""
    with psycopg.connect(url, autocommit=True) as listener:
        heard = []
        listener.add_notify_handler(lambda hint: heard.append(hint.payload))
        listener.execute("LISTEN towpath")

        def since():
            listener.execute("NOTIFY towpath, 'end'")
            while "end" not in heard:
                listener.execute("SELECT")
            return [heard.pop(0) for _ in list(heard)][:-1]

        yield since


def begins_to_commit(session, **options):
    job = session.begin().enqueue(**options)
    session.sql("SET CONSTRAINTS ALL IMMEDIATE")
    return job


def test_of_those_that_commit_together_one_notifies_for_each_queue(url, hints):
    with Session(url) as first, Session(url) as second, Session(url) as worker:
        early = begins_to_commit(first)
        late = begins_to_commit(second)
        worker.register().enqueue(queue="other")
        first.commit()
        reply = worker.exchange(5, queues=["default"])
        assert ([job.id for job in reply.jobs], reply.committing) == ([early.id], True)
        second.commit()
        reply = worker.exchange(5, queues=["default"])
        assert ([job.id for job in reply.jobs], reply.committing) == ([late.id], False)
    assert hints() == ["work:other", "work:default"]


def test_an_open_transaction_silences_nobody_and_a_distant_job_sends_no_hint(url, hints):
    with Session(url) as open_one, Session(url) as other:
        open_one.begin().enqueue()
        other.enqueue(delay=HOUR)
        assert hints() == []
        other.enqueue(delay=1)
        assert hints() == ["work:default"]


def test_a_transaction_may_fill_more_queues_than_the_server_has_locks(url, hints):
    with Session(url) as session:
        session.begin().enqueue_many(NewJob("t", queue=f"q{n}") for n in range(200))
        session.sql("SET CONSTRAINTS ALL IMMEDIATE")
        mine = (
            "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()"
        )
        assert session.sql(mine) == [(33,)]
        session.commit()
    assert len(hints()) == 200


def test_a_setting_turns_hints_off(url, hints):
    with Session(url) as session:
        session.begin().sql("SET LOCAL towpath.notify = off")
        session.send_event(session.enqueue().id)
        session.commit()
        assert hints() == []
        session.enqueue()
        assert hints() == ["work:default"]


async def test_a_worker_finds_a_job_whose_commit_sent_no_hint(queue, url, monkeypatch):
    monkeypatch.setattr(
        fetcher, "_REFETCH_PAUSES", (0.01,) * 10_000
    )  # however slow this machine is

    found = asyncio.Event()

    async def first_job(job):
        second.commit()
        await found.wait()  # its own ending would cause a look

    async def late_job(job):
        found.set()

    with Session(url) as first, Session(url) as second:
        queue.register("t", late_job)
        queue.register("first", first_job)
        await queue.start_worker(concurrency=2, polling_interval=600, recovery_interval=600)
        await until(lambda: core_of(queue).worker._engine._listener.listening)
        first.begin().add(1, "first")
        first.sql("SET CONSTRAINTS ALL IMMEDIATE")
        late = begins_to_commit(second)
        first.commit()
        await until(found.is_set)
        assert (await ended(queue, late)).status == "completed"


@pytest.mark.parametrize("followers", [1, 2])
@pytest.mark.parametrize("room", [0, 1, 2])
@pytest.mark.parametrize("queue", ["default", "other"])
def test_a_worker_notifies_only_of_the_followers_that_it_leaves(url, hints, followers, room, queue):
    with Session(url) as worker:
        [first] = worker.register().add(1)
        worker.add(followers, after=[first], queue=queue)
        assert worker.claim() == [first]
        hints()
        reply = worker.exchange(room, [worker.outcome(first)], queues=["default"])
        taken = min(room, followers) if queue == "default" else 0
        assert len(reply.jobs or ()) == taken
        assert hints() == ([f"work:{queue}"] if taken < followers else [])
