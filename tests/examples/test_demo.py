import os
import re
import signal
import tempfile
import urllib.request
from pathlib import Path

import pytest
from rich.console import Console

from towpath import NewJob
from towpath.demo.stage import DemoFailed, Stage
from towpath.demo.tour import Tour

from tests.support import PATIENCE, until_sync


@pytest.fixture
def demo(processes, tmp_path):
    """Each run must leave neither a file nor a process."""
    started = []

    def start(*flags):
        variables = {"TMPDIR": folder, "TOWPATH_DATABASE_URL": "never looked at"}
        started.append(
            processes.start("-m", "towpath", "demo", *flags, env=variables, cwd=tmp_path)
        )
        return started[-1]

    # Not tmp_path, which the server's user may be unable to enter.
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o711)
        yield start
        assert list(Path(folder).iterdir()) == []
    for process in started:
        with pytest.raises(ProcessLookupError):
            os.killpg(process.pid, 0)


def test_the_demo_plays_every_scene(demo):
    process = demo("--fast")
    assert process.wait(2 * PATIENCE) == 0
    shown = process.output()
    assert re.findall(r"priority (-?\d+): completed", shown) == ["100", "50", "10", "0", "-5"]
    for sign in ("failed (ConnectionError", "in the DLQ", "tenant:quiet", "SIGKILL", "crashed"):
        assert sign in shown
    assert "318 jobs enqueued, 318 completed" in shown
    assert "\x1b" not in shown


def test_the_demo_fails_if_a_job_is_missing(queue, url):
    console = Console(quiet=True)
    tour = Tour(Stage(url, queue, None), console, console.status(""), pace=0)
    (id,) = tour._enqueue(NewJob("t"))
    queue.sync.purge(id)
    with pytest.raises(DemoFailed, match=rf"missing or unfinished: \[{id}\]"):
        tour.reconcile()


def test_the_dashboard_shows_a_workload_until_ctrl_c(demo):
    process = demo("--dashboard", "--port", 0)
    address = until_sync(lambda: re.search(r"http://127.0.0.1:\d+/\S+", process.output()))[0]
    cookies = urllib.request.HTTPCookieProcessor()
    fetch = urllib.request.build_opener(urllib.request.ProxyHandler({}), cookies).open
    until_sync(lambda: b"webhooks" in fetch(address).read())
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait(PATIENCE) == 0
    assert "Traceback" not in process.output()


def test_ctrl_c_in_the_middle_leaves_nothing_behind(demo):
    process = demo()
    until_sync(lambda: "1. Priority" in process.output())
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait(PATIENCE) == 1
    assert "Traceback" not in process.output()
