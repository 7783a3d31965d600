"""Producers' open transactions, beside each other and beside workers."""

import psycopg
import pytest
from psycopg.errors import SerializationFailure

from towpath import Dedup, NewJob, Ordering, Rate
from towpath.storage.calls import maintenance, work

from tests.proofs.driver import HOUR
from tests.support import until_sync

DEBOUNCE = Dedup("k", "debounce", window=0.001)
MODES = [Dedup("k"), Dedup("k", "retained"), Dedup("k", "throttle", window=HOUR), DEBOUNCE]


@pytest.mark.parametrize("dedup", MODES, ids=lambda dedup: dedup.mode)
def test_a_duplicate_waits_for_an_open_holder_of_its_key(sessions, dedup):
    a, b, _ = sessions
    a.begin().enqueue(dedup=dedup)
    second = b.begin().meanwhile(b.enqueue, dedup=dedup)
    a.rollback()
    assert second.waited
    assert second.result().created
    third = a.meanwhile(a.enqueue, dedup=dedup)
    b.commit()
    assert (third.result().id, third.result().created) == (second.result().id, False)


@pytest.mark.parametrize("used_before", [False, True])
@pytest.mark.parametrize("dedup", [Dedup("k"), DEBOUNCE], ids=lambda dedup: dedup.mode)
def test_under_repeatable_read_the_loser_of_a_key_is_told_to_retry(sessions, dedup, used_before):
    a, b, worker = sessions
    if used_before:
        a.enqueue(dedup=dedup)
        until_sync(worker.drain)
    winner = a.begin("REPEATABLE READ").enqueue(dedup=dedup)
    loser = b.begin("REPEATABLE READ").meanwhile(b.enqueue, dedup=dedup)
    a.commit()
    with pytest.raises(SerializationFailure):
        loser.result()
    b.rollback()
    assert b.enqueue(dedup=dedup).id == winner.id


@pytest.mark.parametrize("first", ["enqueue", "replay"])
def test_a_freed_key_goes_to_an_enqueue_or_to_a_replay(sessions, first):
    producer, operator, worker = sessions
    dead = producer.enqueue(dedup="k").id
    worker.claim()
    worker.finish(dead, "fatal")
    if first == "enqueue":
        assert producer.begin().enqueue(dedup="k").created
        replay = operator.meanwhile(operator.on_job, "replay", dead)
        producer.commit()
        with pytest.raises(psycopg.Error, match="has its dedup key"):
            replay.result()
    else:
        operator.begin().on_job("replay", dead)
        enqueue = producer.meanwhile(producer.enqueue, dedup="k")
        operator.commit()
        assert enqueue.result().id == dead
    assert len(worker.drain()) == 1


def test_batches_with_the_same_keys_in_opposite_orders_do_not_deadlock(sessions):
    a, b, gate = sessions
    jobs = [NewJob("t", dedup=key) for key in "amz"]
    gate.begin().enqueue(dedup="m")  # stops both halfway
    batches = a.meanwhile(a.enqueue_many, jobs), b.meanwhile(b.enqueue_many, jobs[::-1])
    gate.rollback()
    forwards, backwards = (batch.result() for batch in batches)
    assert [each.id for each in forwards] == [each.id for each in backwards[::-1]]
    assert sum(each.created for each in forwards + backwards) == 3


def claim_when_due(worker):
    return until_sync(lambda: worker.exchange(10).jobs)


def test_a_debounce_that_loses_to_a_claim_adds_a_run_and_holds_up_no_worker(sessions):
    producer, worker, _ = sessions
    first = producer.enqueue("old", dedup=DEBOUNCE).id
    claim_when_due(worker.begin())
    late = producer.begin().meanwhile(producer.enqueue, "new", dedup=DEBOUNCE)
    worker.commit()
    assert late.result().created
    failure = worker.meanwhile(worker.finish, first, "fatal")
    assert (failure.waited, failure.result()) == (False, "dlq")
    producer.commit()
    assert [job.payload for job in claim_when_due(worker)] == ['"new"']


def test_a_debounce_whose_snapshot_missed_the_start_is_told_to_retry(sessions):
    producer, worker, _ = sessions
    producer.enqueue("old", dedup=DEBOUNCE)
    producer.begin("REPEATABLE READ")
    claim_when_due(worker)
    with pytest.raises(SerializationFailure):
        producer.enqueue("new", dedup=DEBOUNCE)


def try_to_start(worker, job_id):
    worker.on_job("run_now", job_id)
    return worker.claim()


@pytest.mark.parametrize("ordering", [None, Ordering("k", 2), Ordering("k", 2, strict=False)])
def test_the_latest_debounced_payload_runs_after_the_retries_of_an_older_one(sessions, ordering):
    worker, *_ = sessions
    old = worker.enqueue(dedup=DEBOUNCE, ordering=ordering).id
    assert try_to_start(worker, old) == [old]
    worker.on_job("cancel", worker.enqueue(dedup=DEBOUNCE, ordering=ordering).id)
    latest = worker.enqueue(dedup=DEBOUNCE, ordering=ordering).id
    assert try_to_start(worker, latest) == []
    worker.finish(old, "failed", delay=HOUR)
    assert try_to_start(worker, latest) == []
    worker.on_job("run_now", old)
    assert try_to_start(worker, latest) == [old]  # one claim takes both
    worker.finish(old)
    assert try_to_start(worker, latest) == [latest]


def test_a_debounced_job_does_not_wait_for_a_replay_that_is_behind_it_in_its_lane(sessions):
    worker, *_ = sessions
    old = worker.enqueue(dedup=DEBOUNCE, ordering=Ordering("k")).id
    try_to_start(worker, old)
    latest = worker.enqueue(dedup=DEBOUNCE, ordering=Ordering("k")).id
    worker.finish(old, "fatal")
    worker.on_job("replay", old)
    worker.on_job("run_now", latest)
    assert worker.drain() == [latest, old]


@pytest.mark.parametrize("isolation", ["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"])
def test_an_open_producer_blocks_no_worker_and_no_producer_with_another_key(sessions, isolation):
    slow, worker, other = sessions
    lane = Ordering("k", 3, rate=Rate(100, HOUR))
    pruned = worker.enqueue(dedup="ended").id
    worker.drain()
    done, failed, crashed = (worker.enqueue(ordering=lane, dedup=key).id for key in "abc")
    worker.claim()
    worker.enqueue(dedup=DEBOUNCE)
    slow.begin(isolation).enqueue_many(
        [NewJob("t", ordering=lane, dedup=key) for key in ("a", "b", "c", "ended", "new")]
        + [NewJob("t", dedup=DEBOUNCE), NewJob("t", queue="new", ordering=Ordering("new"))]
    )

    for session in (worker, other):
        session.sql("SET lock_timeout = '1ms'")  # any wait at all is an error
    assert other.enqueue(ordering=lane, dedup="another").created
    assert other.enqueue(queue="new", ordering=Ordering("new"), dedup="new").created
    worker.run(work.heartbeat(worker.worker_id, 1, [done], [worker.fences[done].token], []))
    assert worker.finish(done) == "completed"
    assert worker.finish(failed, "fatal") == "dlq"
    worker.expire(crashed)
    assert worker.recover() == [crashed]
    worker.set_lane("k", cap=1)
    worker.set_queue(cap=5)
    assert len(worker.drain()) == 3
    worker.survey()
    worker.sweep_lanes()
    for chore in (
        maintenance.prune_jobs(0, 100),
        maintenance.fold_tally(100),
        maintenance.drop_expired(100),
    ):
        worker.run(chore)
    assert worker.job(pruned) is None
    slow.commit()
