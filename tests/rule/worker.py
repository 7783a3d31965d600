"""A worker for the random handlers. It appends all that they do to one ledger, and kills itself
after a given number of lines.
"""

import asyncio
import contextlib
import json
import os
import signal
import sys
import uuid
from pathlib import Path

from cryptography.fernet import Fernet

from towpath import ChildFailed, Fatal, NewJob, Queue, Step
from towpath.handler import flow, requests, rest, turns
from towpath.handler.verdict import PARKED

from tests.rule.shapes import Declined, play


def note(*fields):
    global lines_left
    os.write(ledger, f"{json.dumps(fields)}\n".encode())
    if (lines_left := lines_left - 1) == 0:
        os.kill(os.getpid(), signal.SIGKILL)


def cipher_in(folder):
    return Fernet((folder / "key").read_bytes()) if (folder / "key").exists() else None


def is_first(*what):
    """Across all runs and workers."""
    with contextlib.suppress(FileExistsError):
        (folder / " ".join(map(str, what))).touch(exist_ok=False)
        return True
    return False


class Real:
    """What `play` is given on a worker."""

    is_over = False

    def __init__(self, job):
        self._job, self._run = job, uuid.uuid4().hex[:8]

    def note(self, *fields):
        note(self._job.id, self._run, *fields)

    def note_caught(self):
        self.note("caught")

    def defer_once(self, number):
        if not self._job._flow.is_over and is_first(self._job.id, number):
            self._job.move_to_delayed(0.02)

    async def _answer(self, name, call):
        try:
            value = await call
        except (Declined, ChildFailed, TimeoutError) as error:
            self.note("answer", name, type(error).__name__)
            raise
        self.note("answer", name, "ok")
        return value

    async def _work(self, name, inside):
        _, temper, seconds = f"{name} 0".split()[:3]
        await self._job.emit(f"{name} begins")
        if inside:
            await self._job.wait_for(inside)
        await asyncio.sleep(float(seconds))
        if temper == "broken" or (temper == "flaky" and is_first(self._job.id, name)):
            self.note("declined", name)
            raise Declined(name)
        if temper == "sends":
            await queue.send_event(self._job.id, name.replace("sends", "reply"))
        self.note("effect", name)
        return name

    def step(self, name, inside=None):
        step = Step(name, undo="undo") if self._job.id % 2 else name
        return self._answer(name, self._job.step(step, self._work, name, inside))

    async def wait_for(self, name, timeout=None):
        await self._answer(name, self._job.wait_for(name, timeout))
        return name

    async def sleep(self, name, seconds):
        await self._answer(name, self._job.sleep(name, seconds))
        return name

    async def join(self, name, dies, seconds):
        children = [NewJob("child", dies), NewJob("child", False, delay=seconds)]
        await self._answer(name, self._job.join(name, children, fail_fast=seconds > 0.1))
        return name

    @contextlib.asynccontextmanager
    async def timeout(self, number, seconds):
        try:
            async with asyncio.timeout(seconds):
                yield
        except TimeoutError:
            self.note("timeout", number)
            raise


async def handler(job):
    real = Real(job)
    real.note("run")
    try:
        await job.emit("top")
        return await play(job.payload, real)
    finally:
        real.is_over = True


async def child(job):
    if job.payload:
        raise Fatal("as planned")


async def sender(job):
    with contextlib.suppress(Exception):  # its job may have ended without it
        await queue.send_event(*job.payload)


# Designs that look right and are not


def a_wait_that_raises():
    def raise_in_waits(self, *_):
        self._flow.must_park = True
        for call in self._flow.waits:
            if not call.wake.done():
                call.wake.set_exception(Parks())

    async def finish(self, error):
        if getattr(self, "must_park", False):
            self.close(PARKED)
        await real_finish(self, error)

    class Parks(BaseException):
        pass

    real_finish = flow.Flow.finish
    rest.Rest._park_or_stay, flow.Flow.finish = raise_in_waits, finish


def a_failure_not_stored():
    def record(self, record):
        kept = [place for place, write in enumerate(record.writes) if write.status != "failed"]
        writes, values = [record.writes[n] for n in kept], [record.values[n] for n in kept]
        return real(self, type(record)(record.fence, writes, values, record.waits, record.output))

    real = requests.Requests.record
    requests.Requests.record = record


def answers_out_of_order():
    real = turns._place_of
    turns._place_of = lambda entry: real(entry) if entry.cancelled_after is not None else (0, 0, 0)


if __name__ == "__main__":
    url, folder, lines_left, variant = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), sys.argv[4]
    ledger = os.open(folder / "ledger", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    note(None, None, "worker")
    rest.GRACE = 0.3  # for a ticker, which never ends
    if variant:
        globals()[variant]()
    queue = Queue(url, retry=0.01, cipher=cipher_in(folder))
    queue.register("shape", handler)
    queue.register("child", child)
    queue.register("undo", lambda job: None)
    queue.register("sender", sender)
    asyncio.run(queue.run_worker(concurrency=30, recovery_interval=0.1, polling_interval=0.2))
