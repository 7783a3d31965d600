"""What handlers say that they did, in a file that any process appends to."""

import contextlib
import json
import math
import os
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from tests.ledger_checks import out_of_order, overshoots
from tests.support import until_sync


@dataclass
class Run:
    id: int
    type: str
    pid: int
    start: float
    end: float | None = None
    how: str | None = None  # "returned", or the name of what it raised
    interrupted: str | None = None


class Ledger:
    """Times are from the monotonic clock, which all processes of a machine share."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self._path = self.folder / "ledger"

    def write(self, event, **fields):
        entry = {"event": event, "pid": os.getpid(), "at": time.monotonic(), **fields}
        with self._path.open("ab", buffering=0) as file:
            file.write(json.dumps(entry).encode() + b"\n")

    @contextlib.contextmanager
    def recording(self, job):
        self.write("start", id=job.id, type=job.type)
        how = "returned"
        try:
            yield
        except BaseException as error:
            how = type(error).__name__
            raise
        finally:
            self.write("end", id=job.id, how=how, interrupted=job.interrupted)

    def events(self, event=None):
        lines = self._path.read_bytes().split(b"\n")[:-1] if self._path.exists() else []
        return [entry for entry in map(json.loads, lines) if event in (None, entry["event"])]

    def runs(self, job=None):
        """In the order of their starts: all, or those of one enqueued job."""
        runs, going = [], {}
        for entry in self.events():
            if entry["event"] == "start":
                runs.append(Run(entry["id"], entry["type"], entry["pid"], entry["at"]))
                going[entry["id"], entry["pid"]] = runs[-1]
            elif entry["event"] == "end":
                run = going[entry["id"], entry["pid"]]
                run.end, run.how, run.interrupted = entry["at"], entry["how"], entry["interrupted"]
        return [run for run in runs if job is None or run.id == job.id]

    def started(self, job, number=1):
        """Waits for that run of the job to start."""
        return until_sync(lambda: self.runs(job)[number - 1 :])[0]

    def stopped(self, job, number=1):
        return until_sync(lambda: [run for run in self.runs(job)[number - 1 : number] if run.end])[
            0
        ]

    def assert_ran_once(self, jobs):
        counts = Counter(run.id for run in self.runs())
        wrong = {job.id: counts[job.id] for job in jobs if counts[job.id] != 1}
        assert not wrong, f"runs by job: {wrong}"
        self.assert_returned(jobs)

    def assert_returned(self, jobs):
        returned = {run.id for run in self.runs() if run.how == "returned"}
        missing = {job.id for job in jobs} - returned
        assert not missing, f"never ran to their end: {missing}"

    def assert_one_at_a_time(self, jobs):
        """As a lane of cap 1 must: in order, reruns included, and with no overlap."""
        ids = {job.id for job in jobs}
        runs = [run for run in self.runs() if run.id in ids]
        assert not list(out_of_order(run.id for run in runs)), runs
        assert not list(overshoots(((r.start, r.end or math.inf, r.id) for r in runs), 1)), runs

    # A handler that is told to hold waits until its gate is opened.

    def open_gate(self, *, job=None, pid=None):
        """For one job, for one process, or for all."""
        (self.folder / f"gate-{job.id if job else ''}-{pid or ''}").touch()

    def is_open(self, job):
        names = "gate--", f"gate-{job.id}-", f"gate--{os.getpid()}"
        return any((self.folder / name).exists() for name in names)
