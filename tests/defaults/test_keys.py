"""Only a job that will still run, and will see the change, stands in for a duplicate."""

import psycopg
import pytest

from towpath import Dedup, NewJob, Queue
from towpath.storage.calls import manage, work

from tests.support import until_sync

DEBOUNCE = Dedup("k", "debounce", window=0.001)


def claimed(worker):
    return until_sync(worker.claim)


@pytest.mark.parametrize("dedup", ["k", Dedup("k", "retained"), Dedup("k", "throttle", window=60)])
def test_a_job_waits_for_the_transaction_that_it_stands_in_for(sessions, dedup):
    worker, producer, *_ = sessions
    first, other = worker.enqueue(dedup=dedup), worker.enqueue()
    assert not producer.begin().enqueue(dedup=dedup).created
    step = worker.meanwhile(worker.claim)
    assert (step.waited, step.result()) == (False, [other.id])
    with Queue(worker.url) as queue:
        assert "still open" in queue.sync.explain(first.id)
    producer.commit()
    assert claimed(worker) == [first.id]


def test_an_open_duplicate_of_a_running_job_holds_no_worker_up(sessions):
    worker, producer, *_ = sessions
    first = worker.enqueue(dedup="k")
    worker.claim()
    assert not producer.begin().enqueue(dedup="k").created
    step = worker.meanwhile(worker.finish, first.id, "failed")
    assert (step.waited, step.result()) == (False, "retrying")
    producer.commit()


def test_producers_who_take_turns_cannot_hold_a_job_back_for_ever(sessions):
    worker, early, late, *_ = sessions
    first = worker.enqueue(dedup="k")
    early.begin().enqueue(dedup="k")
    assert worker.claim() == []
    worker.sql("UPDATE towpath.job SET held_since = held_since - interval '1 minute'")
    second = late.begin().enqueue(dedup="k")
    assert second.created
    early.commit()
    assert claimed(worker) == [first.id]
    late.commit()
    assert worker.claim() == []  # one at a time
    worker.finish(first.id)
    assert claimed(worker) == [second.id]


@pytest.mark.parametrize("dedup", ["k", DEBOUNCE])
def test_a_job_that_its_transaction_cancels_has_a_successor(sessions, dedup):
    worker, producer, *_ = sessions
    old = worker.enqueue("old plan", dedup=dedup)
    producer.begin().run(manage.cancel_at_commit(old.id))
    new = producer.enqueue("new plan", dedup=dedup)
    producer.commit()
    assert (new.created, worker.job(old.id).status) == (True, "cancelled")
    assert claimed(worker) == [new.id]


def test_the_successor_of_a_cancelled_run_starts_once_that_has_stopped(sessions):
    worker, *_ = sessions
    old = worker.enqueue(dedup="k")
    worker.claim()
    worker.on_job("cancel", old.id)
    new = worker.enqueue(dedup="k")
    assert (new.created, worker.enqueue(dedup="k").id, worker.claim()) == (True, new.id, [])
    worker.finish(old.id, "cancelled")
    assert claimed(worker) == [new.id]


def test_a_job_that_has_expired_has_a_successor(sessions):
    worker, *_ = sessions
    worker.enqueue(dedup="k", expires=0.001)
    new = until_sync(lambda: (added := worker.enqueue(dedup="k")).created and added)
    assert claimed(worker) == [new.id]


@pytest.mark.parametrize("isolation", ["REPEATABLE READ", "SERIALIZABLE"])
def test_an_old_snapshot_fails_rather_than_trust_a_job_that_has_ended(sessions, isolation):
    worker, producer, *_ = sessions
    first = worker.enqueue(dedup="k")
    assert not producer.begin(isolation).enqueue(dedup="k").created
    producer.commit()
    producer.begin(isolation)
    assert worker.drain() == [first.id]
    with pytest.raises(psycopg.errors.SerializationFailure):
        producer.enqueue(dedup="k")
    producer.rollback()


def test_a_replay_of_many_gives_way_to_a_producer_of_the_same_keys(sessions):
    worker, producer, *_ = sessions
    dead = [each.id for each in worker.enqueue_many(NewJob("t", dedup=key) for key in "ba")]
    for job in worker.claim():
        worker.finish(job, "fatal", error="Fatal: no")
    producer.begin().enqueue(dedup="b")
    replay = manage.change_jobs("replay", dead, {"statuses": ["dlq"]}, {})
    step = worker.meanwhile(worker.run, replay)
    assert producer.enqueue(dedup="a").created
    with pytest.raises(psycopg.errors.LockNotAvailable):  # on which a client tries again
        step.result()
    producer.commit()
    assert len(worker.run(replay).refused) == 2


@pytest.mark.parametrize("call", ["complete", "cancel"])
def test_serializable_transactions_about_different_jobs_all_commit(sessions, call):
    worker, *others = sessions
    jobs = worker.add(len(others))
    if call == "complete":
        worker.claim()
    for session in others:
        session.begin("SERIALIZABLE")
    for session, job in zip(others, jobs, strict=True):
        for result in ("1", "2"):
            if call == "complete":
                session.run(work.complete_at_commit(worker.fences[job], result))
            else:
                session.run(manage.cancel_at_commit(job))
    for session in others:
        session.sql("SET CONSTRAINTS ALL IMMEDIATE")  # so that their commits overlap too
    for session in others:
        session.commit()
    ending = ("completed", 2) if call == "complete" else ("cancelled", None)
    assert {(job.status, job.result) for job in map(worker.job, jobs)} == {ending}


def test_nothing_is_prepared_on_a_callers_connection(queue, url):
    with psycopg.connect(url, cursor_factory=psycopg.ClientCursor) as connection:
        for _ in range(10):
            queue.sync.enqueue("t", connection=connection)
        assert connection.execute("SELECT FROM pg_prepared_statements").fetchall() == []


def test_a_successor_waits_also_for_the_run_that_a_cancelled_one_waited_for(sessions):
    worker, producer, *_ = sessions
    old = worker.enqueue(dedup="k")
    worker.claim()
    worker.on_job("cancel", old.id)
    worker.on_job("cancel", worker.enqueue(dedup="k").id)
    producer.begin().run(manage.cancel_at_commit(worker.enqueue(dedup="k").id))
    new = producer.enqueue(dedup="k")
    producer.commit()
    assert worker.claim() == []
    worker.finish(old.id, "cancelled")
    assert claimed(worker) == [new.id]


def test_transactions_that_a_job_stands_in_for_can_each_cancel_it(sessions):
    worker, *producers = sessions[:3]
    old = worker.enqueue(dedup="k")
    for each in producers:
        assert not each.begin().enqueue(dedup="k").created
        each.run(manage.cancel_at_commit(old.id))
    for each in producers:
        each.commit()
        assert worker.job(old.id).status == "cancelled"


def test_an_open_duplicate_holds_no_operator_up(sessions):
    worker, producer, *_ = sessions
    first = worker.enqueue(dedup="k", delay=3600)
    producer.begin().enqueue(dedup="k")
    with Queue(worker.url) as queue:
        queue.sync.run_now(first.id)
        queue.sync.update(first.id, priority=3)
        assert worker.claim() == []
        assert queue.sync.cancel_all(dedup="k") == 1
    producer.commit()
