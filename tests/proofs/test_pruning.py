"""Which jobs pruning deletes, a pass at a time."""

import math

import pytest

from towpath import NewJob
from towpath.storage.calls import maintenance

from tests.support import until_sync

DAY = 86400
DEFAULT = 7 * DAY


def ended(session, queue="default", days_ago=30, count=1):
    ids = session.add(count, queue=queue)
    for job_id in ids:
        session.on_job("cancel", job_id)
    session.sql(
        "UPDATE towpath.ended SET ended_at = now() - %s * interval '1 day' WHERE id = ANY (%s)",
        days_ago,
        ids,
    )
    return ids


def store(session, seconds, queues=None, given=True):
    session.run(maintenance.store_retention(queues, seconds, given))


def prune(session, own=None, given=False, limit=100):
    """Returns the jobs that are left."""
    while session.run(maintenance.prune_jobs(own, limit, given=given)):
        pass
    return [job_id for (job_id,) in session.sql("SELECT id FROM towpath.job ORDER BY id")]


def test_with_nothing_stored_only_a_retention_that_was_given_deletes(sessions):
    session, *_ = sessions
    ids = ended(session)
    assert prune(session) == ids
    assert prune(session, own=DEFAULT) == ids
    assert prune(session, own=DEFAULT, given=True) == []


@pytest.mark.parametrize(
    ("stored", "is_kept"),
    [
        ([(DEFAULT, None, False)], False),
        ([(math.inf, None, True), (DEFAULT, None, False)], True),
        ([(math.inf, None, True), (DEFAULT, ["default"], False)], True),
        ([(math.inf, ["default"], True), (DEFAULT, None, False)], True),
        ([(math.inf, ["default"], True), (DAY, None, True)], True),
        ([(math.inf, None, True), (DAY, None, True)], False),
        ([(math.inf, None, True), (DAY, ["default"], True)], False),
        ([(DAY, ["default"], True), (math.inf, None, True)], True),
        ([(DAY, ["another"], True)], True),
    ],
)
def test_which_of_the_stored_retentions_counts(sessions, stored, is_kept):
    session, *_ = sessions
    ids = ended(session)
    for each in stored:
        store(session, *each)
    assert prune(session) == (ids if is_kept else [])


def test_a_process_deletes_nothing_sooner_than_its_own_retention(sessions):
    session, *_ = sessions
    store(session, 60)
    ids = ended(session, days_ago=1)
    assert prune(session, own=DEFAULT) == ids
    assert prune(session) == []


def test_jobs_that_were_passed_over_follow_each_change_of_their_queues_retention(sessions):
    session, *_ = sessions
    store(session, DAY)
    session.set_queue("audit", retention=365 * DAY)
    older = ended(session, "audit", 100, count=7)
    ended(session, "default", 50, count=7)
    newer = ended(session, "audit", 10, count=7)
    assert prune(session, limit=3) == older + newer  # each group shares one time
    session.set_queue("audit", retention=20 * DAY)
    assert prune(session, own=math.inf, given=True, limit=3) == newer
    session.set_queue("audit", retention=None)
    assert prune(session, limit=3) == []
    assert session.sql("SELECT FROM towpath.kept") == []


def test_an_ending_that_commits_behind_the_walk_is_found(sessions):
    session, *_ = sessions
    store(session, DAY)
    session.set_queue("audit", retention=365 * DAY)
    kept = ended(session, "audit", 100, count=7)
    assert prune(session) == kept
    ended(session, days_ago=50)
    until_sync(lambda: prune(session, limit=3) == kept)


def test_pruning_goes_on_after_the_clock_has_stepped_back(sessions):
    session, *_ = sessions
    store(session, 0)
    session.set_queue("audit", retention=365 * DAY)
    kept = ended(session, "audit", count=7)
    prune(session)
    session.sql("UPDATE towpath.prune_cursor SET ended_at = now() + interval '1 hour'")
    ended(session, days_ago=0)
    assert prune(session, limit=3) == kept


def test_a_locked_job_holds_up_no_other_and_goes_once_it_is_free(sessions):
    session, user, _ = sessions
    store(session, DAY)
    locked, *_ = ended(session, count=5)
    user.begin().sql("SELECT FROM towpath.job WHERE id = %s FOR UPDATE", locked)
    session.sql("SET lock_timeout = '1ms'")
    assert prune(session, limit=1) == [locked]
    user.commit()
    session.sql("UPDATE towpath.kept SET retry_at = retry_at - interval '2 seconds'")
    assert prune(session) == []


def test_a_job_is_kept_while_another_needs_it(sessions):
    session, *_ = sessions
    store(session, 0)
    needed = NewJob("t")
    first, waiter = session.enqueue_many([needed, NewJob("t", after=[needed])])
    assert session.claim() == [first.id]
    session.finish(first.id)
    assert prune(session) == [first.id, waiter.id]
    session.run(maintenance.follow_up(100))
    assert session.claim() == [waiter.id]
    session.finish(waiter.id, "fatal")
    session.sql("UPDATE towpath.kept SET retry_at = now()")
    assert prune(session) == [first.id, waiter.id]
    session.on_job("replay", waiter.id)
    assert session.drain() == [waiter.id]
    prune(session)
    assert prune(session) == []
