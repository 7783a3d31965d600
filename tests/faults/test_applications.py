"""What an application's own code, settings and chores do to a real worker: nothing stops it."""

import json
import re
import socket
import textwrap

import httpx
import psutil
import psycopg
import pytest
from psycopg.conninfo import make_conninfo

from towpath import NewJob, Ordering, Queue

from tests.faults.fleet import HOLD, complaints, kill, outlast_lease, says
from tests.support import PATIENCE, ROOT, until_sync
from tests.test_docs import BLOCK

START = """
import asyncio, logging, logging.config, multiprocessing, os, sys, time, towpath
queue = towpath.Queue(retry=0)
"""


@pytest.fixture
def worker(url, processes, tmp_path):
    """Starts `towpath worker` on an app with this source."""

    def start(source, *flags, **env):
        (tmp_path / "app.py").write_text(START + textwrap.dedent(source))
        command = "-m", "towpath", "worker", "app:queue", "--polling-interval", "0.25", *flags
        return processes.start(*command, env={"TOWPATH_DATABASE_URL": url, **env}, cwd=tmp_path)

    return start


def ends(queue, *added):
    return [queue.sync.wait(each.id, timeout=PATIENCE) for each in added]


@pytest.mark.parametrize("emit", ["time.sleep(3600)", "queue.sync.enqueue('log', queue='logs')"])
def test_a_log_handler_that_hangs_or_enqueues_costs_no_lease(queue, worker, emit):
    source = f"""
        class Handler(logging.Handler):
            def emit(self, record):
                if "completed" in record.getMessage():
                    {emit}

        logging.getLogger("towpath").addHandler(Handler())
        logging.getLogger("towpath").setLevel("INFO")
        queue.register("nap", lambda job: time.sleep(job.payload))
    """
    added = queue.sync.enqueue_many(NewJob("nap", s, ordering=Ordering("k")) for s in (0, 4, 0))
    flags = "--lease-duration", "2", "--recovery-interval", "0.25", "--queue", "default"
    for _ in range(2):
        worker(source, *flags)
    ends(queue, *added)
    assert [[run.outcome for run in queue.sync.history(job.id)] for job in added] == [
        ["completed"]
    ] * 3


def test_a_worker_whose_renewing_thread_is_stuck_is_not_live(queue, worker):
    source = """
        @queue.register("jam")
        def jam(job):
            job._port.context.database.reactor.soon(time.sleep, 3600)
    """
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    says(worker(source, "--lease-duration", "2", "--probe-port", port), "is running")
    address = f"http://127.0.0.1:{port}"
    with httpx.Client(trust_env=False, timeout=PATIENCE) as web:
        assert web.get(f"{address}/livez").status_code == 200
        queue.sync.enqueue("jam")
        until_sync(lambda: web.get(f"{address}/livez").status_code == 503)


@pytest.mark.parametrize(
    "body",
    [
        "await asyncio.gather(leave(), asyncio.sleep(0))",
        "await asyncio.wait_for(asyncio.create_task(leave()), 60)",
    ],
)
def test_an_exit_in_what_a_handler_starts_fails_that_job_alone(queue, worker, body):
    source = f"""
        async def leave():
            sys.exit(3)

        @queue.register("exit")
        async def exit(job):
            {body}

        queue.register("pid", lambda job: os.getpid())
    """
    process = worker(source)
    [job] = ends(queue, queue.sync.enqueue("exit"))
    assert (job.status, job.attempts) == ("dlq", 3)
    assert "SystemExit" in job.last_error
    assert ends(queue, queue.sync.enqueue("pid"))[0].result == process.pid


@pytest.mark.parametrize("loop", ["asyncio", "uvloop"])
def test_an_exit_in_a_callback_does_not_end_the_worker(queue, worker, loop):
    source = f"""
        if {loop!r} == "asyncio":
            sys.modules["uvloop"] = None

        @queue.register("exit")
        async def exit(job):
            asyncio.get_running_loop().call_soon(sys.exit, 3)
            await asyncio.sleep(0.1)

        queue.register("pid", lambda job: os.getpid())
    """
    process = worker(source)
    [job] = ends(queue, queue.sync.enqueue("exit"))
    assert job.status == {"asyncio": "dlq", "uvloop": "completed"}[loop]
    assert ends(queue, queue.sync.enqueue("pid"))[0].result == process.pid


@pytest.mark.parametrize("executor", [None, "process"])
def test_a_process_that_a_handler_forks_can_be_terminated(queue, worker, executor):
    source = f"""
        @queue.register("fork", executor={executor!r})
        def fork(job):
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[3600])
            child.start()
            child.terminate()
            child.join()
            return child.exitcode
    """
    process = worker(source)
    assert ends(queue, queue.sync.enqueue("fork"))[0].result == -15
    assert process.poll() is None


