import pytest

from towpath import NewJob, Ordering, Queue, Rate
from towpath.diagnosis.doctor import findings
from towpath.embedded import throwaway
from towpath.storage.calls import diagnose, work

from tests.proofs.driver import HOUR, Session
from tests.support import idle


@pytest.fixture
def worker(url):
    with Session(url) as session:
        yield session.register(types=["t", "u"])


@pytest.fixture
def doctor(queue, monkeypatch):
    """The findings by code."""
    # The server is shared, and on a loaded machine another test's transaction can get old.
    monkeypatch.setattr(diagnose, "OLD_TRANSACTION", HOUR)
    return lambda **options: {found.code: found for found in queue.sync.doctor(**options)}


def test_an_idle_queue_is_healthy_even_with_no_worker(queue, doctor):
    assert doctor(check=True) == {}
    queue.sync.enqueue("t", delay=HOUR)
    queue.sync.enqueue("t", delay=HOUR, ordering=Ordering("k"))
    queue.sync.pause("held")
    queue.sync.enqueue("t", queue="held")
    assert doctor(check=True) == {}


def test_a_well_designed_queue_is_healthy_under_a_backlog(worker, doctor):
    worker.add(2000, queue="plain")
    worker.set_queue("plain", cap=2)
    worker.add(2000, ordering=Ordering("import:flooded", 2), priority=-1)
    worker.add(5, ordering=Ordering("api:rated", rate=Rate(1, HOUR)), priority=5)
    retried, crashed, _ = worker.add(3, ordering=Ordering("hook:strict", 2))
    deferred, *_ = worker.add(5, ordering=Ordering("poll:loose", strict=False))
    worker.add(20, "u")
    assert doctor() == {}
    worker.claim()
    worker.finish(retried, "failed", delay=HOUR)
    worker.finish(deferred, "deferred", delay=HOUR)
    worker.set_lane("hook:strict", cap=1)
    worker.expire(crashed)
    worker.recover()
    worker.admit()
    assert doctor(check=True) == {}


async def test_a_working_queue_is_healthy_throughout(queue, doctor):
    seen = []
    queue.register("t", lambda job: seen.append(doctor()) if job.payload % 10 == 0 else None)
    await queue.start_worker(concurrency=4)
    await queue.enqueue_many(NewJob("t", n, ordering=Ordering(f"a:{n % 7}")) for n in range(100))
    await idle(queue)
    assert seen == [{}] * 10


@pytest.mark.parametrize("admitted", [False, True])
def test_unordered_jobs_that_flood_a_queue_with_lanes(worker, doctor, admitted):
    worker.add(1000, "u")
    urgent = worker.enqueue(ordering=Ordering("a:urgent"), priority=1)
    assert doctor() == {}
    worker.on_job("cancel", urgent.id)
    worker.enqueue(ordering=Ordering("a:plain"))
    if admitted:
        worker.admit()
    [finding] = doctor().values()
    assert finding.code == "unordered_flood"
    assert "1,000 jobs with no ordering, mostly of type 'u'" in finding.message
    assert "require_ordering" in finding.remedy


def test_a_lane_whose_slots_are_all_held_by_deferred_jobs(queue, worker, doctor):
    first, second, due = worker.add(3, ordering=Ordering("k", 2))
    worker.claim()
    worker.finish(first, "deferred", delay=HOUR)
    assert doctor() == {}
    worker.finish(second, "deferred", delay=HOUR)
    [finding] = doctor().values()
    assert finding.code == "lane_held_by_deferred"
    assert "every slot of lane 'k'" in finding.message
    assert all(part in finding.remedy for part in ("strict=False", "lease", "does not help"))
    worker.enqueue(ordering=Ordering("k", 2), delay=HOUR)
    queue.sync.cancel(due)
    assert doctor() == {}


def test_a_stalled_lane_is_found_beside_a_flooded_one_and_among_many(worker, doctor):
    worker.add(1000, ordering=Ordering("flooded"))
    worker.enqueue_many(NewJob("t", ordering=Ordering(f"a{n // 2}")) for n in range(1000))
    worker.enqueue(ordering=Ordering("stalled"), delay=HOUR)
    worker.enqueue(ordering=Ordering("stalled"))
    worker.admit()
    assert "lane 'stalled'" in doctor()["lane_held_by_deferred"].message


