"""Random steps among jobs that wait, each taken by both the database and a model."""

from dataclasses import dataclass, field

from hypothesis import strategies as st
from hypothesis.stateful import initialize, invariant, precondition, rule

from towpath import NewJob

from tests.proofs.exploring import PICK, WORKER, Machine

HOOKED = NewJob("t", on_failure="hook", max_attempts=2)


@dataclass(eq=False)
class Job:
    id: int
    after: list["Job"] = field(default_factory=list)
    allow_failures: bool = False
    status: str = "pending"
    attempts: int = 0
    cancelling: bool = False
    children: list["Job"] | None = None
    has_event: bool = False
    asked: str | None = None  # what its latest run found not to be over

    @property
    def has_ended(self):
        return self.status in ("completed", "dlq", "cancelled")

    def is_over(self, kind):
        return self.has_event if kind == "event" else all(job.has_ended for job in self.children)

    @property
    def may_start(self):
        is_free = all(job.has_ended for job in self.after)
        return (
            self.status in ("pending", "retrying")
            and is_free
            and (self.asked is None or self.is_over(self.asked))
        )

    def cancel(self):
        if self.status == "processing":
            self.cancelling = True
        elif not self.has_ended:
            self.status = "cancelled"
        for child in self.children or ():
            child.cancel()

    def follow_dependencies(self):
        ends = {job.status for job in self.after}
        if self.status == "pending" and self.may_start and not self.allow_failures:
            self.status = next((end for end in ("dlq", "cancelled") if end in ends), "pending")


def having(test):
    return precondition(lambda self: any(map(test, self.jobs.values())))


def is_running(job):
    return job.status == "processing"


def is_unfinished(job):
    return not job.has_ended


class Families(Machine):
    def __init__(self, *sessions):
        super().__init__(*sessions)
        self.jobs, self.owners = {}, {}
        self.on_commit = None

    def pick(self, nth, test):
        jobs = list(filter(test, self.jobs.values()))
        return jobs[nth % len(jobs)]

    def add(self, session, picks, allow_failures):
        after = list({self.pick(nth, bool): None for nth in picks if self.jobs})
        ids = [job.id for job in after] or None
        options = {"on_failure": "hook", "max_attempts": 2, "allow_failures": allow_failures}
        return Job(session.enqueue(after=ids, **options).id, after, allow_failures)

    @initialize()
    def begin_at_work(self):
        self.enqueue([], False)
        self.enqueue([], False)
        self.claim(0)

    @rule(picks=st.lists(PICK, max_size=3), allow_failures=st.booleans())
    def enqueue(self, picks, allow_failures):
        job = self.add(self.operator, picks, allow_failures)
        self.jobs[job.id] = job

    @rule(picks=st.lists(PICK, min_size=1, max_size=2), commit=st.sampled_from([True, True, False]))
    def open_or_end_a_producers_transaction(self, picks, commit):
        if self.on_commit is None:
            self.on_commit = self.add(self.producer.begin(), picks, False)
            return
        job, self.on_commit = self.on_commit, None
        self.producer.commit() if commit else self.producer.rollback()
        if commit:
            self.jobs[job.id] = job

    @rule(nth=WORKER)
    def claim(self, nth):
        worker = self.workers[nth]
        claimed = {job.id for job in worker.exchange(1000).jobs or () if job.type == "t"}
        expected = {job.id for job in self.jobs.values() if job.may_start}
        assert claimed <= expected, "a job went on too early"
        assert claimed == expected, "a waiter hangs"
        for job in map(self.jobs.get, claimed):
            job.status, job.asked, self.owners[job] = "processing", None, worker
        worker.survey()

    @having(is_running)
    @rule(nth=PICK, children=st.integers(0, 3), kind=st.sampled_from(["join", "event"]))
    def ask(self, nth, children, kind):
        job = self.pick(nth, is_running)
        worker = self.owners[job]
        if job.asked:
            return
        if kind == "join" and job.children is None:
            job.children = [Job(id) for id in worker.join(job.id, [HOOKED] * children)]
            self.jobs |= {child.id: child for child in job.children}
        answer = worker.ask(job.id, kind, "kids" if kind == "join" else "go")
        assert bool(answer) == job.is_over(kind), "a wait was over too early, or hangs"
        if answer and kind == "join":
            completed = sum(each.status == "completed" for each in job.children)
            assert worker.completed_in(job.id) == completed
        job.asked = None if answer else kind

    @having(is_running)
    @rule(nth=PICK, kind=st.sampled_from(["completed", "completed", "failed", "fatal"]))
    def end_a_run(self, nth, kind):
        job = self.pick(nth, is_running)
        if job.asked:
            self.owners[job].park(job.id)
            job.status = "pending"
        else:
            self.owners[job].finish(job.id, kind, error="Error")
            job.attempts += 1
            is_dead = kind == "fatal" or job.attempts == 2
            job.status = kind if kind == "completed" else "dlq" if is_dead else "retrying"
        if job.cancelling and job.status != "completed":
            job.status = "pending"
            job.cancel()

    @having(is_unfinished)
    @rule(nth=PICK)
    def send_event(self, nth):
        job = self.pick(nth, is_unfinished)
        assert self.operator.send_event(job.id) == (not job.has_event)
        job.has_event = True

    @having(is_unfinished)
    @rule(nth=PICK)
    def cancel(self, nth):
        job = self.pick(nth, is_unfinished)
        assert self.operator.on_job("cancel", job.id)
        job.cancel()

    @invariant()
    def statuses_agree_and_each_failure_has_one_hook(self):
        self.operator.follow_up()
        for job in sorted(self.jobs.values(), key=lambda job: job.id):
            job.follow_dependencies()
        rows = self.operator.sql("SELECT id, type, status, payload FROM towpath.jobs")
        stored = {id: status for id, type, status, _ in rows if type == "t"}
        assert stored == {job.id: job.status for job in self.jobs.values()}, (
            "a waiter has ended too early, or hangs"
        )
        hooks = sorted(payload["job_id"] for _, type, _, payload in rows if type == "hook")
        assert hooks == sorted(
            id for id, status in stored.items() if status in ("dlq", "cancelled")
        )