def test_sound_jobs_that_saw_two_crashes_run_side_by_side_and_let_others_by(fleet, ledger):
    sound = fleet.naps(20, HOLD)
    for crashes in (1, 2):
        process = fleet.worker(concurrency=25)
        until_sync(lambda n=crashes: all(len(ledger.runs(job)) == n for job in sound))
        kill(process)
    fleet.worker(concurrency=25)
    until_sync(lambda: sum(len(ledger.runs(job)) == 3 for job in sound) >= 5)
    fleet.complete(fleet.naps(1, priority=100))
    ledger.open_gate()
    fleet.complete(sound)


def test_the_workers_log_outlives_a_dictconfig(queue, worker):
    source = """
        handlers = {"out": {"class": "logging.StreamHandler"}}
        root = {"handlers": ["out"]}
        logging.config.dictConfig({"version": 1, "handlers": handlers, "root": root})
        queue.register("bad", lambda job: 1 / 0, max_attempts=1)
    """
    queue.sync.enqueue("bad")
    says(worker(source), "is in the DLQ: ZeroDivisionError")


@pytest.mark.parametrize("limit", [1, 4])
def test_a_role_with_few_connections_renews_first(cluster, tcp_fleet, limit):
    with psycopg.connect(cluster.url, autocommit=True) as admin:
        admin.execute(f"CREATE ROLE few LOGIN PASSWORD 'few' CONNECTION LIMIT {limit}")
        admin.execute("GRANT pg_read_all_data, pg_write_all_data TO few")
    held = tcp_fleet.naps(5, HOLD)
    tcp_fleet.worker(make_conninfo(cluster.url, user="few", password="few"), concurrency=5)
    tcp_fleet.ledger.started(held[-1])
    outlast_lease(2)
    tcp_fleet.ledger.open_gate()
    tcp_fleet.complete(held)
    tcp_fleet.ledger.assert_ran_once(held)


def test_a_table_that_is_locked_for_longer_than_a_lease_interrupts_no_job(fleet, ledger, url):
    [held] = fleet.naps(1, HOLD)
    process = fleet.worker()
    ledger.started(held)
    with psycopg.connect(url) as chore:
        chore.execute("CLUSTER towpath.job USING job_pkey")
        outlast_lease(2)
    ledger.open_gate()
    fleet.complete([held])
    assert fleet.outcomes(held) == ["completed"]
    assert [line for line in complaints(process) if "interrupted" in line] == []


def test_a_child_has_its_workers_database_and_not_the_one_in_the_code(
    queue, url, empty_url, worker
):
    source = f"""
        queue = towpath.Queue({empty_url!r})

        @queue.register("spawn", executor="process")
        def spawn(job):
            return queue.sync.enqueue("other", queue="other").id
    """
    worker(source, "--database-url", url)
    [job] = ends(queue, queue.sync.enqueue("spawn"))
    assert queue.sync.get_job(job.result).type == "other"
    with psycopg.connect(empty_url) as other:
        assert other.execute("SELECT to_regnamespace('towpath')").fetchone() == (None,)


def test_payloads_that_compress_well_are_not_all_held_at_once(url, worker):
    with Queue(url) as queue:
        process = worker('queue.register("t", lambda job: None)', "--concurrency", "500")
        ends(queue, queue.sync.enqueue("t"))
        before = psutil.Process(process.pid).memory_info().rss
        ends(queue, *queue.sync.enqueue_many([NewJob("t", "ab" * 170_000)] * 500))
    status = psutil.Process(process.pid)
    with open(f"/proc/{status.pid}/status") as file:
        peak = int(re.search(r"VmHWM:\s+(\d+)", file.read())[1]) * 1024
    assert peak - before < 500 * 340_000 * 1.2


@pytest.mark.parametrize("executor", [None, "process"])
def test_the_guides_sentry_middleware_sees_the_real_error_in_the_handlers_scope(
    queue, worker, tmp_path, executor
):
    source = f"""
        import json, sentry_sdk

        class Local(sentry_sdk.transport.Transport):
            def capture_envelope(self, envelope):
                if event := envelope.get_event():
                    with open("events", "a") as file:
                        print(json.dumps(event, default=str), file=file)

        sentry_sdk.init("http://key@localhost/1", transport=Local, default_integrations=False)

        class Declined(towpath.Fatal):
            pass

        @queue.register("pay", executor={executor!r})
        def pay(job):
            sentry_sdk.set_tag("order", job.payload)
            raise Declined("no funds")
    """
    guide = (ROOT / "docs/guides/observability.md").read_text()
    [recipe] = [block for block in BLOCK.findall(guide) if "sentry_sdk" in block]
    worker(textwrap.dedent(source) + recipe)
    [job] = ends(queue, queue.sync.enqueue("pay", "A-7"))
    assert (job.attempts, job.last_error) == (1, "Declined: no funds")
    [event] = map(json.loads, (tmp_path / "events").read_text().splitlines())
    [error] = event["exception"]["values"]
    assert (error["type"], event["tags"]) == ("Declined", {"job_type": "pay", "order": "A-7"})
    assert error["stacktrace"]["frames"][-1]["function"] == "pay"
