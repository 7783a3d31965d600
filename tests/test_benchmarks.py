"""The benchmark still runs, and refuses a figure for wrong work. Nothing here is timed."""

import shutil
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from benchmarks import page, results, systems, tables
from benchmarks.checks import Failure, Run, verify
from benchmarks.jobs import Jobs
from benchmarks.results import Result
from benchmarks.scenarios import SCENARIOS

from tests.support import ROOT

TWO_LANES = Jobs(4, lanes=2)  # jobs 0 and 2 are in one, 1 and 3 in the other


def one_by_one(*numbers):
    return [Run(number, place, place + 0.5) for place, number in enumerate(numbers)]


def result(scale=1, failure=None, **figures):
    return Result("1.0", "a machine", "one run", scale, figures, failure=failure)


def row(found, scenario="drain", place=0):
    return tables.build([SCENARIOS[scenario]], {scenario: found}).rows[place]


def test_a_tiny_run_adds_its_figures_to_the_saved_ones(tmp_path):
    path = tmp_path / "results.json"
    results.merge(path, {"lanes": {"graphile": result(lanes=[300])}})
    options = ["-s", "towpath", "-r", "2", "--scale", "0.005", "--results", path]
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks", "lanes", *options],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    saved = results.read(path)["lanes"]
    assert saved["graphile"].figures == {"lanes": [300]}
    assert len(saved["towpath"].figures["lanes"]) == 2
    assert "fsync on, synchronous_commit on" in saved["towpath"].machine
    assert "Run at 0.005 times the stated size" in done.stdout


def test_lanes_may_interleave_and_overlap_each_other():
    runs = [Run(1, 0, 2), Run(0, 1, 3), Run(3, 2, 4), Run(2, 3, 5)]
    verify(runs, [TWO_LANES], completed=4, finished=[TWO_LANES], cap=2)


@pytest.mark.parametrize(
    ("runs", "complaint"),
    [
        (one_by_one(0, 1, 2, 3, 3), "job 3 ran 2 times"),
        (one_by_one(0, 1, 2), "job 3 never ran"),
        (one_by_one(0, 1, 2, 3, 4), "job 4 ran, but was not due or not enqueued"),
        (one_by_one(2, 1, 0, 3), "job 2 started out of order in lane key-0"),
        ([Run(0, 0, 3), Run(1, 1, 2), Run(2, 2, 4), Run(3, 5, 6)], "2 jobs ran at once in lane"),
    ],
    ids=["doubled", "missing", "unknown", "disordered", "over the cap"],
)
def test_wrong_work_is_caught(runs, complaint):
    with pytest.raises(Failure, match=complaint):
        verify(runs, [TWO_LANES], completed=len(runs), finished=[TWO_LANES])


def test_a_queues_cap_is_checked_across_lanes():
    with pytest.raises(Failure, match="2 jobs ran at once in the queue"):
        verify([Run(0, 0, 2), Run(1, 1, 3)], [TWO_LANES], completed=2, cap=1)


def test_a_drain_that_was_cut_short_is_checked_as_far_as_it_went():
    verify(one_by_one(0, 2), [TWO_LANES], completed=2)
    with pytest.raises(Failure, match="job 3 started out of order"):
        verify(one_by_one(0, 3), [TWO_LANES], completed=2)
    with pytest.raises(Failure, match="3 jobs are recorded as completed, but 2 ran"):
        verify(one_by_one(0, 2), [TWO_LANES], completed=3)


def test_targets_are_judged_on_medians():
    found = {
        "towpath": result(drain=[10_000, 26_000, 90_000]),
        "graphile": result(drain=[20_000]),
        "pgqueuer": result(drain=[13_000]),
    }
    _, ours, *_, verdicts = row(found)
    assert ours == "26,000 (10,000 to 90,000)"
    assert verdicts.split("; ") == [
        "1.30 x Graphile Worker, wanted at least 1.3: met",
        "2.00 x PgQueuer, wanted at least 2.5: missed",
        "at least 15,000: met",
    ]


def test_latency_in_a_lane_is_held_to_the_lowest_of_any_peer():
    found = {
        "towpath": result(lane_latency_p50=[3]),
        "graphile": result(latency_p50=[5], lane_latency_p50=[6]),
        "pgqueuer": result(latency_p50=[2]),
    }
    assert row(found, "latency", 2)[-1] == (
        "1.50 x PgQueuer, wanted at most 1 (2 of 4 peers not measured): missed"
    )


@pytest.mark.parametrize("peer", [result(failure="not installed"), result(0.1, drain=[1])])
def test_a_peer_that_failed_or_did_other_work_gives_no_ratio(peer):
    verdicts = row({"towpath": result(drain=[26_000]), "graphile": peer})[-1]
    assert verdicts.startswith("at least 1.3 x Graphile Worker: not compared")


def test_a_peer_that_cannot_be_installed_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(systems, "CACHE", tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(Failure, match="not installed: it needs npm"):
        systems.install(systems.GRAPHILE)


def all_that_the_page_shows(**towpaths):
    return {
        name: {"towpath": result(**{figure: [1] for figure in figures} | towpaths)}
        for name, figures in page.SHOWN.items()
    }


def test_publishing_rewrites_the_table_and_the_chart_and_keeps_the_prose(tmp_path):
    copy = tmp_path / "performance.md"
    shutil.copy(ROOT / "docs/performance.md", copy)
    prose = copy.read_text().partition("## Method")[2]
    with pytest.raises(ValueError, match="first, with no failure: one-slot"):
        page.publish({"drain": {"towpath": result(drain=[1])}}, copy)
    for rate in (123_000, 456_000):
        found = all_that_the_page_shows(drain=[rate])
        found["drain"] |= {"awa": result(drain=[7]), "graphile": result(drain=[900_000])}
        found["latency"]["graphile"] = result(latency_p50=[2])
        page.publish(found, copy)
    text = copy.read_text()
    assert "| 456,000 | **Graphile Worker 900,000** | awa 7.00 |" in text
    assert "median ms | **1.00** | Graphile Worker 2.00 |" in text
    assert "123,000" not in text
    assert prose
    assert text.endswith(prose)
    assert "456,000" in ElementTree.parse(tmp_path / "images/performance.svg").getroot().itertext()
