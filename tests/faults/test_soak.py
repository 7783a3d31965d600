"""A short soak, and proof that its reconciler sees what it is there to see."""

import os
import re
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.soak.chaos import Fault
from tests.soak.ledger import DONE, FATAL, OTHER, Ledger
from tests.soak.plan import CAPPED_QUEUE, LEASE, QUEUE_CAP, Lane, Lease, Plan, Spec
from tests.soak.reconcile import reconcile
from tests.support import PATIENCE, until_sync


@pytest.fixture
def temporary():
    """Not under tmp_path, which a server that runs as another user cannot enter."""
    with tempfile.TemporaryDirectory(prefix="towpath-test-") as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


@pytest.fixture
def start(processes, temporary):
    """Asks each soak to end, as only it can stop a PostgreSQL that Patroni has started."""
    soaks = []

    def start(*options):
        soaks.append(processes.start("-m", "tests.soak", *options, env={"TMPDIR": str(temporary)}))
        return soaks[-1]

    yield start
    for soak in soaks:
        soak.terminate()
        soak.wait(PATIENCE)


def figure(output, label):
    return int(re.search(rf"^{label} +([\d,]+)", output, re.MULTILINE)[1].replace(",", ""))


@pytest.mark.timeout(300)
def test_a_short_soak_meets_every_fault_and_finds_no_breach(start, temporary):
    soak = start("--jobs", 4000, "--seed", 1, "--fault-every", 1.5)
    assert soak.wait() == 0
    output = soak.output()
    assert re.search(r"Jobs acknowledged +4,000 ", output)
    assert re.search(r"a worker +drop \d+, freeze \d+, kill \d+, partition \d+", output)
    assert re.search(r"a database +restart \d+", output)
    assert re.search(r"Families +children [1-9][\d,]*, parents [1-9]\d*, steps [1-9]", output)
    assert list(temporary.iterdir()) == []


@pytest.mark.timeout(600)
def test_a_short_soak_on_a_cluster_loses_its_primary_in_every_way(start, temporary):
    soak = start("--cluster", "--jobs", 3000, "--seed", 1, "--workers", 3)
    assert soak.wait() == 0
    output = soak.output()
    assert figure(output, "Jobs acknowledged") == 3000
    assert re.search(r"a primary +freeze 1, kill 1, switchover 1", output)
    assert figure(output, "Failovers after which work went on") == 3
    assert running_from(temporary) == []
    assert list(temporary.iterdir()) == []


UNFENCE = r"""
DO $$
DECLARE
    _sound text := pg_get_functiondef('towpath._complete_runs'::regproc);
    _broken text := replace(
        _sound, 'held.token = run.token AND held.worker_id = _worker', 'true');
BEGIN
    ASSERT _broken <> _sound, '_complete_runs has changed: bring this mutation up to date';
    SET LOCAL search_path = towpath;
    EXECUTE _broken;
END $$
"""


@pytest.mark.timeout(300)
def test_a_soak_catches_an_unfenced_completion_and_keeps_the_evidence(start, temporary, tmp_path):
    (script := tmp_path / "unfence.sql").write_text(UNFENCE)
    small = "--jobs", 600, "--seed", 1, "--workers", 2, "--producers", 1, "--fault-every", 2
    soak = start(*small, "--faults", "freeze", "--sql", script)
    assert soak.wait() == 1
    assert "ran again after the run whose result was stored" in soak.output()
    [kept] = temporary.iterdir()
    assert f"The ledgers and logs are in {kept}" in soak.output()
    evidence = {"producer-0.ledger", "worker-0.ledger", "worker-1.log", "postgres.log"}
    evidence |= {"plan.json", "faults.json", "stored.csv", "report.txt"}
    assert evidence <= {path.name for path in kept.iterdir()}


def test_a_soak_that_runs_out_of_time_fails_but_calls_no_waiting_job_lost(start, temporary):
    soak = start("--workers", 2, "--jobs", 2000, "--time-limit", 1)
    assert soak.wait() == 1
    assert "not done within the time limit" in soak.output()
    assert figure(soak.output(), "Lost jobs") == 0
    assert list(temporary.glob("*/producer-0.ledger"))


def test_a_soak_that_breaks_keeps_its_logs(start, temporary, tmp_path):
    (script := tmp_path / "wrong.sql").write_text("SELECT no_such_column")
    assert start("--sql", script).wait() == 1
    [log] = temporary.glob("*/postgres.log")
    assert "no_such_column" in log.read_text()


def test_ctrl_c_leaves_no_process_or_folder(start, temporary):
    soak = start("--workers", 2)
    until_sync(lambda: len(list(temporary.glob("*/*.ledger"))) >= 4)
    assert len(running_from(temporary)) >= 5  # with the server
    os.killpg(soak.pid, signal.SIGINT)
    assert soak.wait(PATIENCE) == 130
    assert running_from(temporary) == []
    assert list(temporary.iterdir()) == []


