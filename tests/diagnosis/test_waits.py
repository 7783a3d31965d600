"""What `explain` and `doctor` say of jobs that wait."""

import pytest

from towpath import NewJob, Ordering, Quota, Rate

from tests.proofs.driver import HOUR, Session


@pytest.fixture
def worker(url):
    with Session(url) as session:
        yield session.register()


def started(worker, **options):
    job = worker.enqueue(**options).id
    assert job in worker.claim()
    return job


def test_explain_names_what_a_job_waits_for(queue, worker):
    parent, sleeper, listener = (started(worker) for _ in range(3))
    [_, last] = worker.join(parent, [NewJob("t", delay=HOUR)] * 2, "pages")
    worker.ask(sleeper, "sleep", "rest", 600)
    worker.ask(listener, "event", "approval")
    for job in (parent, sleeper, listener):
        worker.park(job)
    later = worker.enqueue(after=[parent], expires=HOUR).id
    for job, words in [
        (parent, f"waits for 2 of the 2 jobs of its join 'pages', such as job {last}."),
        (sleeper, "sleeps for another 10 min, in 'rest'."),
        (listener, "waits for the event 'approval', with no timeout."),
        (later, f"that it comes after, such as job {parent}. It expires in "),
    ]:
        assert words in queue.sync.explain(job)
    assert queue.sync.doctor() == []
    queue.sync.cancel(parent)
    assert f"with its parent, job {parent}" in queue.sync.explain(last)

    worker.sql("UPDATE towpath.wait SET began_at = began_at - interval '8 days'")
    [finding] = queue.sync.doctor()
    assert (finding.code, finding.jobs) == ("event_never_sent", (listener,))


def test_a_quotas_line_is_explained_and_reported_once_it_is_old(queue, worker):
    quota = Quota("llm", tokens=Rate(100, HOUR))
    worker.spend(quota, tokens=90)
    first, second = started(worker), started(worker)
    for job in (first, second):
        worker.spend(quota, job, tokens=50)
        worker.park(job)
    said = "behind 1 job for the quota 'llm', which has used 90 of 100 tokens in 1 h"
    assert said in queue.sync.explain(second)
    assert queue.sync.doctor() == []
    worker.sql("UPDATE towpath.wait SET began_at = began_at - interval '20 minutes'")
    [finding] = queue.sync.doctor()
    assert (finding.code, finding.jobs) == ("quota_backlog", (first, second))


def test_parents_that_hold_each_others_lanes_are_found(queue, worker):
    one, other = started(worker, ordering=Ordering("a")), started(worker, ordering=Ordering("b"))
    [first] = worker.join(one, [NewJob("t", ordering=Ordering("b"))])
    worker.park(one)
    assert "endless_wait" not in [finding.code for finding in queue.sync.doctor()]
    [second] = worker.join(other, [NewJob("t", ordering=Ordering("a"))])
    worker.park(other)
    finding = queue.sync.doctor()[0]
    assert (finding.code, set(finding.jobs)) == ("endless_wait", {one, other, first, second})

    queue.sync.set_lane(finding.lanes[0], concurrency=2)
    assert set(worker.drain()) == set(finding.jobs)
