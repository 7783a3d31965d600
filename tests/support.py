"""Waiting for conditions, and running real processes."""

import asyncio
import contextlib
import inspect
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

PATIENCE = 45  # only a failing test waits this long
ROOT = Path(__file__).parent.parent
RELEASES = {1: "1395e53", 2: "15733f6"}  # the commit of each released format
# Ends a SELECT, which then has a row for each of towpath's connections to this database.
BACKENDS = """
    FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'towpath'
"""


async def until(condition, timeout=PATIENCE):
    """Returns the first true value of `condition`, which may be async."""
    deadline = time.monotonic() + timeout
    while True:
        value = condition()
        if value := await value if inspect.isawaitable(value) else value:
            return value
        assert time.monotonic() < deadline, "the condition never held"
        await asyncio.sleep(0.01)


def until_sync(condition, timeout=PATIENCE):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return value


async def reaches(queue, job_id, status):
    async def look():
        job = await queue.get_job(job_id)
        return job if job.status == status else None

    return await until(look)


async def ended(queue, added):
    return await queue.wait(added.id, timeout=PATIENCE)


async def idle(queue, name=None):
    """Until no job is unfinished. Returns the stats."""

    async def look():
        stats = await queue.stats(name)
        return stats if stats.pending + stats.processing + stats.failed == 0 else None

    return await until(look)


async def outcomes(queue, added):
    return [run.outcome for run in await queue.history(added.id)]


class Processes(contextlib.AbstractContextManager):
    """Starts Python processes, each with its output in a file, and kills those left at the end."""

    def __init__(self, folder):
        self._folder = folder
        self._started = []

    def start(self, *arguments, env=None, cwd=ROOT, python=sys.executable):
        """`arguments` follow the interpreter, as in start("-m", "towpath", "worker", ...)."""
        path = self._folder / f"process-{len(self._started)}.log"
        with path.open("wb") as output:
            process = subprocess.Popen(
                [python, *map(str, arguments)],
                env={**os.environ, "PYTHONUNBUFFERED": "1", **(env or {})},
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        process.output = lambda: path.read_text(errors="replace")
        self._started.append(process)
        return process

    def __exit__(self, *exception):
        for process in self._started:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            print(f"--- {process.args}\n{process.output()[-4000:]}")  # shown if the test failed