def running_from(folder):
    commands = subprocess.check_output(["ps", "-Aww", "-o", "args="], text=True).splitlines()
    return [command for command in commands if str(folder) in command]


def test_the_seed_decides_the_jobs():
    def specs(seed):
        return list(map(Plan(seed, 5000, 2, 10).spec, range(5000)))

    assert specs(1) == specs(1) != specs(2)
    quirks = {None, "fails", "defers", "fatal", "threaded", "lingers", "insists", "parent"}
    assert {spec.quirk for spec in specs(1)} == quirks


class Story:
    """Ledgers written by hand. A job's id is its number, and the queue agrees unless told."""

    def __init__(self, folder):
        self._folder = folder
        self._ledgers = {}
        self._faults = []
        self.spec = Spec()
        self.stored = {}

    def ledger(self, role, serial, at):
        self._now = at
        if (role, serial) not in self._ledgers:
            self._ledgers[role, serial] = Ledger(self._folder, role, serial, lambda: self._now)
        return self._ledgers[role, serial]

    def enqueue(self, *jobs, at=0.0, acknowledged=0.5, producer=0):
        self.ledger("producer", producer, at).offer(jobs)
        if acknowledged:
            self.ledger("producer", producer, acknowledged).acknowledge(jobs, jobs)

    def run(self, job, start, end, *, worker=0, step=0, ending=DONE, token=None, stored=True):
        ledger = self.ledger("worker", worker, start)
        run = ledger.start(job, job, step)
        if token:
            ledger.hold(run, token)
        if end is not None:
            self._now = end
            if token:
                ledger.leave(run)
            ledger.end(run, ending)
            if stored and ending == DONE:
                self.stored[job] = "completed", ledger.name(run)

    def fault(self, kind, began, ended, worker=0):
        self._faults.append(Fault(kind, "worker", worker, began, ended))

    def findings(self, *more_stored):
        stored = [(job, job, *ending) for job, ending in self.stored.items()]
        return reconcile(self._folder, lambda _: self.spec, self._faults, [*stored, *more_stored])

    def breaches(self, *more_stored):
        return dict(self.findings(*more_stored).breaches)

    def close(self):
        for ledger in self._ledgers.values():
            ledger.close()


@pytest.fixture
def story(tmp_path):
    yield (story := Story(tmp_path))
    story.close()


def lane(cap, strict=True):
    return Spec(lane=Lane("a", cap, strict))


def test_a_job_that_never_ran_is_lost_whatever_the_queue_says(story):
    story.enqueue(1, 2, 3)
    story.run(1, 1, 2)
    story.stored[2] = "completed", 0
    assert story.breaches() == {"lost": 2}


def test_a_job_whose_only_run_was_killed_is_lost(story):
    story.enqueue(1)
    story.run(1, 1, None)
    story.fault("kill", 2, 3)
    assert story.breaches() == {"lost": 1}
    story.run(1, 7, 8, worker=1)
    findings = story.findings()
    assert not findings.breaches
    assert findings.reruns == {"kill": 1}
    assert list(findings.recoveries["kill"].values()) == [5]


def test_a_job_may_end_in_the_dlq_only_as_planned_or_after_faults(story):
    story.enqueue(1)
    story.run(1, 1, None)
    story.run(1, 20, 21, worker=1, ending=OTHER)
    story.fault("kill", 2, 3)
    story.stored[1] = "blamed", None
    assert story.breaches() == {"lost": 1}
    story.fault("partition", 20.5, 30, worker=1)
    assert story.breaches() == {}


def test_a_fatal_job_must_be_in_the_dlq(story):
    story.spec = Spec(quirk="fatal")
    story.enqueue(1, 2)
    story.run(1, 1, 2, ending=FATAL)
    story.run(2, 1, 2, ending=FATAL)
    story.stored = {1: ("dlq", None), 2: ("retrying", None)}
    assert story.breaches() == {"misrecorded": 1}


def test_an_unanswered_batch_must_exist_whole_or_not_at_all(story):
    story.enqueue(1, 2, acknowledged=None)
    assert story.breaches() == {}
    story.run(1, 1, 2)
    assert story.breaches() == {"phantom": 1}
    story.run(2, 1, 2)
    assert story.breaches() == {}


def test_a_doubled_or_rolled_back_or_unknown_job_is_reported(story):
    story.enqueue(1)
    story.enqueue(2, at=1, acknowledged=None)
    story.ledger("producer", 0, 2).roll_back([2])
    for job in (1, 2, 3):
        story.run(job, 3, 4)
    assert story.breaches((1, 99, "pending", None)) == {"phantom": 3}


