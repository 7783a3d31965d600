"""Endings, new edges, events and parking in each order of their commits: nothing hangs."""

import psycopg
import pytest

from towpath import InvalidInput, NewJob, Quota, Rate
from towpath.storage.calls import work

from tests.proofs.driver import HOUR

CHILD = NewJob("t", queue="kids")


def parent_of(worker, count):
    [parent] = worker.add(1)
    assert worker.claim(queues=["default"]) == [parent]
    return parent, worker.join(parent, [CHILD] * count)


def goes_on(worker, job):
    worker.follow_up()
    assert worker.claim(queues=["default"]) == [job], "the waiter hangs"
    assert worker.claim(queues=["default"]) == []


def test_the_last_two_children_end_at_once(sessions):
    first, second, third = sessions
    parent, _ = parent_of(third, 2)
    third.park(parent)
    [one], [other] = first.claim(1, ["kids"]), second.claim(1, ["kids"])
    first.begin().finish(one)
    second.begin().finish(other)
    first.commit()
    assert third.claim(queues=["default"]) == []
    second.commit()
    goes_on(third, parent)
    assert third.completed_in(parent) == 2


def test_the_last_two_dependencies_end_at_once(sessions):
    first, second, third = sessions
    later = third.enqueue(after=third.add(2, queue="kids")).id
    third.follow_up()
    [one], [other] = first.claim(1, ["kids"]), second.claim(1, ["kids"])
    first.begin().finish(one)
    second.begin().finish(other)
    first.commit()
    assert third.claim(queues=["default"]) == [], "it started too early"
    second.commit()
    goes_on(third, later)


@pytest.mark.parametrize("commits_first", ["ending", "enqueue"])
def test_a_second_follower_is_added_as_the_first_is_released(sessions, commits_first):
    worker, producer, third = sessions
    [first] = worker.add(1, queue="kids")
    released = third.enqueue(after=[first], queue="other").id
    third.follow_up()
    worker.claim(queues=["kids"])
    later = producer.begin().enqueue(after=[first]).id
    worker.begin().finish(first)
    for session in (worker, producer) if commits_first == "ending" else (producer, worker):
        third.follow_up()
        session.commit()
    assert third.claim(queues=["other"]) == [released]
    goes_on(third, later)


@pytest.mark.parametrize("ending", ["commit", "rollback"])
def test_a_follower_is_being_cancelled_as_its_dependency_completes(sessions, ending):
    worker, operator, third = sessions
    [first] = worker.add(1, queue="kids")
    later = third.enqueue(after=[first]).id
    third.follow_up()
    worker.claim(queues=["kids"])
    operator.begin().on_job("cancel", later)
    worker.finish(first)
    getattr(operator, ending)()
    third.follow_up()
    assert third.claim(queues=["default"]) == ([later] if ending == "rollback" else [])


@pytest.mark.parametrize("order", ["child first", "parking first", "both open"])
def test_a_child_ends_as_its_parent_parks(sessions, order):
    worker, other, third = sessions
    parent, [child] = parent_of(worker, 1)
    other.claim(queues=["kids"])
    if order == "child first":
        other.finish(child)
        other.follow_up()
        worker.park(parent)
    else:
        worker.begin().park(parent)
        other.finish(child) if order == "parking first" else other.begin().finish(child)
        worker.commit()
        if order == "both open":
            assert third.claim(queues=["default"]) == []
            other.commit()
    goes_on(third, parent)


def test_two_runs_of_a_child_report_and_one_ending_counts(sessions):
    worker, zombie, heir = sessions
    parent, [child, last] = parent_of(worker, 2)
    worker.park(parent)
    assert zombie.claim(1, ["kids"]) == [child]
    zombie.expire(child)
    heir.recover()
    assert heir.claim(queues=["kids"]) == [child, last]
    assert (zombie.finish(child), heir.finish(child)) == ("refused", "completed")
    assert worker.claim(queues=["default"]) == []
    heir.finish(last)
    goes_on(worker, parent)
    assert worker.completed_in(parent) == 2


@pytest.mark.parametrize("isolation", ["REPEATABLE READ", "SERIALIZABLE"])
def test_a_completion_under_an_old_snapshot_tells_a_waiter_that_it_cannot_see(sessions, isolation):
    worker, handler, producer = sessions
    [first] = worker.add(1, queue="kids")
    worker.claim()
    handler.begin(isolation)
    later = producer.enqueue(after=[first]).id
    producer.follow_up()
    handler.run(work.complete_at_commit(worker.fences[first], None))
    handler.commit()
    goes_on(producer, later)


