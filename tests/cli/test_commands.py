import json
import os
import pty
import re
import signal
import subprocess
import sys
import urllib.error
import urllib.request

import psycopg
import pytest
from click.shell_completion import BashComplete
from click.testing import CliRunner

from towpath import Fatal, NewJob, Ordering, Queue, Rate
from towpath.cli import main
from towpath.model.records import STATUSES

from tests.support import PATIENCE, ROOT, until_sync

HOSTILE = "[bold]x[/nope] :smile: \x1b]0;title\x07 \x9b2J \u202e\r"
SHOWN = r"[bold]x[/nope] :smile: \x1b]0;title\x07 \x9b2J \u202e\r"


def kill(queue, *errors, type="doomed", **options):
    """Puts a job in the DLQ for each error, and returns their ids."""

    @queue.register(type)
    async def doomed(job):
        raise Fatal(job.payload)

    ids = [queue.sync.enqueue(type, error, **options).id for error in errors]
    queue.sync.run_worker(burst=True)
    return ids


def test_help_loads_neither_the_driver_nor_rich():
    program = (
        "import sys; from towpath.cli import main; main(['--help'], standalone_mode=False);"
        "print('loaded', {'psycopg', 'rich', 'msgspec', 'asyncio'} & set(sys.modules))"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert "run-now" in printed
    assert "loaded set()" in printed


@pytest.mark.parametrize("name", main.commands)
def test_every_command_is_documented_and_takes_the_database_options(offline, name):
    assert f"`{name}" in (ROOT / "docs/reference/cli.md").read_text()
    shown = offline(name, "--help").stdout
    if name not in ("demo", "completion"):
        assert "--database-url" in shown
        assert "--schema" in shown


def test_bash_completes_commands_and_statuses(offline):
    assert "_TOWPATH_COMPLETE=bash_complete" in offline("completion", "bash").stdout
    completer = BashComplete(main, {}, "towpath", "_TOWPATH_COMPLETE")
    assert [item.value for item in completer.get_completions([], "re")] == [
        "replay",
        "rerun",
        "reseal",
        "resume",
        "resume-schedule",
    ]
    statuses = completer.get_completions(["jobs", "--status"], "")
    assert tuple(item.value for item in statuses) == STATUSES


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["stats"], "Cannot connect to"),
        (["stats", "--database-url", "mysql://me:hunter2@localhost/x"], "--database-url"),
        (["stats", "--schema", "a b"], "schema must be"),
        (["stats", "postgresql://me:hunter2@localhost/x"], "me:***@localhost"),
        (["stats", "\x1b[2J"], r"\x1b[2J"),
        (["job", "seven"], "not a valid job id"),
        (["jobs", "--after", "nonsense"], "after must be"),
        (["replay"], "Give either"),
        (["purge", "1", "--all"], "Give either"),
        (["set-lane", "a"], "Give --concurrency or --rate"),
        (["set-lane", "a", "--rate", "fast"], "such as 10/s"),
        (["enqueue", "t", "{to: 1}"], "Quote it for the shell"),
        (["enqueue", "t", "NaN"], "JSON cannot hold"),
        (["enqueue", "t", "--delay", "-1"], "cannot be negative"),
        (["enqueue", "t", "--delay", "soon"], "is not a duration"),
        (["enqueue", "t", "--run-at", "2030-01-01T09:00"], "with its zone"),
        (["enqueue", "t", "--concurrency", "2"], "--concurrency needs --lane"),
        (["enqueue", "t", "--dedup-mode", "retained"], "--dedup-mode needs --dedup"),
        (["enqueue", "t", "--file", "/no/such/file"], "No such file"),
        (["worker"], "as in app:queue"),
        (["worker", "a:q", "--heartbeat-interval", "1m"], "must be shorter than"),
        (["worker", "a:q", "--global-concurrency", "2"], "name it with --queue"),
        (["worker", "a:q", "--metrics"], "need --probe-port"),
    ],
)
def test_bad_input_gets_one_clear_error(offline, arguments, said):
    result = CliRunner().invoke(main, arguments, catch_exceptions=False, color=True)
    assert result.exit_code in (1, 2)
    assert said in result.stderr
    assert result.stderr.count("Error:") == 1
    assert "hunter2" not in result.output
    assert result.stdout == ""


