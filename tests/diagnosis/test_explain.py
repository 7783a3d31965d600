import pytest

from towpath import Dedup, InvalidInput, JobNotFound, Ordering, Rate
from towpath.storage.calls import diagnose, work

from tests.proofs.driver import HOUR, Session
from tests.support import until_sync


@pytest.fixture
def worker(url):
    with Session(url) as session:
        yield session.register()


@pytest.fixture
def why(queue):
    def reason(job_id):
        opening, _, rest = queue.sync.explain(job_id).partition(" because ")
        assert opening == f"Job {job_id} is not running"
        return rest.removesuffix(".")

    return reason


async def test_a_job_is_followed_through_its_life(queue, worker):
    done, dead, cancelled = worker.add(3, ordering=Ordering("k", 3))
    assert "nothing holds it up" in await queue.explain(cancelled)
    worker.claim()
    assert await queue.explain(done) == f"Job {done} is processing on worker {worker.worker_id}."
    await queue.cancel(cancelled)
    assert "cancelled, and ends when its handler returns" in await queue.explain(cancelled)
    worker.expire(done)
    assert "its lease has expired" in await queue.explain(done)
    worker.finish(done)
    worker.finish(dead, "fatal", error="Fatal: no such card\nmore")
    worker.finish(cancelled, "cancelled")
    assert await queue.explain(done) == f"Job {done} has completed."
    assert (await queue.explain(dead)).endswith("replayed; its error was 'Fatal: no such card'.")
    assert await queue.explain(cancelled) == f"Job {cancelled} was cancelled."


def test_an_unknown_or_malformed_id_is_refused(queue):
    with pytest.raises(JobNotFound, match="no job 7"):
        queue.sync.explain(7)
    with pytest.raises(InvalidInput):
        queue.sync.explain("seven")


@pytest.mark.parametrize("ordering", [None, Ordering("k", 9), Ordering("k", 9, strict=False)])
def test_each_kind_of_waiting_for_a_time_is_named(worker, why, ordering):
    failed, deferred = worker.add(2, ordering=ordering)
    worker.claim()
    worker.finish(failed, "failed", delay=3 * HOUR)
    worker.finish(deferred, "deferred", delay=72 * HOUR)
    delayed = worker.enqueue(delay=5 * HOUR, ordering=ordering).id
    debounced = worker.enqueue(dedup=Dedup("d", "debounce", window=4 * HOUR), ordering=ordering).id
    assert why(failed) == "its last run failed and its retry is due in 3 h"
    assert why(deferred) == "it was deferred and is due in 3 days"
    assert why(delayed) == "it is not due for another 5 h"
    assert why(debounced) == "its debounce window closes in 4 h"


def test_a_debounced_job_names_the_run_that_it_follows(worker, why):
    dedup = Dedup("d", "debounce", window=0.001)
    first = worker.enqueue(dedup=dedup).id
    until_sync(worker.claim)
    second = worker.enqueue(dedup=dedup).id
    assert why(second) == f"job {first}, which had its dedup key, has not ended"


def test_a_full_lane_names_its_holders_and_the_line(worker, why):
    a, b, c, _, first, _, last = worker.add(7, ordering=Ordering("k", 4))
    assert why(first) == (
        f"lane 'k' has 4 slots, with 4 jobs in line before this one, starting with job {a}"
    )
    worker.claim(2)
    worker.finish(b, "failed", delay=3 * HOUR)
    held = (
        f"lane 'k' has 4 slots, held by job {a} (processing), job {b} (retrying in 3 h), "
        f"job {c} (waiting for a worker) and 1 more"
    )
    assert why(first) == held
    assert why(last) == f"{held}, with 2 jobs in line before this one, starting with job {first}"


def test_a_long_line_is_counted_only_so_far(worker, why, monkeypatch):
    monkeypatch.setattr(diagnose, "COUNT_LIMIT", 5)
    assert "with at least 5 jobs in line" in why(worker.add(20, ordering=Ordering("k"))[-1])


def test_pauses_are_named_and_so_is_every_other_reason(queue, worker, why):
    dead, behind = worker.add(2, ordering=Ordering("k", on_dlq="pause"))
    worker.claim()
    worker.finish(dead, "fatal", error="Fatal")
    assert why(behind) == f"lane 'k' is paused until job {dead}, in the DLQ, is replayed or purged"
    queue.sync.resume(lane="k")
    queue.sync.pause(lane="k")
    queue.sync.pause()
    assert why(behind) == "queue 'default' is paused; and lane 'k' is paused"


def test_a_queues_cap_is_named_only_while_it_is_reached(queue, worker, why):
    first, second = worker.add(2)
    queue.sync.set_queue("default", global_concurrency=1)
    assert "nothing holds it up" in queue.sync.explain(first)
    worker.claim()
    assert why(second) == "queue 'default' is at its global_concurrency of 1"


@pytest.mark.parametrize("owner", ["lane 'k'", "queue 'default'"])
def test_a_spent_rate_says_when_it_allows_the_next_start(queue, worker, why, owner):
    rate = Rate(2, per=3 * HOUR)
    if owner.startswith("queue"):
        queue.sync.set_queue("default", rate=rate)
    ids = worker.add(3, ordering=Ordering("k", rate=rate if owner.startswith("lane") else None))
    assert "nothing holds it up" in queue.sync.explain(ids[0])
    assert worker.drain() == ids[:2]
    assert why(ids[2]) == (
        f"{owner} has used its rate of 2 starts in 3 h, which allows the next in 3 h"
    )


def test_missing_and_busy_workers_are_told_apart(worker, why):
    worker.run(work.stop_worker(worker.worker_id))
    _, second = worker.add(2)
    worker.register(queues=["other"])
    assert why(second) == "no live worker serves queue 'default'"
    worker.register(types=["other"])
    assert why(second) == "no live worker of queue 'default' has a handler for 't'"
    worker.register(concurrency=1).claim(1)
    assert why(second) == "the workers that can run it are busy, with 1 slot in all"


def test_a_job_that_was_passed_on_waits_for_a_handler_and_not_for_a_time(worker, why):
    [job] = worker.add(1, "new")
    worker.claim()
    worker.finish(job, "unhandled", delay=HOUR)
    assert why(job) == "no live worker of queue 'default' has a handler for 'new'"


def test_names_cannot_write_to_a_terminal(worker, why):
    reason = why(worker.add(2, ordering=Ordering("\x1b[2J\nk"))[1])
    assert reason.isprintable()


def test_explaining_writes_nothing(worker):
    job = worker.add(2, ordering=Ordering("k", rate=Rate(1, 1)))[1]
    worker.sql("SET default_transaction_read_only = on")
    assert worker.run(diagnose.job_facts(job)).lane.ahead == 1
