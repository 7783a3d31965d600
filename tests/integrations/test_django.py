import asyncio
import os
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import django
import psycopg
import pytest
from asgiref.sync import async_to_sync
from django.core.management import call_command
from django.db import DataError, connection, transaction
from django.test import override_settings

from towpath import Fatal, InvalidInput, JobNotFound, Ordering
from towpath.integrations.django import defaults, using
from towpath.testing import drain

from tests.integrations.django_project import fixtures
from tests.integrations.django_project.fixtures import BACKEND, job_of, point_at, work
from tests.integrations.django_project.framework import (
    PACKAGE,
    default_task_backend,
    exceptions,
    signals,
)
from tests.support import PATIENCE, until_sync

tasks, heard = fixtures.tasks, fixtures.heard


# Enqueueing and results


def test_a_result_follows_its_task_from_ready_to_successful(tasks):
    result = tasks.echo.enqueue(1, ("a", b"b"), text="100% \0 ü")
    assert (result.status, result.attempts, result.started_at) == ("READY", 0, None)
    assert tasks.echo.get_result(result.id).args == [1, ["a", "b"]]
    work(result)
    assert (result.status, result.attempts, result.errors) == ("SUCCESSFUL", 1, [])
    assert result.return_value == [[1, ["a", "b"]], {"text": "100% \0 ü"}]
    assert result.enqueued_at <= result.started_at == result.last_attempted_at <= result.finished_at


def test_a_result_equals_itself_read_back(tasks):
    yesterday = datetime.now(UTC) - timedelta(days=1)
    for task in (
        tasks.add,
        tasks.add.using(run_after=yesterday, priority=3, queue_name="mail"),
        using(tasks.add, delay=60, ordering=Ordering("a")),
    ):
        result = task.enqueue(1, b=[2])
        assert task.get_result(result.id) == result
        assert result.enqueued_at == job_of(result).enqueued_at
    assert tasks.add.using(run_after=yesterday).enqueue(1).task.run_after == yesterday


def test_a_task_commits_and_rolls_back_with_the_atomic_block(tasks):
    with transaction.atomic():
        kept = tasks.add.enqueue(1)
        with transaction.atomic():
            dropped = tasks.add.enqueue(2)
            transaction.set_rollback(True)
        assert tasks.add.get_result(kept.id).status == "READY"
        with ThreadPoolExecutor(1) as other:  # which has another connection
            assert other.submit(job_of, kept).result() is None
        with pytest.raises(exceptions.TaskResultDoesNotExist):
            dropped.refresh()
    assert [job.id for job in tasks.queue.sync.get_jobs()] == [int(kept.id)]


def test_priority_queue_and_run_after_are_obeyed_and_read_back(tasks):
    tomorrow = datetime.now(UTC) + timedelta(days=1)
    later = tasks.add.using(run_after=tomorrow, priority=100).enqueue(1)
    mail = tasks.add.using(queue_name="mail", priority=-5).enqueue(1)
    low, high = tasks.add.enqueue(1), tasks.add.using(priority=10).enqueue(1)
    work(later, mail, low, high, queues=["default"])
    assert high.started_at < low.started_at
    assert later.status == mail.status == "READY"
    assert tasks.add.get_result(later.id).task.run_after == tomorrow
    assert tasks.add.get_result(mail.id).task == tasks.add.using(queue_name="mail", priority=-5)


def test_without_use_tz_times_are_naive_and_local(tasks):
    with override_settings(USE_TZ=False, TIME_ZONE="Asia/Tokyo"):
        result = tasks.add.using(run_after=datetime(2099, 1, 1, 9)).enqueue(1)
        assert tasks.add.get_result(result.id).task.run_after == datetime(2099, 1, 1, 9)
    assert job_of(result).due_at == datetime(2099, 1, 1, tzinfo=UTC)


def test_the_async_calls_share_the_atomic_block_of_their_caller(tasks):
    async def view():
        result = await tasks.add.aenqueue(1, b=2)
        await result.arefresh()
        return await tasks.add.aget_result(result.id)

    with transaction.atomic():
        assert async_to_sync(view)().kwargs == {"b": 2}
        transaction.set_rollback(True)
    assert tasks.queue.sync.get_jobs() == []


@pytest.mark.parametrize("commits", [True, False])
def test_a_change_of_plan_commits_or_rolls_back_whole(tasks, commits):
    queue = tasks.queue.sync
    old = queue.enqueue("renew", dedup="k", delay=3600)
    with transaction.atomic():
        assert queue.cancel_all(type="renew") == 1
        new = queue.enqueue("renew", dedup="k", delay=60)
        with pytest.raises(JobNotFound, match="after the commit"):
            queue.run_now(new.id)
        transaction.set_rollback(not commits)
    assert [job.id for job in queue.get_jobs(status="pending")] == [(new if commits else old).id]


def test_arguments_that_cannot_work_are_refused_at_enqueue(tasks):
    with pytest.raises(TypeError, match=r"tasks\.add\(\).*'c'"):
        tasks.add.enqueue(1, c=2)
    with pytest.raises(TypeError, match="Unsupported type"):
        tasks.add.enqueue(object())
    with pytest.raises(InvalidInput, match="nan"):
        tasks.add.enqueue(float("nan"))
    assert tasks.queue.sync.get_jobs() == []


