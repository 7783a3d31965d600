"""`runnable` is what one more worker would start, whether or not any is running."""

import pytest

from towpath import NewJob, Ordering, Rate
from towpath.storage.calls import read

from tests.proofs.driver import HOUR, Session


@pytest.fixture
def session(url):
    with Session(url) as session:
        yield session.register()


def is_exact(session, expected):
    shown = session.run(read.stats("default")).runnable
    assert session.sql("SELECT sum(runnable) FROM towpath.stats") == [(shown,)]
    started = session.claim(2000) + session.claim(2000)
    assert (shown, len(started)) == (expected, expected)
    assert session.run(read.stats(None)).runnable == 0
    return started


def test_caps_rates_pauses_and_delays(session):
    session.add(3)
    session.add(5, delay=HOUR)
    session.add(18, ordering=Ordering("capped", 2))
    session.add(9, ordering=Ordering("rated", 9, rate=Rate(4, HOUR)))
    session.add(9, ordering=Ordering("paused", 9))
    session.set_lane("paused", paused=True)
    session.add(1, ordering=Ordering("late"), delay=HOUR)
    started = is_exact(session, 3 + 2 + 4)
    session.set_queue(cap=len(started) + 2)
    session.add(7)
    is_exact(session, 2)


def test_jobs_that_wait_count_once_their_answer_has_come(session):
    parked = session.add(20)
    for id in session.claim():
        session.ask(id, "event", "go")
        session.park(id)
    [first] = session.add(1, delay=HOUR)
    session.enqueue_many([NewJob("t", after=first, allow_failures=True)])
    is_exact(session, 0)
    session.send_event(parked[0])
    session.send_event(parked[1], "another")
    is_exact(session, 1)
    session.on_job("cancel", first)
    is_exact(session, 1)


def test_counting_stops_at_a_thousand(session):
    session.add(1500)
    assert session.run(read.stats(None)).runnable == 1000