@pytest.mark.parametrize(
    ("spec", "cap"),
    [
        (lane(1), 1),
        (lane(3), 3),
        (lane(4, strict=False), 4),
        (Spec(queue=CAPPED_QUEUE), QUEUE_CAP),
        (Spec(lease=Lease("a", 2)), 2),
    ],
)
def test_one_run_more_than_a_cap_is_an_overshoot(story, spec, cap):
    story.spec = spec
    for job in range(1, cap + 2):
        assert story.breaches() == {}
        story.enqueue(job, at=job / 100, producer=job)  # they overlap, so none is ahead
        story.run(job, job, 100, worker=job, token=job)
    assert story.breaches() == {"overshoot": 1}


def overtake(story, fault, *, stored=False):
    """Worker 0 goes on with job 1 while worker 1 reruns it, and then runs the lane's next."""
    story.spec = lane(1)
    story.enqueue(1, 2)
    story.fault(fault, 2, 9)
    story.run(1, 7, 7.5, worker=1)
    story.run(2, 8, 8.5, worker=1)
    story.run(1, 1, 10, stored=stored)
    return story.breaches()


def test_a_frozen_run_that_was_replaced_is_excused(story):
    assert overtake(story, "freeze") == {}
    assert story.findings().counts["excused"] == 1


def test_a_partition_is_no_excuse(story):
    assert overtake(story, "partition") == {"overshoot": 3, "disorder": 1}


def test_a_frozen_run_whose_result_was_stored_is_not_excused(story):
    breaches = overtake(story, "freeze", stored=True)
    assert breaches == {"overshoot": 3, "disorder": 1, "misrecorded": 1}


def test_a_frozen_run_that_was_not_replaced_still_holds_its_slot(story):
    story.spec = lane(1)
    story.enqueue(1, 2)
    story.fault("freeze", 2, 9)
    story.run(1, 1, 10, ending=OTHER)
    story.run(2, 8, 8.5, worker=1)
    story.run(1, 11, 12, step=1)
    assert story.breaches() == {"overshoot": 1, "disorder": 1}


def test_a_freeze_excuses_no_run_that_starts_long_after_it(story):
    story.enqueue(1)
    story.fault("freeze", 1, 2)
    story.run(1, 3 + LEASE, 20, stored=False)
    story.run(1, 15, 16, worker=1)
    assert story.breaches() == {"overshoot": 1}


def test_two_jobs_of_a_lane_that_swap_are_out_of_order(story):
    story.spec = lane(1)
    story.enqueue(1, 2)
    story.run(2, 1, 2)
    story.run(1, 3, 4)
    assert story.breaches() == {"disorder": 1}


@pytest.mark.parametrize(("began", "breaches"), [(0.4, {}), (0.6, {"disorder": 1})])
def test_order_holds_between_producers_unless_their_enqueues_overlap(story, began, breaches):
    story.spec = lane(1)
    story.enqueue(1, acknowledged=0.5)
    story.enqueue(2, at=began, acknowledged=0.9, producer=1)
    story.run(2, 1, 2)
    story.run(1, 3, 4)
    assert story.breaches() == breaches


@pytest.mark.parametrize(("third", "breaches"), [(6, {}), (1, {"disorder": 1})])
def test_a_wider_lane_allows_only_the_swaps_that_its_slots_explain(story, third, breaches):
    story.spec = lane(2)
    story.enqueue(1, 2, 3)
    story.run(2, 3, 5)
    story.run(1, 4, 5)
    story.run(3, third, third + 1)
    assert story.breaches() == breaches


@pytest.mark.parametrize(("strict", "breaches"), [(False, {}), (True, {"disorder": 1})])
def test_only_a_strict_lane_waits_for_a_retry(story, strict, breaches):
    story.spec = lane(1, strict)
    story.enqueue(1, 2)
    story.run(1, 1, 2, ending=OTHER)
    story.run(2, 3, 4)
    story.run(1, 5, 6, step=1)
    assert story.breaches() == breaches


def test_a_named_leases_token_must_rise(story):
    story.spec = Spec(lease=Lease("a", 1))
    story.enqueue(1, 2)
    story.run(1, 1, 2, token=8)
    story.run(2, 3, 4, token=7)
    assert story.breaches() == {"disorder": 1}


def test_memory_may_rise_in_a_warm_up_but_not_after(story):
    for second in range(100):
        story.ledger("worker", 0, second).memory(min(second, 20) * 2**20)
        story.ledger("worker", 1, second).memory(second * 2**18)
    assert story.findings().examples["memory"] == ["worker 1 grew by 12 MiB"]
