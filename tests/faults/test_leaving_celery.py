"""The guide to leaving Celery, followed there and back with real workers, beat and Redis.

The guide's code runs as printed, except that its hourly schedule ticks each second. Other waits
of an hour are skipped by changing a message's times in Redis.
"""

import ast
import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import textwrap
from collections import Counter
from datetime import UTC, datetime

import pytest

from towpath import Queue

from tests.support import PATIENCE, ROOT, until_sync

Celery = pytest.importorskip("celery").Celery
redis = pytest.importorskip("redis")

GUIDE = (ROOT / "docs/guides/leaving-celery.md").read_text()


def blocks(language):
    found = re.findall(rf"^ *```{language}\n(.*?)^ *```", GUIDE, re.MULTILINE | re.DOTALL)
    return [textwrap.dedent(block) for block in found]


def replaced(code, old, new):
    assert code.count(old) == 1
    return code.replace(old, new)


TASK, BEAT_TICKS, TOWPATH_TICKS, CELERY_LEFT = blocks("py")
START_WORKER, COUNT_LEFT, PAUSE_SCHEDULE, STATS = blocks("sh")
FORWARDING = TASK + replaced(BEAT_TICKS, "PERIOD = 3600", "PERIOD = 1")
SCHEDULING = FORWARDING + replaced(TOWPATH_TICKS, '"0 * * * *"', '"* * * * * *"')

ORIGINAL = """
import os

import mail
from celery import Celery

app = Celery("tasks", broker=os.environ["CELERY_BROKER_URL"])

@app.task(autoretry_for=(OSError,), default_retry_delay=3600)
def send_receipt(order_id):
    mail.send_receipt(order_id)

@app.task
def send_digest():
    mail.send_digest()
"""

CONFIG = """
beat_schedule = {"digest": {"task": "tasks.send_digest", "schedule": 1}}
"""

# The reader's own code. It records each effect and each of beat's messages, and injects faults.
MAIL = """
import pathlib, signal

from celery import current_task, signals

from towpath import current_job

def record(name, *words):
    with open(name + ".txt", "a") as file:
        file.write(" ".join(map(str, words)) + "\\n")

def tick_of(request):
    sent_at = request.get("sent_at")
    return f"tick:{int(sent_at)}" if sent_at else request.id

def send_receipt(order_id):
    if order_id == 2 and current_task:
        record("failures", order_id)
        raise OSError("this order fails under Celery")
    record("receipts", order_id, "celery" if current_task else "towpath")

def send_digest():
    if current_task:
        record("digests", tick_of(current_task.request), "celery")
    else:
        record("digests", current_job().id, "towpath")

@signals.task_postrun.connect
def before_the_ack(task, args, **_):
    if task.name == "tasks.send_digest":
        record("beats", tick_of(task.request))
    elif task.name == "celery.accumulate":
        record("markers", task.request.id)
    elif list(args) == [6]:
        record("deliveries", 6)
        if pathlib.Path("hang").exists():
            record("hangs", 6)
            signal.pause()
"""


class Site:
    """A project's folder, and the processes that run its code."""

    def __init__(self, folder, processes, env):
        self.folder, self.processes, self.env = folder, processes, env
        for name, code in {"mail": MAIL, "config": CONFIG, "celery_left": CELERY_LEFT}.items():
            (folder / f"{name}.py").write_text(code)

    def deploy(self, code):
        (self.folder / "tasks.py").write_text(code)

    def start(self, command):
        program, *arguments = shlex.split(command)
        if program != "python":
            arguments = ["-m", program, *arguments]
        return self.processes.start(*arguments, env=self.env, cwd=self.folder)

    def run(self, command):
        process = self.start(command)
        assert process.wait(PATIENCE) == 0
        return process.output().strip()

    def start_celery(self, pool="solo"):  # a prefork pool can take 30 seconds to stop
        return self.start(
            f"celery -A tasks worker -P {pool} -c 1 --without-mingle --without-gossip"
        )

    def start_beat(self):
        return self.start("celery -A tasks beat")

    def records(self, name):
        path = self.folder / f"{name}.txt"
        path.touch()
        return [line.split() for line in path.read_text().split("\n")[:-1]]

    def wait_for_receipts(self, *orders):
        until_sync(lambda: set(orders) <= {int(order) for order, _ in self.records("receipts")})

    def beat_ticks(self):
        return {key for (key,) in self.records("beats")}


def stop(process):
    process.terminate()
    process.wait(PATIENCE)


@pytest.fixture
def broker_url(tmp_path):
    if not shutil.which("redis-server"):
        pytest.skip("needs redis-server")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    log = tmp_path / "redis.log"
    log.touch()
    options = ["--bind", "127.0.0.1", "--port", str(port), "--save", "", "--logfile", str(log)]
    with subprocess.Popen(["redis-server", *options], cwd=tmp_path) as server:
        try:
            # The log, unlike a ping, shows that the port is this server's.
            until_sync(lambda: "Ready to accept" in log.read_text() or server.poll() is not None)
            assert server.poll() is None, log.read_text()
            yield f"redis://127.0.0.1:{port}/0"
        finally:
            server.kill()


@pytest.fixture
def site(url, broker_url, processes, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("CELERY_")]:
        monkeypatch.delenv(name)  # these would win over the address that a client is given
    env = {
        "TOWPATH_DATABASE_URL": url,
        "CELERY_BROKER_URL": broker_url,
        "CELERY_CONFIG_MODULE": "config",
        # A dozen processes import Celery, so compile it once.
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONPYCACHEPREFIX": str(tmp_path / "bytecode"),
    }
    return Site(tmp_path, processes, env)


