"""Beside an application's logging, clock, libraries and streams."""

import gzip
import io
import logging
import os
import subprocess
import sys
import uuid

import pytest

from towpath.testing import drain

from tests.support import PATIENCE


async def test_only_what_the_log_has_written_is_stored_with_a_traceback(queue):
    class Redacting(logging.Formatter):
        def format(self, record):
            return super().format(record).replace("4242", "****")

    logger = logging.getLogger(f"shop{uuid.uuid4().hex}")
    logger.propagate = False
    logger.setLevel(logging.DEBUG)
    logger.addHandler(handler := logging.StreamHandler(written := io.StringIO()))
    handler.setFormatter(Redacting("%(levelname)s %(message)s"))
    handler.addFilter(lambda record: "token" not in record.msg)
    handler.setLevel(logging.INFO)

    class Silent(logging.StreamHandler):
        def emit(self, record): ...

    class Scrubbed(io.StringIO):
        def write(self, text): ...

    logger.handlers[:0] = [Silent(), logging.StreamHandler(Scrubbed())]

    @queue.register("t")
    def pay(job):
        logger.info("card %d", 101 * 42)
        logger.warning("token %s", "sk_" + "live")
        logger.debug("password %s", "hunter" + "2")
        raise ConnectionError

    added = await queue.enqueue("t", max_attempts=1)
    await drain(queue, raise_errors=False)
    [run] = await queue.history(added.id)
    assert written.getvalue() == "INFO card ****\n"
    assert run.traceback.endswith("Last lines logged:\n  INFO card ****\n")


FROZEN = """
import sys
from datetime import UTC, datetime
from freezegun import freeze_time
from towpath import Queue, current_job

queue = Queue(sys.argv[1])

@queue.task
def remind(at: datetime) -> str:
    current_job().sync.sleep("a day", 86400)
    return at.isoformat()

with freeze_time(sys.argv[2]):
    from towpath.testing import drain

    remind.sync.enqueue(datetime.now(UTC))
    [job] = drain.sync(queue, skip_delays=True)
    print(job.result)
"""


@pytest.mark.parametrize("day", ["2001-02-03", "2099-02-03"])
def test_a_frozen_clock_stops_nothing(python, url, day):
    done = python("-c", FROZEN, url, day)
    assert done.stdout == f"{day}T00:00:00+00:00\n", done.stderr


def test_eventlet_is_refused_by_name(python, url):
    code = "import eventlet; eventlet.monkey_patch(); import towpath as t; t.Queue().sync.stats()"
    assert "under eventlet" in python("-c", code, DATABASE_URL=url).stderr


LATE_NAMES = """
import sys
from typing import TYPE_CHECKING
from towpath import Queue, current_job
from towpath.testing import drain

if TYPE_CHECKING:
    from shop import Order, Reply, SdkError

def backoff(attempt: int, error: SdkError) -> int:
    return 7200

def fetch(order: Order) -> Reply:
    return {"paid": True}

queue = Queue(sys.argv[1], retry=backoff)

@queue.task
def pay():
    print(current_job().sync.step("fetch", fetch, None))
    raise ConnectionError

pay.sync.enqueue()
[job] = drain.sync(queue, raise_errors=False)
print(round((job.due_at - job.enqueued_at).total_seconds() / 3600))
"""


def test_a_name_that_is_imported_only_for_checkers_does_no_harm(python, url):
    future = "from __future__ import annotations" * (sys.version_info < (3, 14))
    done = python("-c", future + LATE_NAMES, url)
    assert done.stdout == "{'paid': True}\n2\n", done.stderr


CHILDREN = """
import multiprocessing, time
from towpath import Queue

queue = Queue()

@queue.task(name="talks", executor="process", max_attempts=1)
def talks():
    print("hello")

@queue.task(name="hangs", executor="process", max_attempts=1, timeout=0.5)
def hangs():
    print("last words")
    time.sleep(3600)

def enqueue_from_pool():
    return queue.sync.enqueue("other", queue="other").created

@queue.task(name="pool", max_attempts=1)
def pool():
    with multiprocessing.get_context("forkserver").Pool(1) as workers:
        return workers.apply(enqueue_from_pool)

if __name__ == "__main__":
    print("starting")
    queue.sync.run_worker(burst=True, queues=["default"])
"""


def test_a_process_job_runs_though_nobody_reads_its_workers_output(queue, url, tmp_path):
    (tmp_path / "app.py").write_text(CHILDREN)
    added = queue.sync.enqueue("talks")
    reader, writer = os.pipe()
    os.close(reader)
    env = {**os.environ, "DATABASE_URL": url, "PYTHONUNBUFFERED": ""}
    subprocess.run(
        [sys.executable, "app.py"], cwd=tmp_path, env=env, stdout=writer, timeout=PATIENCE
    )
    os.close(writer)
    assert queue.sync.get_job(added.id).status == "completed"


def test_what_a_child_has_printed_outlasts_its_kill(queue, url, tmp_path, python):
    (tmp_path / "app.py").write_text(CHILDREN)
    queue.sync.enqueue("hangs")
    assert "last words" in python("app.py", DATABASE_URL=url, PYTHONUNBUFFERED="").stdout


def test_a_handlers_own_pool_may_use_a_fork_server(queue, url, tmp_path, python):
    (tmp_path / "app.py").write_text(CHILDREN)
    added = queue.sync.enqueue("pool")
    assert python("app.py", DATABASE_URL=url).returncode == 0
    assert queue.sync.get_job(added.id).result is True


@pytest.mark.parametrize(
    ("name", "content", "named"),
    [
        ("people.csv", b'"email"\r\n"a@example.com"\r\n', "looks like CSV"),
        ("export", b'"email"\n"a@example.com"\n', "looks like CSV"),
        ("ids.CSV", b"1\n2\n", "looks like CSV"),
        ("jobs.json.gz", gzip.compress(b'[{"a": 1}]', mtime=0), "compressed with gzip"),
        ("jobs.xlsx", b"PK\x03\x04\x14\x00", "a spreadsheet"),
    ],
)
def test_a_file_of_another_format_is_refused_by_name(
    queue, url, tmp_path, python, name, content, named
):
    (tmp_path / name).write_bytes(content)
    assert named in python("-m", "towpath", "enqueue", "t", "--file", name, DATABASE_URL=url).stderr
    assert queue.sync.count_jobs() == 0
