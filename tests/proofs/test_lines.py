"""Whose turn it is in a line, step by step."""

import collections

import pytest

from towpath import NewJob, Ordering, Quota, Rate
from towpath.storage.calls import manage, quotas

from tests.proofs.driver import HOUR


class Line:
    """A quota that an operator holds at its use so far, and opens by a few tokens at a time."""

    quota = Quota("llm", tokens=Rate(1000, HOUR))

    def __init__(self, session):
        self.session, self.limit, self.wants, self.served = session, 1000, {}, []
        session.spend(self.quota, tokens=1000)

    def add(self, name, count, tokens=1, **options):
        ids = self.session.add(count, **options)
        self.wants |= dict.fromkeys(ids, (name, tokens))
        self.work()
        return ids

    def work(self):
        session = self.session
        while (reply := session.exchange(100)).jobs or reply.more:
            for job in reply.jobs or ():
                if job.id not in self.wants:
                    continue  # it goes on running
                name, tokens = self.wants[job.id]
                if session.spend(self.quota, job.id, tokens=tokens)[1].draw:
                    self.served.append(name)
                    session.finish(job.id)
                else:
                    session.park(job.id)

    def open(self, tokens, times=1):
        before = len(self.served)
        for _ in range(times):
            self.limit += tokens
            self.session.run(quotas.set_quota("llm", {"tokens": Rate(self.limit, HOUR)}))
            self.work()
        return self.served[before:]


@pytest.fixture
def line(sessions):
    return Line(sessions[0])


def loose(key, cap=2, **options):
    return Ordering(key, cap, strict=False, **options)


def test_priority_goes_first(line):
    line.add("flood", 60, ordering=loose("flood"))
    line.add("paying", 5, ordering=loose("paying"), priority=100)
    assert line.open(1, 7) == ["paying"] * 5 + ["flood"] * 2


@pytest.mark.parametrize("flood", [None, loose("flood", 100)])
def test_a_newcomer_does_not_wait_for_a_flood(line, flood):
    line.add("flood", 120, ordering=flood)
    line.open(1, 3)
    line.add("new", 1, ordering=Ordering("new"))
    assert line.open(1) == ["new"]


@pytest.mark.parametrize("strict", [True, False])
def test_lanes_share_in_proportion_to_their_caps(line, strict):
    line.add("two", 40, ordering=Ordering("two", 2, strict=strict))
    line.add("six", 60, ordering=Ordering("six", 6, strict=strict))
    assert collections.Counter(line.open(1, 40)) == pytest.approx({"two": 10, "six": 30}, abs=1)


def test_turns_are_measured_in_amounts(line):
    line.add("large", 20, tokens=5, ordering=loose("large"))
    line.add("small", 60, ordering=loose("small"))
    assert collections.Counter(line.open(1, 50)) == pytest.approx({"large": 5, "small": 25}, abs=4)


def test_jobs_with_no_lane_are_one_lane_whatever_their_queue(line):
    for queue in "abc":
        line.add("none", 20, queue=queue)
    line.add("lane", 40, ordering=loose("lane", 1))
    assert collections.Counter(line.open(1, 40)) == pytest.approx({"none": 20, "lane": 20}, abs=2)


def test_a_lane_saves_up_no_credit_while_it_is_paused(line):
    line.add("paused", 30, ordering=loose("paused"))
    line.add("steady", 50, ordering=loose("steady"))
    line.session.set_lane("paused", paused=True)
    assert line.open(1, 20) == ["steady"] * 20
    line.session.set_lane("paused", paused=False)
    line.work()
    assert collections.Counter(line.open(1, 20)) == pytest.approx(
        {"paused": 10, "steady": 10}, abs=2
    )


def fill_the_lane(line):
    line.session.add(2, queue="held", ordering=loose("lane"), priority=1)
    line.work()
    line.session.sql("UPDATE towpath.lane_state SET stored_at = now() - interval '1 minute'")


def fill_the_queue(line):
    line.session.set_queue("held", cap=1)
    line.session.add(1, queue="held")
    line.work()


HOLDS = {
    "a paused queue": lambda line: line.session.set_queue("held", paused=True),
    "a paused lane": lambda line: line.session.set_lane("lane", "held", paused=True),
    "a lane's cap": fill_the_lane,
    "a queue's cap": fill_the_queue,
    "no worker": lambda line: line.session.sql("UPDATE towpath.worker SET queues = '{default}'"),
    "no handler": lambda line: line.session.sql(
        "UPDATE towpath.job SET type = 'gone' WHERE queue = 'held'"
    ),
    "expiry": lambda line: line.session.sql(
        "UPDATE towpath.job SET expires_at = now(), queued_runs = runs WHERE queue = 'held'"
    ),
    "a lane's rate": lambda line: (
        line.session.set_lane("lane", "held", rate_limit=1, rate_per=HOUR),
        fill_the_lane(line),
    ),
}


@pytest.mark.parametrize("hold", HOLDS)
@pytest.mark.parametrize("tokens", [1, 50])
def test_jobs_that_cannot_start_are_passed_over_at_once(line, hold, tokens):
    held = line.add("held", 20, tokens, queue="held", ordering=loose("lane"), priority=1)
    line.add("free", 2)
    HOLDS[hold](line)
    for id in held:
        del line.wants[id]
    assert line.open(1, 2) == ["free", "free"]


def test_a_new_priority_counts_in_the_line(line):
    line.add("first", 5)
    [last] = line.add("last", 1)
    line.session.run(manage.change_jobs("update", [last], {}, {"priority": 5}))
    line.work()
    assert line.open(1) == ["last"]


def test_a_lease_has_the_same_line_and_skips_jobs_that_no_longer_ask(sessions):
    worker = sessions[0]
    [holder] = worker.add(1)
    worker.claim()
    token = worker.lease("gpu", holder)
    jobs = [NewJob("t", priority=1)] * 40 + [NewJob("t", priority=n) for n in (0, 2)]
    *bored, last, first = [each.id for each in worker.enqueue_many(jobs)]
    for id in worker.claim():
        assert worker.lease("gpu", id) is None
        worker.park(id)
    worker.release("gpu", token)
    assert worker.claim() == [first]
    [barger] = worker.add(1)
    assert worker.claim() == [barger]
    assert worker.lease("gpu", barger) is None
    worker.park(barger)
    worker.release("gpu", worker.lease("gpu", first))
    assert worker.drain() == [*bored, last, barger]


def test_a_grant_counts_for_its_margin_unless_its_block_ends_sooner(sessions):
    session, quota = sessions[0], Quota("q", calls=Rate(1, HOUR))
    request, granted = session.spend(quota, calls=1)
    leaves_in = (
        "SELECT extract(epoch FROM at - clock_timestamp()) FROM towpath.draw WHERE amount > 0"
    )
    [(margin,)] = session.sql(leaves_in)
    assert 0 < margin <= 2
    session.sql("UPDATE towpath.draw SET at = at + interval '10 minutes'")  # however slow this test
    session.run(quotas.spend([quotas.Ended(request, granted.draw, request.amounts)]))
    [(margin,)] = session.sql(leaves_in)
    assert margin <= 0
    assert session.spend(quota, calls=1)[1].short
