"""The changelog's steps, under load: a release's producers go on while its workers are replaced."""

import collections
import json
import math
import signal
import subprocess
import sys
from pathlib import Path

import psycopg
import pytest

from towpath import Queue
from towpath.storage.schema import script as schema

from tests.ledger_checks import out_of_order, overshoots
from tests.support import PATIENCE, ROOT, until_sync
from tests.upgrade.member import LANES, LEASE_LIMIT, QUEUE_CAP

pytestmark = pytest.mark.timeout(600)

HERE = Path(__file__).parent


def entries(folder, name="*"):
    """In order of time. A line that is still being written is left for the next look."""
    ledgers = folder.glob(f"{name}.ledger")
    lines = [line for path in ledgers for line in path.read_text().split("\n")[:-1]]
    return sorted(map(json.loads, lines), key=lambda entry: entry[2])


def over_the_cap(events, ids, cap, begin="began", end="ended"):
    spans, going = [], {}
    for kind, id, at in events:
        if id in ids and kind == begin:
            going[id] = [at, math.inf, id]
            spans.append(going[id])
        elif id in ids and kind == end:
            going.pop(id)[1] = at
    return list(overshoots(spans, cap))


def test_a_fleet_is_upgraded_under_load_with_nothing_lost_or_out_of_order(
    release, empty_url, processes, tmp_path
):
    def start(python, role, name):
        return processes.start(
            HERE / "member.py", role, name, empty_url, tmp_path, python=python, cwd=tmp_path
        )

    def all_go_on():
        so_far = {name: len(entries(tmp_path, name)) for name in fleet}

        def have_gone_on():
            assert {name: each.poll() for name, each in fleet.items()} == dict.fromkeys(fleet)
            return all(len(entries(tmp_path, name)) > so_far[name] + 300 for name in fleet)

        until_sync(have_gone_on, timeout=4 * PATIENCE)

    def old_command(*arguments):
        command = [release.python, "-m", "towpath", *arguments, "--database-url", empty_url]
        return subprocess.run(command, check=True, capture_output=True, cwd=tmp_path).stdout

    old_command("migrate")
    old_command("set-queue", "capped", "--global-concurrency", str(QUEUE_CAP))
    roles = {"worker-1": "worker", "worker-2": "worker", "producer": "producer"}
    fleet = {f"old-{n}": start(release.python, role, f"old-{n}") for n, role in roles.items()}
    all_go_on()

    can_produce = release.format >= schema.OLDEST_READER
    for name in ("old-worker-1", "old-worker-2"):
        fleet[name].send_signal(signal.SIGTERM)
        assert fleet.pop(name).wait(PATIENCE) == 0
    if not can_produce:
        (tmp_path / "enough").touch()
        assert fleet.pop("old-producer").wait(PATIENCE) == 0
        (tmp_path / "enough").unlink()

    with Queue(empty_url) as queue:
        assert queue.sync.migrate() is (release.format < schema.version())
        fleet |= {f"new-{n}": start(sys.executable, role, f"new-{n}") for n, role in roles.items()}
        all_go_on()
        # One that is started late must take no job, and must not put its own functions back.
        late = start(release.python, "worker", "old-worker-3")
        assert (late.wait(PATIENCE), entries(tmp_path, "old-worker-3")) == (1, [])
        assert "SchemaError" in late.output()
        assert queue.sync.migrate() is False

        (tmp_path / "enough").touch()
        assert {each.wait(PATIENCE) for name, each in fleet.items() if "producer" in name} == {0}
        until_sync(lambda: not ((s := queue.sync.stats()).pending + s.processing + s.failed))
        for process in fleet.values():
            process.send_signal(signal.SIGTERM)
        assert {process.wait(PATIENCE) for process in fleet.values()} == {0}
        assert queue.sync.check() == []

    with psycopg.connect(empty_url) as connection:
        stored = connection.execute(
            "SELECT id, queue, lane, payload, status, result FROM towpath.jobs ORDER BY id"
        ).fetchall()
    events = entries(tmp_path)
    assert [row[0] for row in stored] == sorted(id for kind, id, _ in events if kind == "enqueued")
    lanes = collections.defaultdict(list)
    for id, _, lane, payload, status, result in stored:
        assert (status, result) == (("dlq", None) if payload == "dies" else ("completed", id))
        if lane:
            lanes[lane].append(id)
    assert len(lanes) == 2 * len(LANES)
    for lane, ids in lanes.items():
        cap, members = LANES[lane.partition(":")[2]], set(ids)
        assert not over_the_cap(events, members, cap)
        if cap == 1:
            starts = [id for kind, id, _ in events if kind == "began" and id in members]
            assert not list(out_of_order(starts))
    assert not over_the_cap(events, {row[0] for row in stored if row[1] == "capped"}, QUEUE_CAP)
    assert not over_the_cap(events, {row[0] for row in stored}, LEASE_LIMIT, "entered", "left")


def run_its_tests(release, python, *paths):
    command = [python, "-m", "pytest", "-q", "-p", "no:cacheprovider", *paths]
    done = subprocess.run(command, cwd=release.checkout, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]


def test_its_examples_and_docs_run_unchanged_on_todays_code(release):
    # Only the fixtures are today's, since those reach for private modules.
    for name in ("conftest.py", "support.py"):
        (release.checkout / "tests" / name).write_text((ROOT / "tests" / name).read_text())
    # That one opens the dashboard without the token, which the changelog says it now needs.
    broken = "--deselect=tests/examples/test_demo.py::test_the_dashboard_shows_a_workload"
    run_its_tests(release, sys.executable, "tests/examples", "tests/test_docs.py", broken)