@pytest.mark.parametrize("ending", ["complete", "cancel"])
@pytest.mark.parametrize("commits_first", ["ending", "enqueue"])
def test_a_dependency_is_ending_just_as_it_is_named(sessions, ending, commits_first):
    worker, producer, third = sessions
    [first] = worker.add(1, queue="kids")
    if ending == "complete":
        worker.claim()
        worker.begin().finish(first)
    else:
        worker.begin().on_job("cancel", first)
    later = producer.begin().enqueue(after=[first], allow_failures=True).id
    for session in (worker, producer) if commits_first == "ending" else (producer, worker):
        third.follow_up()
        assert third.claim(queues=["default"]) == []
        session.commit()
    goes_on(third, later)


def test_a_child_is_the_duplicate_of_a_job_that_is_ending(sessions):
    worker, other, third = sessions
    shared = NewJob("t", queue="kids", dedup="k")
    [existing] = other.enqueue_many([shared])
    other.claim()
    [parent] = worker.add(1)
    worker.claim()
    other.begin().finish(existing.id)
    assert worker.join(parent, [shared]) == [existing.id]
    worker.park(parent)
    third.follow_up()
    other.commit()
    goes_on(third, parent)


@pytest.mark.parametrize("commits_first", ["event", "parking"])
def test_an_event_is_sent_as_its_job_parks(sessions, commits_first):
    worker, sender, third = sessions
    [job] = worker.add(1)
    worker.claim()
    assert not worker.ask(job, "event", "go")
    assert sender.begin().send_event(job)
    assert not worker.meanwhile(worker.begin().park, job).waited
    for session in (sender, worker) if commits_first == "event" else (worker, sender):
        assert third.claim() == []
        session.commit()
    goes_on(third, job)


@pytest.mark.parametrize("isolation", ["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"])
@pytest.mark.parametrize("began_first", ["wait", "transaction"])
def test_an_event_that_was_too_slow_to_be_heard_cannot_commit(sessions, isolation, began_first):
    worker, sender, _ = sessions
    [job] = worker.add(1)
    worker.claim()
    if began_first == "wait":
        worker.ask(job, "event", "go", due=HOUR)
    assert sender.begin(isolation).send_event(job, value=1)
    worker.sql("UPDATE towpath.wait SET due_at = now()")
    assert worker.ask(job, "event", "go", due=0).status == "timed_out"
    with pytest.raises(psycopg.errors.SerializationFailure):
        sender.commit()
    assert not sender.send_event(job, value=1)
    assert worker.ask(job, "event", "go", due=HOUR).status == "timed_out"


@pytest.mark.parametrize("isolation", ["READ COMMITTED", "REPEATABLE READ"])
def test_a_wait_does_not_time_out_while_its_event_is_committing(sessions, isolation):
    worker, sender, _ = sessions
    [job] = worker.add(1)
    worker.claim()
    assert sender.begin(isolation).send_event(job, value=1)
    sender.sql("SET CONSTRAINTS ALL IMMEDIATE")  # as far as a commit gets before others see it
    if isolation == "READ COMMITTED":
        assert worker.ask(job, "event", "go", due=0) is None
    sender.commit()
    assert worker.ask(job, "event", "go", due=0).status == "ok"


def test_an_event_after_the_due_time_is_late_though_no_run_has_looked(sessions):
    worker, sender, _ = sessions
    [job] = worker.add(1)
    worker.claim()
    worker.ask(job, "event", "go", due=HOUR)
    worker.sql("UPDATE towpath.wait SET due_at = now()")
    assert not sender.send_event(job)
    assert worker.ask(job, "event", "go").status == "timed_out"


def test_of_two_jobs_that_join_each_other_at_once_one_is_refused(sessions):
    first, second, _ = sessions
    jobs = [NewJob("t", dedup=key) for key in "ab"]
    a, b = (each.id for each in first.enqueue_many(jobs))
    assert (first.claim(1), second.claim(1)) == ([a], [b])
    first.begin().join(a, jobs[1:])
    step = second.meanwhile(second.join, b, jobs[:1])
    first.commit()
    with pytest.raises(InvalidInput, match="would form a cycle"):
        step.result()


def test_two_requests_for_the_last_of_a_quota_get_one_grant(sessions):
    first, second, _ = sessions
    quota = Quota("llm", tokens=Rate(100, HOUR))
    first.spend(quota, tokens=10)
    assert first.begin().spend(quota, tokens=60)[1].draw
    step = second.meanwhile(second.spend, quota, tokens=60)
    first.commit()
    assert step.result()[1].draw is None, "the limit was passed"