def test_a_missing_extra_is_named(offline, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    for command in (["dashboard"], ["demo", "--dashboard"]):
        assert "pip install 'towpath[dashboard]'" in offline(*command, code=1).stderr


def test_only_commands_that_add_or_run_work_install_the_schema(offline, empty_url):
    there = ("--database-url", empty_url, "--schema", "jobs")
    for command in (["stats"], ["doctor"], ["dlq"], ["pause"], ["cancel", 1]):
        assert "towpath migrate" in offline(*command, *there, code=1).stderr
    assert offline.json("migrate", *there)["changed"] is True
    assert "up to date" in offline("migrate", *there).stdout
    offline("enqueue", "t", "--database-url", empty_url)
    assert offline.json("stats", "--database-url", empty_url)["pending"] == 1
    assert offline.json("stats", *there)["pending"] == 0


def test_the_printed_sql_installs_the_same_schema_and_needs_no_connection(offline, empty_url):
    script = offline("migrate", "--sql", "--schema", "printed").stdout
    with psycopg.connect(empty_url, autocommit=True) as connection:
        connection.execute(script)
    with Queue(empty_url, schema="printed") as queue:
        assert queue.sync.migrate() is False


def test_stats_count_each_queue_and_all(cli, queue):
    queue.sync.enqueue_many([NewJob("t", queue=name) for name in "aab"])
    rows = [line.split()[:2] for line in cli("stats").stdout.splitlines()]
    assert rows == [["queue", "pending"], ["a", "2"], ["b", "1"], ["(all)", "3"]]
    assert cli.json("stats", "--queue", "b")["pending"] == 1


def test_watching_follows_the_counts_until_ctrl_c(towpath, queue):
    watch = towpath("stats", "--watch", "--interval", "0.1", "--json")
    until_sync(lambda: '"pending": 0' in watch.output())
    queue.sync.enqueue("t")
    until_sync(lambda: '"pending": 1' in watch.output())
    watch.send_signal(signal.SIGINT)
    assert watch.wait(PATIENCE) == 0
    assert json.loads(watch.output().splitlines()[-1])["pending"] == 1


def test_jobs_are_filtered_and_paged(cli, queue):
    ids = [added.id for added in queue.sync.enqueue_many([NewJob(type) for type in "ababa"])]
    first = cli.json("jobs", "--type", "a", "--limit", 2)
    rest = cli.json("jobs", "--type", "a", "--after", first["next"])
    assert [job["id"] for job in first["items"] + rest["items"]] == ids[::-2]
    assert rest["next"] is None
    assert f"--after {first['next']}" in cli("jobs", "--type", "a", "-n", 2).stderr
    assert len(cli.json("jobs", "-n", 1, "--all")["items"]) == 5
    assert cli("jobs", "--status", "dlq").stdout == "There are no such jobs.\n"


def test_a_job_shows_its_history_and_why_it_waits(cli, queue):
    (id,) = kill(queue, "card declined")
    queue.sync.pause()
    queue.sync.replay(id)
    shown = cli("job", id).stdout
    assert "paused" in shown
    assert "raise Fatal(job.payload)" in shown
    job = cli.json("job", id)
    assert (job["status"], job["payload"]) == ("pending", "card declined")
    assert [run["error"] for run in job["history"]] == ["Fatal: card declined"]
    assert "There is no job 987654" in cli("job", 987654, code=1).stderr


def test_a_refused_id_does_not_hold_up_the_others(cli, queue):
    one, two = (queue.sync.enqueue("t", delay=3600).id for _ in range(2))
    cli("run-now", one)
    assert queue.sync.get_job(one).due_at < queue.sync.get_job(two).due_at.replace(microsecond=0)
    done = cli.json("cancel", one, 987654, two, code=1)
    assert (done["ids"], [each["id"] for each in done["refused"]]) == ([one, two], [987654])
    assert queue.sync.stats().cancelled == 2
    assert "already ended" in cli("cancel", one, code=1).stderr


def test_the_dlq_is_grouped_and_a_group_can_be_replayed_or_purged(cli, queue):
    ids = kill(queue, "full", "gone", "full", "odd")
    assert [job["id"] for job in cli.json("dlq")["items"]] == ids[::-1]
    largest = cli.json("dlq", "--groups")["items"][0]
    assert (largest["jobs"], largest["error"]) == (2, "Fatal: full")
    assert "would replay 2 jobs" in cli("replay", "--error", "Fatal: full", code=1).stderr
    assert "would purge 4 jobs" in cli("purge", "--all", code=1).stderr
    assert queue.sync.stats().dlq == 4
    assert cli("replay", "--error", "Fatal: full", "--yes").stdout == "Replayed 2 jobs.\n"
    assert cli("replay", ids[1]).stdout == f"Job {ids[1]} is replayed.\n"
    assert cli.json("purge", "--type", "doomed", "--yes") == {"count": 1}
    assert [job.id for job in queue.sync.get_jobs(status="pending")] == ids[2::-1]
    assert queue.sync.get_job(ids[3]) is None


@pytest.mark.parametrize(("answer", "left"), [(b"n\n", 2), (b"y\n", 0)])
def test_a_terminal_is_asked_before_a_bulk_change(queue, url, answer, left):
    kill(queue, "a", "b")
    keyboard, terminal = pty.openpty()
    os.write(keyboard, answer)
    command = [sys.executable, "-m", "towpath", "purge", "--all", "--database-url", url]
    done = subprocess.run(command, stdin=terminal, capture_output=True, text=True)
    os.close(keyboard)
    os.close(terminal)
    assert "Purge 2 jobs in the DLQ?" in done.stdout + done.stderr
    assert queue.sync.stats().dlq == left


def test_queues_and_lanes_are_set_paused_and_cleared(cli, queue):
    queue.sync.enqueue("t", queue="q", ordering=Ordering("a:1", 2))
    cli("set-queue", "q", "--global-concurrency", 5, "--rate", "100/5m", "--require-ordering")
    cli("set-lane", "a:1", "--queue", "q", "--concurrency", 7, "--rate", "10/s")
    assert cli("pause", "q", "--lane", "a:1").stderr == ""
    cli("pause", "q")
    (q,), (lane,) = queue.sync.get_queues(), queue.sync.get_lanes()
    assert (q.global_concurrency, q.rate, q.require_ordering) == (5, Rate(100, 300), True)
    assert (q.paused, lane.paused, lane.concurrency, lane.rate) == (True, True, 7, Rate(10, 1))
    assert re.search(r"\(paused\).* 10 per second \(overridden\)", cli("lanes").stdout)
    cli("set-queue", "q", "--rate", "none")
    cli("set-lane", "a:1", "--queue", "q", "--concurrency", "none")
    cli("resume", "q", "--lane", "a:1")
    cli("resume", "q")
    (q,), (lane,) = cli.json("queues")["items"], cli.json("lanes")["items"]
    assert (q["global_concurrency"], q["rate"], q["paused"]) == (5, None, False)
    assert (lane["concurrency"], lane["paused"]) == (2, False)
    assert "Check the spelling" in cli("pause", "qq").stderr


def test_the_doctor_is_silent_until_something_is_wrong(cli, queue, sql):
    assert cli("doctor").output == ""
    assert cli.json("doctor") == []
    id = queue.sync.enqueue("t").id
    queue.sync.pause()  # so that it is no finding that nobody serves it
    sql("CREATE TABLE kept AS SELECT * FROM towpath.ready; DELETE FROM towpath.ready")
    try:
        assert str(id) in cli("doctor", code=1).stdout
        (breach, *_) = queue.sync.check()
        assert any(breach in finding["message"] for finding in cli.json("doctor", code=1))
        assert cli.json("doctor", "--no-check") == []
    finally:
        sql("INSERT INTO towpath.ready SELECT * FROM kept")


def test_users_text_reaches_the_terminal_as_text(cli, queue):
    (id,) = kill(queue, HOSTILE, type=HOSTILE, ordering=Ordering(HOSTILE, on_dlq="pause"))
    queue.sync.schedule(HOSTILE, NewJob("t"), every=3600)
    queue.sync.enqueue("t", queue=HOSTILE)
    listings = ["jobs", "dlq", "dlq --groups", "lanes", "queues", "stats", "schedules", "leases"]
    with queue.lease(HOSTILE):
        for command in [*listings, f"job {id}"]:
            shown = re.sub(r"\x1b\[[01]m", "", cli(*command.split()).stdout)  # our own bold
            assert SHOWN in shown, command
            assert shown.replace("\n", "").isprintable(), command
    assert cli("jobs", "--json").stdout.strip().isprintable()
    assert cli.json("job", id)["payload"] == HOSTILE


def test_workers_are_listed_with_their_state(cli, queue):
    queue.sync.run_worker(burst=True)
    queue.sync.start_worker(queues=["emails"], concurrency=3)
    _, online, stopped = cli("workers").stdout.splitlines()
    assert re.search(rf"online .* {os.getpid()} +0 of 3 +- +emails ", online)
    assert stopped.split()[1] == "stopped"


def test_the_dashboard_takes_its_token_from_the_environment(towpath):
    token = "a-token-that-is-long-enough"
    server = towpath("dashboard", "--port", 0, TOWPATH_DASHBOARD_TOKEN=token)
    address = until_sync(lambda: re.search(r"http://127.0.0.1:\d+/", server.output()))[0]
    fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
    with pytest.raises(urllib.error.HTTPError, match="401"):
        fetch(address)
    request = urllib.request.Request(address, headers={"Authorization": f"Bearer {token}"})
    assert fetch(request).status == 200
    server.send_signal(signal.SIGINT)
    assert server.wait(PATIENCE) == 0
