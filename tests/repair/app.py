"""Handlers that a child process can import."""

import contextlib
import logging
import os
import signal
import time
from pathlib import Path

import psycopg

from towpath import NewJob, Step


def stream(job):
    def write():
        for word in ("a", "b"):
            job.sync.emit(word)

    job.sync.emit("begin")
    job.sync.step("write", write)
    job.sync.wait_for("go")
    job.sync.emit("end")


async def async_stream(job):
    async def write():
        for word in ("a", "b"):
            await job.emit(word)

    await job.emit("begin")
    await job.step("write", write)
    await job.wait_for("go")
    await job.emit("end")


def _charge(folder):
    Path(folder, "begun").write_text(str(os.getpid()))
    while not Path(folder, "go").exists():
        time.sleep(0.01)
    return "receipt"


def pay(job):
    job.sync.step(Step("charge", undo="refund"), _charge, job.payload)
    job.sync.step("ship", Path(job.payload, "shipped").touch)


async def async_pay(job):
    await job.step(Step("charge", undo="refund"), _charge, job.payload)
    await job.step("ship", Path(job.payload, "shipped").touch)


def die_in_charge(job):
    job.sync.step(Step("hold", undo="refund"), str, "held")
    job.sync.step(Step("charge", undo="refund"), lambda: os.kill(os.getpid(), signal.SIGKILL))


def _raise(text):
    raise OSError(text)


def dies(job):
    job.sync.step(Step("charge", undo="echo"), str, job.payload)
    logging.getLogger("app").warning(job.payload)
    _raise(job.payload)


def every_road(job):
    text, url = job.payload["text"], job.payload["url"]
    if job.cursor is None:
        job.move_to_delayed(0, cursor=[text, 1])
    if job.cursor[1] == 1:
        job.sync.checkpoint([text, 2], enqueue=[NewJob("echo", text)])
        with psycopg.connect(url) as connection:
            job.sync.checkpoint([text, 3], enqueue=[NewJob("echo", text)], connection=connection)
    job.sync.emit(text)
    job.sync.progress(text)
    job.sync.step("emits", job.sync.emit, text)
    with contextlib.suppress(OSError):
        job.sync.step("fails", _raise, text)
    values = [job.sync.step(Step("plain", undo="echo"), str, text), job.sync.wait_for("go")]
    with psycopg.connect(url) as connection:
        values.append(job.sync.step(Step("pledged", connection=connection, undo="echo"), str, text))
    joined = job.sync.join("kids", [NewJob("echo", text)])
    values += [*joined.results(), *(each.result for each in joined.jobs()), job.cursor[0]]
    with psycopg.connect(url) as connection:
        job.sync.complete(values, connection=connection)
