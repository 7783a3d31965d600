"""Takes a safeguard out of a database of its own, to show that the other tests would notice."""

import re
from functools import partial

import pytest
from hypothesis import Phase

from towpath import Ordering

from tests.proofs import test_fence_races as fences
from tests.proofs import test_floor_races as floors
from tests.proofs import test_lane_races as lanes
from tests.proofs import test_wait_races as waits
from tests.proofs.exploring import explore
from tests.proofs.machine import Lanes
from tests.proofs.machine_families import Families
from tests.proofs.machine_limits import Limits


@pytest.fixture
def mutate(sessions):
    originals = []

    def define(source):
        sessions[0].sql(f"SET LOCAL search_path = towpath; {source}")

    def replace(function, pattern, replacement):
        [(source,)] = sessions[0].sql(
            "SELECT pg_get_functiondef(%s::regproc)", f"towpath.{function}"
        )
        originals.append(source)
        mutated, count = re.subn(pattern, replacement, source)
        assert count, f"{function} no longer has {pattern!r}: bring this mutation up to date"
        define(mutated)

    yield replace
    for session in sessions:
        session.reset()
    for source in originals:
        define(source)
    sessions[0].wipe()  # the damage would fail the closing check


def lost_run(kind):
    test = fences.test_a_lost_run_cannot_write_even_when_its_worker_has_the_job_again
    return partial(test, kind=kind), "a lost run was accepted"


def late_commit(ordering):
    test = floors.test_a_late_commit_is_found_and_goes_before_jobs_enqueued_after_it
    return partial(test, ordering=ordering), "a job was skipped"


COMPLETION_TOKEN = ("_complete_runs", r"held\.token = run\.token", "true")
PARKING_NOTE = ("_place_jobs", r"HAVING count\(\*\) > 0", "HAVING false")

MUTATIONS = {
    "the lane lock": (
        ("_lock_lanes", r"DO UPDATE SET .* WHERE false", "DO NOTHING"),
        (lanes.test_two_admissions_to_one_slot_admit_one_job, "the cap was passed"),
    ),
    "the queue lock": (
        ("_queue_room", r"pg_advisory_xact_lock\(", "pg_advisory_xact_lock_shared("),
        (partial(lanes.test_two_claims_share_a_queues_limit, limit={"cap": 1}), "limit was passed"),
    ),
    "the lock on a lease's name": (
        ("_acquire_lease", r"PERFORM _lock_lines\(", "PERFORM ("),
        (fences.test_two_requests_for_a_named_lease_get_one_grant, "limit was passed"),
    ),
    "a completion's token": (COMPLETION_TOKEN, lost_run("completed")),
    "a failure's token": (("_finish_runs", r"token = given\.token", "true"), lost_run("fatal")),
    "a checkpoint's token": (("_fence", r"token = _token", "true"), lost_run("checkpoint")),
    "the token at commit": (
        ("_commit_completion", r"token = NEW\.token", "true"),
        lost_run("complete"),
    ),
    "a lane's horizon": (
        ("_store_lanes", r"least\(_horizon,", "least("),
        late_commit(Ordering("k")),
    ),
    "a queue's horizon": (
        ("_next_stretches", r"least\(_horizon,", "least((SELECT last_value FROM tick),"),
        late_commit(None),
    ),
    "the note of parking": (
        PARKING_NOTE,
        (partial(waits.test_a_child_ends_as_its_parent_parks, order="child first"), "hangs"),
    ),
    "the note of an ending under an old snapshot": (
        ("_end_jobs", r"<> 'read committed'", "IS NULL"),
        (
            partial(
                waits.test_a_completion_under_an_old_snapshot_tells_a_waiter_that_it_cannot_see,
                isolation="REPEATABLE READ",
            ),
            "hangs",
        ),
    ),
    "the look for an ending in flight": (
        ("_fold_notes", r"_ending_in_flight\(id\)", "false"),
        (waits.test_a_child_is_the_duplicate_of_a_job_that_is_ending, "hangs"),
    ),
    "the count of a follower's dependencies": (
        ("_release_follower", r" AND jobs = completed \+ 1", ""),
        (waits.test_the_last_two_dependencies_end_at_once, "too early"),
    ),
    "the note of an event": (
        ("_send_event", r"ARRAY\[_id\]", "'{}'"),
        (partial(waits.test_an_event_is_sent_as_its_job_parks, commits_first="parking"), "hangs"),
    ),
    "the lock on a quota": (
        ("_lock_lines", r"pg_advisory_xact_lock\(", "("),
        (waits.test_two_requests_for_the_last_of_a_quota_get_one_grant, "limit was passed"),
    ),
    "the epoch": (
        ("_exchange", r"_bookmark ->> 'epoch' = _epoch\(\)", "_bookmark IS NOT NULL"),
        (floors.test_a_bookmark_from_before_the_numbers_were_rewound_is_void, "was skipped"),
    ),
}


@pytest.mark.parametrize("safeguard", MUTATIONS)
def test_a_forced_order_fails_without(safeguard, mutate, sessions):
    mutation, (test, symptom) = MUTATIONS[safeguard]
    mutate(*mutation)
    with pytest.raises(AssertionError, match=symptom):
        test(sessions)


@pytest.mark.parametrize(
    ("machine", "mutation", "symptom"),
    [
        (Lanes, COMPLETION_TOKEN, "a lost run was accepted"),
        (Limits, ("_rate_room", r" - _ready, 0\)", ", 0)"), "a rate was passed"),
        (Limits, ("_rate_room", r" \+ _oldest\.jobs", ""), "a rate was passed"),
        (Limits, ("_grant_requests", r"_window\.used \+", ""), "the quota was passed"),
        (Families, PARKING_NOTE, "hangs"),
        (Families, ("_came_at", r"_wait\.jobs > ", "least(_wait.jobs, 1) > "), "too early"),
    ],
)
def test_the_random_steps_fail_on_a_broken_variant(mutate, sessions, machine, mutation, symptom):
    mutate(*mutation)
    with pytest.raises(AssertionError, match=symptom):
        explore(sessions[0].url, 1000, machine, phases=[Phase.generate], report_multiple_bugs=False)
