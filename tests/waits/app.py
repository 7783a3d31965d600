"""Handlers that a child process or a worker of its own can import."""

import os
import signal
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from towpath import NewJob

from tests.support import until_sync


@dataclass
class Receipt:
    number: int
    on: date


def charge(log: str, number: int) -> Receipt:
    with Path(log).open("a") as file:
        file.write(f"charge {number}\n")
    return Receipt(number, date(2026, 1, 2))


def square(job):
    return job.payload**2


def _summary(receipt, squares, approval):
    assert receipt == Receipt(7, date(2026, 1, 2))
    return {"squares": squares, "approval": approval}


async def flow(job):
    receipt = await job.step("charge", charge, job.payload, number=7)
    children = await job.join("squares", (NewJob("square", n) for n in range(4)))
    squares = [each async for each in children.results()]
    await job.sleep("rest", 0.01)
    return _summary(receipt, squares, await job.wait_for("approval"))


def plain_flow(job):
    receipt = job.sync.step("charge", charge, job.payload, number=7)
    children = job.sync.join("squares", (NewJob("square", n) for n in range(4)))
    job.sync.sleep("rest", 0.01)
    return _summary(receipt, list(children.results()), job.sync.wait_for("approval"))


def pager(job):
    """Its process is killed after the second page, once."""
    for page in range(job.cursor or 0, 4):
        jobs = [NewJob("square", page * 5 + n) for n in range(5)]
        job.sync.checkpoint(page + 1, enqueue=jobs, group="pages")
        if page == 1:
            os.kill(os.getpid(), signal.SIGKILL)
    return list(job.sync.join("pages").results())


def two_steps(job):
    """The first lasts until its worker is stopping."""

    def first():
        Path(job.payload, "first").touch()
        until_sync(lambda: job._port.is_draining)

    job.sync.step("first", first)
    job.sync.step("second", Path(job.payload, "second").touch)


@dataclass(frozen=True)
class Frozen(Exception):
    code: int


def freeze():
    raise Frozen(7)


async def freezes(job):
    await job.step("freeze", freeze)


def plain_freezes(job):
    job.sync.step("freeze", freeze)


def passes(job):
    yield


def _client(job):
    return job.resources["http"]


def reads_resources(job):
    yield _client(job)
