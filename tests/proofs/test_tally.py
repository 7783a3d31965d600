"""The counts stay short and true when no worker folds them."""

import pytest

from towpath.storage.calls import maintenance, read


def enqueue_singly(session, count):
    session.sql(
        "SELECT count(towpath.enqueue('t', queue => 'q' || n %% 2)) FROM generate_series(1, %s) n",
        count,
    )


def just_before_a_merge(session):
    session.sql("SELECT setval('towpath.tick', (nextval('towpath.tick') / 1009 + 2) * 1009 - 5)")


def rows(session):
    return session.sql("SELECT count(*) FROM towpath.tally")[0][0]


def test_a_merge_in_an_open_transaction_holds_up_nobody_and_loses_no_count(sessions):
    slow, other, _ = sessions
    just_before_a_merge(other)
    other.sql("SELECT setval('towpath.tick', nextval('towpath.tick') - 100)")
    enqueue_singly(other, 20)
    just_before_a_merge(other)
    enqueue_singly(slow.begin(), 10)
    assert rows(slow) < 10
    other.sql("SET lock_timeout = '1ms'")  # any wait at all is an error
    just_before_a_merge(other)
    enqueue_singly(other, 10)
    other.run(maintenance.fold_tally(100))
    assert other.run(read.stats("q1")).pending == 15
    slow.commit()
    assert other.run(read.stats("q1")).pending == 20


@pytest.mark.parametrize("isolation", ["REPEATABLE READ", "SERIALIZABLE"])
def test_a_transaction_whose_snapshot_has_rows_that_were_folded_does_not_fail(sessions, isolation):
    slow, other, _ = sessions
    enqueue_singly(other, 2)
    slow.begin(isolation)
    other.run(maintenance.fold_tally(100))
    just_before_a_merge(other)
    enqueue_singly(slow, 10)
    slow.commit()
    assert other.run(read.stats(None)).pending == 12
