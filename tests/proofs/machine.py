"""Random steps, each taken by both the database and the model."""

import collections

import psycopg
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import (
    initialize,
    invariant,
    precondition,
    rule,
)

from towpath import NewJob, Ordering
from towpath.storage.calls import read

from tests.proofs.driver import HOUR
from tests.proofs.exploring import PICK, WORKER, Machine
from tests.proofs.model import UNSTARTED, Job, Model

# Few lanes, and one of them common, so that steps meet.
QUEUES = st.sampled_from(["a", "a", "a", "b"])
KEYS = st.sampled_from(["x", "x", "x", "y"])
CAPS = st.integers(1, 3)
ORDERINGS = st.builds(
    Ordering,
    KEYS,
    CAPS,
    strict=st.sampled_from([True, True, False]),
    on_dlq=st.sampled_from(["continue", "continue", "pause"]),
)
OUTCOMES = st.tuples(
    st.sampled_from(["completed", "completed", "failed", "deferred", "fatal", "released"]),
    st.booleans(),
)


def batches(dedup):
    job = st.builds(
        NewJob,
        st.just("t"),
        queue=QUEUES,
        ordering=st.integers(0, 4).flatmap(lambda n: st.none() if n == 4 else ORDERINGS),
        priority=st.sampled_from([0, 0, 1, -1]),
        delay=st.sampled_from([None, None, None, None, HOUR]),
        max_attempts=st.sampled_from([2, 1]),
        dedup=dedup,
    )
    return st.lists(job, min_size=1, max_size=5)


BATCHES = batches(st.sampled_from([None, None, None, "key"]))


def having(*statuses):
    return precondition(lambda self: self.model.having(*statuses))