@pytest.mark.parametrize("priorities", [(0, 1), (-1, 0), (5, 0, 0), (0,) * 3000 + (9,)], ids=len)
def test_priorities_that_differ_inside_a_lane(worker, doctor, priorities):
    worker.enqueue_many(NewJob("t", ordering=Ordering("k"), priority=n) for n in priorities)
    worker.admit()
    [finding] = doctor().values()
    assert finding.code == "mixed_priorities"
    assert "lane 'k'" in finding.message


@pytest.mark.parametrize(
    ("jobs", "families"),
    [
        ([NewJob("t"), NewJob("u")], "'t' and 'u'"),
        ([NewJob("t", ordering=Ordering(key)) for key in ("pdf:1", "sms:1")], "'pdf' and 'sms'"),
    ],
)
def test_a_global_cap_that_throttles_several_families(worker, doctor, jobs, families):
    worker.enqueue_many(jobs)
    worker.set_queue(cap=1)
    worker.admit()
    assert doctor() == {}
    worker.claim()
    [finding] = doctor().values()
    assert finding.code == "shared_global_cap"
    assert families in finding.message
    worker.set_queue(cap=2)
    worker.claim()
    assert doctor() == {}


def test_a_global_cap_on_one_family_is_healthy(worker, doctor):
    worker.enqueue(ordering=Ordering("pdf:1"))
    worker.add(1, "u", ordering=Ordering("pdf:2"))
    worker.set_queue(cap=1)
    worker.claim()
    assert doctor() == {}


@pytest.mark.parametrize("ordering", [None, Ordering("k")])
def test_a_queue_that_no_worker_serves(worker, doctor, ordering):
    worker.run(work.stop_worker(worker.worker_id))
    worker.register(queues=["emails"])
    worker.enqueue(queue="emials", ordering=ordering)
    [finding] = doctor().values()
    assert finding.code == "unserved_queue"
    assert "'emials'" in finding.message
    worker.register()
    assert doctor() == {}


def test_a_type_that_no_worker_handles_before_and_after_it_is_passed_on(worker, doctor):
    [job] = worker.add(1, "new")
    before = doctor()
    worker.claim()
    worker.finish(job, "unhandled", delay=HOUR)
    assert doctor() == before
    assert list(before) == ["unserved_type"]
    assert "a handler for 'new'" in before["unserved_type"].message
    worker.register(types=["new"])
    assert doctor() == {}


def test_a_snapshot_a_write_or_a_prepared_transaction_that_holds_back_vacuum(monkeypatch):
    # A server of its own, since any other test's transaction would count.
    with (
        throwaway({"fsync": "off", "max_prepared_transactions": "1"}) as url,
        Queue(url) as queue,
        Session(url) as other,
    ):
        queue.sync.migrate()
        other.begin("REPEATABLE READ")
        assert queue.sync.doctor() == []
        monkeypatch.setattr(diagnose, "OLD_TRANSACTION", 0)
        [(pid,)] = other.sql("SELECT pg_backend_pid()")
        [snapshot] = queue.sync.doctor()
        assert snapshot.code == "old_transaction"
        assert f"pg_terminate_backend({pid})" in snapshot.remedy
        other.rollback()

        other.begin()  # which holds nothing until it writes
        assert queue.sync.doctor() == []
        other.sql("CREATE TABLE written ()")
        assert [found.remedy for found in queue.sync.doctor()] == [snapshot.remedy]
        other.sql("SET LOCAL towpath.notify = off")  # with which an enqueue can be prepared
        other.enqueue()
        other.sql("PREPARE TRANSACTION 'forgotten'")
        [prepared] = queue.sync.doctor()
        assert "prepared transaction 'forgotten'" in prepared.message
        other.sql("ROLLBACK PREPARED 'forgotten'")
        assert queue.sync.doctor() == []


def test_a_replication_slot_is_aged_in_transactions():
    blocker = diagnose.VacuumBlocker("slot", "standby", None, 2_000_000)
    [finding] = findings(diagnose.Signs([], blocker, [], None, [], []), [])
    assert "'standby' has held back vacuum for 2,000,000 transactions" in finding.message
    assert "drop the slot" in finding.remedy


def test_breaches_are_added_on_request(worker, doctor):
    worker.sql("INSERT INTO towpath.tally (queue, dlq) VALUES ('default', 1)")
    assert doctor() == {}
    assert "counts 1 dlq jobs" in doctor(check=True)["broken_invariant"].message
    worker.sql("DELETE FROM towpath.tally")


def test_the_doctor_writes_nothing(worker):
    worker.add(3, ordering=Ordering("k"))
    worker.sql("SET default_transaction_read_only = on")
    assert [each.name for each in worker.run(diagnose.signs()).queues] == ["default"]