def test_an_id_that_is_no_result_of_the_task_is_refused(tasks):
    native = tasks.queue.sync.enqueue("native")
    for id in ("", "abc", "-1", "0", "²", "9" * 5000, "123456", str(native.id)):
        with pytest.raises(exceptions.TaskResultDoesNotExist):
            default_task_backend.get_result(id)
    with pytest.raises(exceptions.TaskResultMismatch):
        tasks.echo.get_result(tasks.add.enqueue(1).id)


# Running


@pytest.mark.parametrize("name", ["flaky", "flaky_async"])
def test_a_task_is_retried_and_finishes_once(tasks, heard, name):
    result = work(getattr(tasks, name).enqueue(failures=2))
    assert (result.return_value, result.attempts) == ([result.id, "RUNNING", 2], 3)
    assert [error.exception_class for error in result.errors] == [tasks.Declined] * 2
    assert result.errors[1].traceback.endswith("Declined: attempt 2\n")
    assert result.started_at < result.last_attempted_at
    started = [("started", "RUNNING", errors) for errors in range(3)]
    assert heard == [("enqueued", "READY", 0), *started, ("finished", "SUCCESSFUL", 2)]


@pytest.mark.parametrize("name", ["flaky", "flaky_async"])
def test_a_task_that_runs_out_of_attempts_has_failed(tasks, heard, name, caplog):
    result = work(getattr(tasks, name).enqueue(failures=9))
    assert (result.status, result.attempts, job_of(result).status) == ("FAILED", 3, "dlq")
    assert [each for each in heard if each[0] == "finished"] == [("finished", "FAILED", 3)]
    [logged] = [r for r in caplog.records if r.name == PACKAGE and r.levelname == "ERROR"]
    assert logged.exc_info[0] is tasks.Declined


def test_an_error_names_its_real_class(tasks):
    expected = {
        "builtin": KeyError,
        "silent": tasks.Declined,
        "long": tasks.Declined,
        "misleading": ValueError,
        "group": tasks.Declined,
        "group of two": ExceptionGroup,
        "fatal": Fatal,
        "query": DataError,
    }
    results = {how: tasks.fail.enqueue(how) for how in expected}
    work(*results.values())
    assert {how: each.errors[0].exception_class for how, each in results.items()} == expected


def test_a_timeout_and_a_cancel_are_failures_with_an_error(tasks, heard):
    timed_out, cancelled = tasks.hang.enqueue(), tasks.add.enqueue(1)
    tasks.queue.sync.cancel(int(cancelled.id))
    work(timed_out, cancelled)
    assert timed_out.status == cancelled.status == "FAILED"
    assert timed_out.errors[0].exception_class is TimeoutError
    assert cancelled.errors[0].exception_class is asyncio.CancelledError
    assert heard[-1] == ("finished", "FAILED", 1)


def test_a_deferral_is_no_attempt(tasks, heard):
    result = work(tasks.deferring.enqueue())
    assert (result.return_value, result.attempts, result.errors) == (1, 1, [])
    assert [name for name, *_ in heard] == ["enqueued", "started", "started", "finished"]


def test_neither_a_broken_receiver_nor_a_bad_return_value_runs_a_task_again(tasks):
    def broken(**_):
        raise RuntimeError("in a receiver")

    signals.task_finished.connect(broken)
    try:
        work(dated := tasks.give.enqueue("date"), bad := tasks.give.enqueue("object"))
    finally:
        signals.task_finished.disconnect(broken)
    assert (dated.return_value, dated.attempts) == ("2026-01-02", 1)
    assert (bad.status, bad.attempts) == ("FAILED", 1)


def test_a_stored_payload_that_does_not_fit_goes_straight_to_the_dlq(tasks):
    payloads = [{"kwargs": {"a": 1, "gone": 2}}, {"a": 1}]
    added = [tasks.queue.sync.enqueue(tasks.add.module_path, each) for each in payloads]
    work()
    first, second = (tasks.add.get_result(str(each.id)) for each in added)
    assert (first.status, first.attempts, second.status) == ("FAILED", 1, "FAILED")
    assert "'gone'" in first.errors[0].traceback


def test_a_jobs_type_never_has_anything_imported_or_called(tasks, tmp_path, monkeypatch):
    (tmp_path / "not_a_task.py").write_text("def run(): pass")
    monkeypatch.syspath_prepend(tmp_path)
    made = tmp_path / "made"
    types = ("not_a_task.run", "os.mkdir")
    added = [tasks.queue.sync.enqueue(type, {"args": [str(made)]}) for type in types]
    work(after := tasks.add.enqueue(1))
    assert after.status == "SUCCESSFUL"
    for each in added:
        assert tasks.queue.sync.get_job(each.id).status == "pending"
        with pytest.raises(exceptions.TaskResultDoesNotExist):
            default_task_backend.get_result(str(each.id))
    assert "not_a_task" not in sys.modules
    assert not made.exists()