class Lanes(Machine):
    def __init__(self, *sessions):
        super().__init__(*sessions)
        self.model = Model()
        self.uncommitted = []
        self.owners = {}
        self.zombies = []  # workers, each with the outcome of a run that it has lost

    def pick(self, nth, *statuses):
        jobs = self.model.having(*statuses) if statuses else list(self.model.jobs.values())
        return jobs[nth % len(jobs)]

    def modelled(self, new, job_id):
        options = (new.queue, new.ordering, new.priority, new.max_attempts, new.dedup)
        return Job(job_id, *options, due=not new.delay, enqueued=self.model.now())

    # Producers

    @initialize(batch=BATCHES, on_dlq=st.sampled_from(["pause", "continue"]))
    def begin_at_work(self, batch, on_dlq):
        """A lane with one job running, one ready and two in line, for later steps to upset."""
        options = {"queue": "a", "ordering": Ordering("x", 2, on_dlq=on_dlq), "max_attempts": 2}
        self.enqueue([NewJob("t", priority=priority, **options) for priority in (0, 0, 1, 1)])
        self.claim(0, 1)
        self.enqueue(batch)

    @rule(batch=BATCHES)
    def enqueue(self, batch):
        for new, added in zip(batch, self.operator.enqueue_many(batch), strict=True):
            if holder := self.model.key_holder(new.queue, new.dedup):
                assert (added.id, added.created) == (holder.id, False)
            else:
                assert added.created
                self.model.commit(self.modelled(new, added.id))

    @rule(batch=batches(st.none()), commit=st.sampled_from([True, True, False]))
    def open_or_end_a_producers_transaction(self, batch, commit):
        if not self.uncommitted:
            added = self.producer.begin().enqueue_many(batch)
            self.uncommitted = list(map(self.modelled, batch, (each.id for each in added)))
            return
        jobs, self.uncommitted = self.uncommitted, []
        self.producer.commit() if commit else self.producer.rollback()
        for job in jobs if commit else ():
            self.model.commit(job)

    # Workers

    @rule(nth=WORKER, want=st.integers(1, 4))
    def claim(self, nth, want):
        self.exchange(self.workers[nth], want, [])

    @having("processing")
    @rule(nth=PICK, results=st.lists(OUTCOMES, min_size=1, max_size=3), want=st.integers(0, 3))
    def hand_in_and_claim(self, nth, results, want):
        first = self.pick(nth, "processing")
        worker = self.owners[first]
        others = [job for job in self.model.having("processing") if job is not first]
        jobs = [first, *(job for job in others if self.owners[job] is worker)]
        outcomes = []
        for job, (kind, later) in zip(jobs, results, strict=False):
            later = later and kind in ("failed", "deferred")
            outcomes.append(worker.outcome(job.id, kind, delay=HOUR * later, error="Error"))
            self.model.settle(job, kind, due=not later)
        self.exchange(worker, want, outcomes)

    def exchange(self, worker, want, outcomes):
        model = self.model
        reply = worker.exchange(want, outcomes)
        assert not reply.refused
        settled = [model.jobs[each.id].status for each in outcomes if each.outcome != "completed"]
        assert (reply.fates or []) == settled
        model.look()
        claimed = [model.jobs[job.id] for job in reply.jobs or ()]
        for job in claimed:
            model.start(job)
            self.owners[job] = worker
        left = model.startable()
        assert len(claimed) == want if left else len(claimed) <= want, f"{left} could have started"
        for job in claimed:
            assert all(model.assured_priority(other) <= job.priority for other in left)

    def look(self):
        self.exchange(self.workers[0], 0, [])

    @having("processing")
    @rule(nth=PICK, kind=st.sampled_from(["completed", "failed"]), reclaim=st.booleans())
    def expire_a_lease(self, nth, kind, reclaim):
        job = self.pick(nth, "processing")
        self.zombies.append((self.owners[job], self.owners[job].outcome(job.id, kind)))
        self.operator.expire(job.id)
        assert self.operator.recover() == [job.id]
        self.model.settle(job, "crashed")
        if reclaim:  # only the token then tells the two runs apart, which chance seldom arranges
            self.exchange(self.owners[job], 4, [])
            self.hand_in_a_lost_run(-1)

    @precondition(lambda self: self.zombies)
    @rule(nth=PICK)
    def hand_in_a_lost_run(self, nth):
        worker, outcome = self.zombies[nth % len(self.zombies)]
        assert worker.hand_in(outcome) == "refused", "a lost run was accepted"
        self.model.look()

    @rule()
    def survey_floors(self):
        for worker in self.workers:
            worker.survey()

    @rule()
    def sweep_lanes(self):
        self.look()
        self.operator.sweep_lanes()
        self.model.forget_idle_lanes()
        in_use = {name: lane for name, lane in self.model.lanes.items() if lane.in_use}
        assert set(self.operator.sql("SELECT queue, key FROM towpath.lane")) == set(in_use)
        listed = self.operator.run(read.get_lanes(None, None, None, 100, None))
        assert {(each.queue, each.key) for each in listed} == set(in_use)
        for shown in listed:
            lane = in_use[shown.queue, shown.key]
            assert (shown.concurrency or 0) == lane.cap
            assert shown.running == sum(job.status == "processing" for job in lane.jobs)
            assert shown.deferred == sum(job.slot and not job.due for job in lane.jobs)

    # An operator

    @precondition(lambda self: any(not job.due for job in self.model.having(*UNSTARTED)))
    @rule(nth=PICK)
    def let_a_job_come_due(self, nth):
        jobs = [job for job in self.model.having(*UNSTARTED) if not job.due]
        self.operator.on_job("run_now", (job := jobs[nth % len(jobs)]).id)
        self.model.make_due(job)

    @precondition(lambda self: self.model.jobs)
    @rule(nth=PICK, purge=st.booleans())
    def cancel_or_purge(self, nth, purge):
        job = self.pick(nth)
        if purge and job.status != "processing":
            self.operator.on_job("purge", job.id)
            self.model.purge(job)
        else:
            assert self.operator.on_job("cancel", job.id) == job.unfinished
            self.model.cancel(job)

    @having("processing")
    @rule(nth=PICK, want=st.integers(0, 2))
    def die_and_be_replayed(self, nth, want):
        self.hand_in_and_claim(nth, [("fatal", False)], want)
        if self.model.having("dlq"):
            self.replay(nth)

    @having("dlq")
    @rule(nth=PICK)
    def replay(self, nth):
        job = self.pick(nth, "dlq")
        if self.model.key_holder(job.queue, job.dedup):
            with pytest.raises(psycopg.Error, match="has its dedup key"):
                self.operator.on_job("replay", job.id)
        else:
            self.operator.on_job("replay", job.id)
            self.model.replay(job)

    @rule(queue=QUEUES, key=KEYS, cap=st.none() | CAPS, paused=st.sampled_from([None, False, True]))
    def set_lane(self, queue, key, cap, paused):
        self.look()
        lane = self.model.lanes[queue, key]
        if paused is None:
            self.operator.set_lane(key, queue, cap=cap)
            lane.override = cap
        else:
            self.operator.set_lane(key, queue, paused=paused)
            lane.paused = paused
            lane.blockers = lane.blockers if paused else set()
        self.model.look()

    @rule(queue=QUEUES, cap=st.none() | CAPS, paused=st.sampled_from([False, False, False, True]))
    def set_queue(self, queue, cap, paused):
        self.operator.set_queue(queue, cap=cap, paused=paused)
        self.model.queues[queue].cap, self.model.queues[queue].paused = cap, paused

    @invariant()
    def statuses_and_counts_agree(self):
        stored = dict(self.operator.sql("SELECT id, status FROM towpath.jobs"))
        assert stored == {job.id: job.status for job in self.model.jobs.values()}
        counts, stats = collections.Counter(stored.values()), self.operator.run(read.stats(None))
        shown = {"pending": stats.pending, "processing": stats.processing, "dlq": stats.dlq}
        assert shown == {status: counts[status] for status in shown}
        assert stats.failed == counts["retrying"]
