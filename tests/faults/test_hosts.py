"""A producer inside gunicorn with gevent, inside uWSGI, and on a system like Windows."""

import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from psycopg.conninfo import conninfo_to_dict

from tests.faults.cluster import free_port
from tests.support import PATIENCE, until_sync

SITE = "tests.faults.web_site"


@pytest.fixture
def serve(url, processes):
    def start(*command):
        port = free_port()
        arguments = [each.replace("ADDRESS", f"127.0.0.1:{port}") for each in command]
        server = processes.start(*arguments, env={"TOWPATH_DATABASE_URL": url})

        def listens():
            assert server.poll() is None
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                return True

        until_sync(listens)
        return lambda page: client.get(f"http://127.0.0.1:{port}/{page}").raise_for_status().json()

    with httpx.Client(timeout=PATIENCE, trust_env=False, headers={"Connection": "close"}) as client:
        yield start


def enqueue_at_once(get, count):
    with ThreadPoolExecutor(8) as threads:
        replies = list(threads.map(get, ["enqueue"] * count))
    assert {reply["type"] for reply in replies} == {"alone"}
    assert len({reply["id"] for reply in replies}) == count
    return replies


@pytest.mark.parametrize("flags", [[], ["--preload"]], ids=["patched first", "patched later"])
def test_under_gevent_the_orm_goes_on_and_a_call_blocks_only_its_own_request(serve, queue, flags):
    get = serve("-m", "gunicorn", "-k", "gevent", "-b", "ADDRESS", *flags, SITE)
    awaited = queue.sync.enqueue("awaited", queue="other")
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(get, f"wait/{awaited.id}")
        until_sync(lambda: queue.sync.stats("waiting").pending)
        enqueue_at_once(get, 24)
        queue.sync.cancel(awaited.id)
        assert waiting.result() == {"status": "cancelled"}
    assert queue.sync.stats("default").pending == 48


PATCHED_IN_USE = """
import sys, towpath
queue = towpath.Queue(sys.argv[1], password=lambda: sys.argv[2])
queue.sync.enqueue("before")

from gevent import monkey
monkey.patch_all()
import gevent, gevent.pool, psutil

def enqueue_together():
    added = gevent.pool.Pool(50).map(queue.sync.enqueue, ["t"] * 300)
    assert len({each.id for each in added}) == 300
    with gevent.Timeout(0.05, False):
        queue.sync.wait(queue.sync.enqueue("never").id, timeout=None)
        raise AssertionError
    queue.sync.close()

enqueue_together()  # on the thread from before
enqueue_together()
open_files = psutil.Process().num_fds()
for _ in range(20):
    queue.sync.stats()
    queue.sync.close()
while psutil.Process().num_fds() > open_files:
    gevent.sleep(0.01)
"""


def test_a_script_may_patch_while_its_queue_is_in_use(url, queue, processes):
    password = conninfo_to_dict(url).get("password", "unused")
    assert processes.start("-c", PATCHED_IN_USE, url, password).wait(PATIENCE) == 0
    assert queue.sync.stats().pending == 603


CLOSES_AND_EXITS = """
from gevent import monkey
monkey.patch_all()
import sys, towpath
with towpath.Queue(sys.argv[1]) as queue:
    queue.sync.enqueue("t")
"""


def test_a_patched_script_exits_cleanly_while_the_queues_thread_is_ending(url, processes):
    assert [processes.start("-c", CLOSES_AND_EXITS, url).wait(PATIENCE) for _ in range(5)] == [
        0
    ] * 5


def test_uwsgis_forks_are_noticed_though_it_runs_no_hook(serve, queue):
    get = serve(
        *("-c", "import sys, pyuwsgi; pyuwsgi.run(sys.argv[1:])"),
        *("--master", "--processes", "2", "--http-socket", "ADDRESS", "--module", SITE),
    )
    pids = set()
    until_sync(
        lambda: pids.update(each["pid"] for each in enqueue_at_once(get, 8)) or len(pids) == 2
    )
    assert queue.sync.stats("start").pending == 1


AS_ON_WINDOWS = """
import asyncio, os, signal, sys
import psycopg, pytest  # which have ways of their own to tell
for module in ("fcntl", "resource", "pwd", "grp", "termios"):
    sys.modules[module] = None
for name in ("fork", "register_at_fork", "geteuid", "killpg"):
    delattr(os, name)
del signal.SIGKILL, signal.SIGHUP, signal.pthread_sigmask

import towpath.cli, towpath.testing.plugin
from towpath import *

with Queue(sys.argv[1]) as queue:
    added = queue.task(name="t")(lambda: None).sync.enqueue()
    assert asyncio.run(queue.get_job(added.id)).status == "pending"
    towpath.cli.main(["enqueue", "t"], obj=queue, standalone_mode=False)
    for needs_more in (queue.sync.run_worker, Queue().sync.stats):
        with pytest.raises(ConfigurationError, match="needs Linux or macOS"):
            needs_more()
"""


def test_without_posix_a_producer_works_and_the_rest_says_what_it_needs(url, queue, processes):
    assert processes.start("-c", AS_ON_WINDOWS, url).wait(PATIENCE) == 0
    assert queue.sync.stats().pending == 2