def test_drain_runs_djangos_tasks_in_the_tests_own_process(tasks):
    results = [tasks.in_child.enqueue(), tasks.flaky_async.enqueue(failures=0)]
    assert [job.status for job in drain.sync(tasks.queue)] == ["completed"] * 2
    assert job_of(results[0]).result[0] == os.getpid()
    tasks.fail.enqueue("builtin")
    with pytest.raises(KeyError):
        drain.sync(tasks.queue)


# towpath's own options


def test_defaults_are_computed_from_the_arguments_and_a_calls_own_win(tasks):
    job = job_of(tasks.in_lane.enqueue("acme"))
    assert (job.queue, job.lane, job.max_attempts) == ("mail", "eu:acme", 7)
    special = using(using(tasks.in_lane, ordering=Ordering("vip")), max_attempts=2)
    job = job_of(special.using(priority=3).enqueue(tenant="acme"))
    assert (job.queue, job.lane, job.max_attempts, job.priority) == ("mail", "vip", 2, 3)


def test_a_duplicate_gets_the_first_result_and_no_signal(tasks, heard):
    once = using(tasks.add, dedup="daily")
    first, second = once.enqueue(1), once.enqueue(2)
    assert (second.id, second.args, len(heard)) == (first.id, [1], 1)


def test_tasks_with_options_still_work_on_another_backend(tasks):
    elsewhere = using(tasks.add, ordering=Ordering("a")).using(backend="immediate")
    assert elsewhere.enqueue(1, 2).return_value == 3
    if django.VERSION >= (6, 1):
        assert pickle.loads(pickle.dumps(elsewhere)) == elsewhere


def test_a_wrong_option_says_what_to_do(tasks):
    with pytest.raises(InvalidInput, match=r"task\.using\(queue_name="):
        using(tasks.add, queue="mail")
    with pytest.raises(InvalidInput, match="max_attempts"):
        defaults(max_attempts=0)
    with pytest.raises(InvalidInput, match="above Django's @task"):
        defaults(max_attempts=1)(tasks.query)


def test_the_settings_name_the_schema_and_defaults_for_all_tasks(tasks, sql):
    options = {"schema": "other", "defaults": {"max_attempts": 1}}
    with override_settings(TASKS={"default": {"BACKEND": BACKEND, "OPTIONS": options}}):
        call_command("migrate", verbosity=0)
        tasks.add.enqueue(1)
    assert sql("SELECT max_attempts FROM other.jobs") == [(1,)]


# Connections


def test_a_kept_connection_that_died_or_was_left_in_a_transaction_costs_no_attempt(tasks, sql):
    def run(task):
        return tasks.queue.sync.wait(int(using(task, max_attempts=1).enqueue().id), PATIENCE)

    tasks.queue.sync.start_worker()
    kept = run(tasks.backend_pid).result
    assert run(tasks.backend_pid).result == kept
    sql("SELECT pg_terminate_backend(%s, 30000)", kept)
    assert run(tasks.backend_pid).status == "completed"
    run(tasks.leak_a_transaction)
    last = run(tasks.backend_pid).result
    assert sql("SELECT state FROM pg_stat_activity WHERE pid = %s", last) == [("idle",)]
    tasks.queue.sync.stop_worker()
    until_sync(lambda: not sql("SELECT pid FROM pg_stat_activity WHERE pid = %s", last))


def test_async_tasks_use_the_orm_side_by_side_and_leave_no_connection(tasks, sql):
    sql("SELECT pg_advisory_lock(1)")
    results = [tasks.meet.enqueue(), tasks.meet.enqueue()]
    tasks.queue.sync.start_worker(concurrency=2)
    waiting = "SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND objid = 1 AND NOT granted"
    until_sync(lambda: len(sql(waiting)) == 2)
    sql("SELECT pg_advisory_unlock(1)")
    pids = [tasks.queue.sync.wait(int(each.id), PATIENCE).result for each in results]
    assert len(set(pids)) == 2
    until_sync(lambda: not sql("SELECT pid FROM pg_stat_activity WHERE pid = ANY(%s)", pids))


def test_the_queue_follows_the_database_when_it_is_renamed(tasks, empty_url):
    tasks.queue.sync.enqueue("native")
    point_at(empty_url)
    call_command("migrate", verbosity=0)
    assert tasks.queue.sync.get_jobs() == []


def test_an_assumed_role_owns_the_schema(tasks, empty_url, sql):
    point_at(empty_url)
    sql(f"GRANT CREATE ON DATABASE {connection.settings_dict['NAME']} TO pg_database_owner")
    connection.settings_dict["OPTIONS"]["assume_role"] = "pg_database_owner"
    with psycopg.connect(empty_url, autocommit=True) as admin:
        admin.execute("GRANT CREATE ON SCHEMA public TO pg_database_owner")
    call_command("migrate", verbosity=0)
    owner = "SELECT nspowner::regrole::text FROM pg_namespace WHERE nspname = 'towpath'"
    assert tasks.query(owner) == "pg_database_owner"