def test_every_call_and_tick_runs_once_through_the_move_and_back(url, broker_url, site):
    with (
        Queue(url) as queue,
        redis.Redis.from_url(broker_url) as broker,
        Celery(broker=broker_url, set_as_current=False) as producer,
    ):
        move_and_go_back(site, queue, broker, producer)


def move_and_go_back(site, queue, broker, producer):
    def send(order_id, **options):
        producer.send_task("tasks.send_receipt", [order_id], **options)

    def stop_beat(beat, held=0):
        """Also waits for the worker to pass beat's last message, which a marker then follows."""
        stop(beat)
        marker = producer.send_task("celery.accumulate", [0])
        until_sync(lambda: [marker.id] in site.records("markers"))
        until_sync(lambda: broker.hlen("unacked") == held)

    def jobs(name):
        return queue.sync.get_jobs(type=f"tasks.{name}", limit=1000)

    def towpath_ticks():
        return {f"tick:{job.scheduled_for.timestamp():.0f}" for job in jobs("digest_tick")}

    def broker_is_empty():
        return not broker.exists("celery", "unacked")

    def towpath_is_idle():
        stats = queue.sync.stats()
        return stats.pending + stats.processing + stats.failed == 0

    # Celery alone. Its worker holds a retry and a countdown, and puts them back when it stops.
    site.deploy(ORIGINAL)
    celery, beat = site.start_celery(), site.start_beat()
    send(3, countdown=3600)
    send(2)
    send(1)
    until_sync(lambda: all(map(site.records, ["failures", "receipts", "digests"])))
    stop_beat(beat, held=2)
    stop(celery)
    send(4, priority=6)
    left = ast.literal_eval(site.run(COUNT_LEFT))
    assert left == {b"celery": 2, b"celery\x06\x166": 1}

    # Their hour passes.
    for index, stored in enumerate(broker.lrange("celery", 0, -1)):
        message = json.loads(stored)
        assert message["headers"]["eta"]
        message["headers"]["eta"] = datetime.now(UTC).isoformat()
        broker.lset("celery", index, json.dumps(message))

    # Forward the task and beat's ticks.
    site.deploy(FORWARDING)
    celery, beat = site.start_celery("prefork"), site.start_beat()
    towpath = site.start(START_WORKER)
    site.run("python -c 'import tasks; tasks.receipt.sync.enqueue(5)'")
    site.wait_for_receipts(2, 3, 4, 5)
    until_sync(lambda: any(key.startswith("tick:") for key in site.beat_ticks()))

    # Add towpath's schedule, and stop beat once both have fired the same tick.
    site.deploy(SCHEDULING)
    stop(towpath)
    towpath = site.start(START_WORKER)
    until_sync(lambda: site.beat_ticks() & towpath_ticks())
    stop_beat(beat)

    # Kill a forwarder between its enqueue and its ack. The queue is empty, but Celery is not done.
    (site.folder / "hang").touch()
    send(6)
    until_sync(lambda: site.records("hangs"))
    os.killpg(celery.pid, signal.SIGKILL)
    celery.wait(PATIENCE)
    (site.folder / "hang").unlink()
    assert site.run(COUNT_LEFT) == "{b'unacked': 1}"

    # Drain. Backdating the message stands in for the hour of the visibility timeout.
    broker.zadd("unacked_index", dict.fromkeys(broker.hkeys("unacked"), 1))
    broker.delete("unacked_mutex")
    celery = site.start_celery()
    until_sync(lambda: len(site.records("deliveries")) == 2 and broker_is_empty())
    stop(celery)
    assert site.run(COUNT_LEFT) == "empty"
    until_sync(lambda: towpath_ticks() - site.beat_ticks())

    # Go back, with a delayed job left in towpath.
    earlier = site.beat_ticks()
    celery, beat = site.start_celery(), site.start_beat()
    delayed = queue.sync.enqueue("tasks.receipt", {"order_id": 7}, delay=3600)
    until_sync(lambda: (site.beat_ticks() - earlier) & towpath_ticks())
    site.run(PAUSE_SCHEDULE)
    last = max(towpath_ticks())
    until_sync(lambda: max(site.beat_ticks() - earlier) > last)
    stop_beat(beat)
    stop(celery)
    site.deploy(ORIGINAL)
    earlier = site.beat_ticks()
    celery, beat = site.start_celery(), site.start_beat()
    send(8)
    assert "pending" in site.run(STATS).lower()
    queue.sync.run_now(delayed.id)
    site.wait_for_receipts(7, 8)
    until_sync(lambda: site.beat_ticks() - earlier)
    stop_beat(beat)
    stop(celery)
    until_sync(towpath_is_idle)
    stop(towpath)
    assert broker_is_empty()

    assert sorted(site.records("receipts")) == [
        [str(order), "celery" if order in (1, 8) else "towpath"] for order in range(1, 9)
    ]
    keys = {str(job.id): job.dedup for job in jobs("digest")}
    ran = Counter(keys[key] if by == "towpath" else key for key, by in site.records("digests"))
    assert ran == Counter(site.beat_ticks() | towpath_ticks())
    seconds = sorted(int(key.removeprefix("tick:")) for key in towpath_ticks())
    assert seconds == list(range(seconds[0], seconds[-1] + 1))
