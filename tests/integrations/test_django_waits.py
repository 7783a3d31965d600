"""Steps, joins, events, dependencies, expiry and failure hooks, in Django's tasks."""

import asyncio

import pytest
from cryptography.fernet import Fernet
from django.db import connection, transaction
from django.test import AsyncRequestFactory, RequestFactory, override_settings

from towpath import ChildFailed, InvalidInput, Step
from towpath.integrations.django import defaults, follow_response, get_queue, new_job, using
from towpath.testing import drain

from tests.integrations.django_project import fixtures
from tests.integrations.django_project.fixtures import job_of, work
from tests.support import PATIENCE, until_sync

tasks, heard = fixtures.tasks, fixtures.heard


def hooks(tasks):
    found = tasks.queue.sync.get_jobs(type=tasks.give_up.module_path)
    return [tasks.give_up.get_result(str(job.id)) for job in found]


@pytest.mark.parametrize("name", ["flow", "flow_async", "flow_in_child"])
def test_a_task_that_waits_is_neither_failed_nor_finished_until_it_ends(tasks, heard, name):
    tasks.made.clear()
    result = getattr(tasks, name).enqueue(3)
    tasks.queue.sync.start_worker(polling_interval=0.05)
    until_sync(
        lambda: "approval" in str(job_of(result).waiting_for) and job_of(result).status == "pending"
    )
    result.refresh()
    assert (result.status, result.is_finished, result.errors) == ("READY", False, [])
    assert (result.attempts, result.finished_at) == (0, None)
    assert [each for each in heard if each[0] == "finished"] == [("finished", "SUCCESSFUL", 0)] * 3

    with transaction.atomic():
        tasks.queue.sync.send_event(int(result.id), "approval", "yes", connection=connection)
    tasks.queue.sync.wait(int(result.id), PATIENCE)
    result.refresh()
    assert result.return_value == [f"plan in {connection.settings_dict['NAME']}", 6, "yes"]
    assert (result.attempts, result.errors) == (1, [])
    if name != "flow_in_child":  # whose steps and signals are in another process
        assert tasks.made == ["plan"]
        assert sum(each[0] == "finished" for each in heard) == 4
    assert hooks(tasks) == []


def test_a_task_comes_after_the_results_that_it_names(tasks):
    with transaction.atomic():
        first, second = tasks.add.enqueue(1), tasks.add.enqueue(2)
        both = using(tasks.merge, after=[first, second]).using(priority=100).enqueue()
        one = using(tasks.merge, after=both).enqueue()
    work(both, one)
    assert (both.return_value, one.return_value) == ([1, 2], [[1, 2]])


def test_a_failed_dependency_fails_the_task_unless_failures_are_allowed(tasks):
    failing = tasks.fail.enqueue("builtin")
    strict = using(tasks.add, after=failing).enqueue(1)
    lenient = using(tasks.add, after=failing, allow_failures=True).enqueue(1)
    work(strict, lenient)
    assert (strict.status, strict.attempts, lenient.status) == ("FAILED", 0, "SUCCESSFUL")
    assert failing.id in strict.errors[0].traceback
    assert issubclass(strict.errors[0].exception_class, Exception)


def test_after_is_ignored_by_another_backend_and_refuses_its_results(tasks):
    elsewhere = tasks.declared_elsewhere.enqueue()
    assert using(tasks.declared_elsewhere, after=elsewhere).enqueue().return_value == "ran"
    with pytest.raises(InvalidInput, match="after must be"):
        using(tasks.add, after=elsewhere).enqueue(1)


def test_a_failure_hook_is_a_django_task_on_its_own_queue(tasks):
    result = tasks.flow.enqueue(1)
    work(queues=["none"])
    tasks.queue.sync.cancel(int(result.id))
    work()
    [hook] = hooks(tasks)
    assert (hook.kwargs, hook.return_value) == ({"job_id": int(result.id)}, "cancelled")
    assert (hook.task.queue_name, hook.task.priority) == ("mail", 7)


def test_a_failed_child_fails_its_parent(tasks, heard, monkeypatch):
    monkeypatch.setattr(tasks, "new_job", lambda *_, **__: new_job(tasks.fail, "builtin"))
    result = work(tasks.flow.enqueue(1))
    assert (result.status, result.errors[0].exception_class) == ("FAILED", ChildFailed)
    assert heard.count(("finished", "FAILED", 1)) == 2
    assert [hook.return_value for hook in hooks(tasks)] == ["dlq"]


def test_retry_on_chooses_the_errors_that_are_retried(tasks, heard):
    listed, other = tasks.picky.enqueue("builtin"), tasks.picky.enqueue("silent")
    work(listed, other)
    assert (listed.attempts, other.attempts, len(hooks(tasks))) == (3, 1, 2)
    assert other.errors[0].exception_class is tasks.Declined
    assert ("finished", "FAILED", 1) in heard
    with pytest.raises(InvalidInput, match='executor="process"'):
        defaults(grace=1)


def test_a_task_that_expires_has_failed_and_says_why(tasks):
    result = using(tasks.add, delay=3600, expires=0.01, on_failure=tasks.give_up).enqueue(1)
    tasks.queue.sync.start_worker(polling_interval=0.05)
    tasks.queue.sync.wait(int(result.id), PATIENCE)
    result.refresh()
    [error] = result.errors
    assert (result.status, error.exception_class) == ("FAILED", asyncio.CancelledError)
    assert "expire" in error.traceback.lower()
    assert len(hooks(tasks)) == 1


def test_a_django_task_can_be_scheduled_and_enqueued_in_bulk(tasks):
    tasks.queue.sync.schedule("nightly", new_job(tasks.in_lane, "acme"), cron="0 3 * * *")
    added = tasks.queue.sync.enqueue_many(new_job(tasks.in_lane, name) for name in "ab")
    jobs = [tasks.queue.sync.get_job(each.id) for each in added]
    assert [(job.queue, job.lane) for job in jobs] == [("mail", "eu:a"), ("mail", "eu:b")]
    with pytest.raises(TypeError, match="tenant"):
        new_job(tasks.in_lane)


def insert():
    with connection.cursor() as cursor:
        cursor.execute("INSERT INTO invoice DEFAULT VALUES")


@pytest.fixture
def run(tasks, sql, request):
    """Runs a handler on the project's queue, and returns its job and how many rows it left."""
    sql("CREATE TABLE invoice (id serial)")

    def run(handler):
        tasks.queue.register(request.node.name, handler)
        tasks.queue.sync.enqueue(request.node.name)
        [job] = drain.sync(tasks.queue, skip_delays=True, raise_errors=False)
        return job, len(sql("SELECT FROM invoice"))

    return run


@pytest.mark.parametrize("shares", [True, False])
def test_a_step_that_writes_inside_atomic_shares_its_commit_or_is_refused(run, shares):
    runs = []

    def handler(job):
        runs.append(1)
        with transaction.atomic():
            insert()
            job.sync.step("read", lambda: connection.cursor().execute("SELECT 1") and None)
            job.sync.step(Step("invoice", connection=connection if shares else None), insert)
            if len(runs) == 1:
                raise ConnectionError
        job.sync.sleep("later", 60)

    job, rows = run(handler)
    assert (job.status, rows) == (("completed", 3) if shares else ("dlq", 0))
    assert shares or "The step 'invoice' has left writes uncommitted" in job.last_error


def test_a_step_may_commit_or_roll_back_a_transaction_of_its_own(run):
    def undone():
        with transaction.atomic():
            insert()
            transaction.set_rollback(True)

    def handler(job):
        job.sync.step("invoice", transaction.atomic()(insert))
        with transaction.atomic():
            job.sync.step("undone", undone)
        job.sync.checkpoint(1)

    job, rows = run(handler)
    assert (job.status, rows) == ("completed", 1)


def test_a_plain_step_of_an_async_handler_gives_its_connection_back(run):
    used = []

    def query():
        insert()
        used.append(connection.connection)

    async def handler(job):
        await job.step("query", query)

    assert run(handler)[1] == 1
    assert used[0].closed


@pytest.mark.parametrize("factory", [RequestFactory, AsyncRequestFactory])
def test_a_view_streams_a_jobs_updates_under_wsgi_and_asgi(tasks, factory):
    async def read():
        return [chunk async for chunk in response]

    added = tasks.queue.sync.enqueue("anything")
    tasks.queue.sync.cancel(added.id)
    response = follow_response(factory().get("/"), tasks.queue, added.id)
    assert response.is_async == (factory is AsyncRequestFactory)
    sent = b"".join(asyncio.run(read()) if response.is_async else response).decode()
    assert f'id: {added.id}:end\nevent: ended\ndata: {{"value":{{"status":"cancelled"' in sent
    again = factory().get("/", headers={"Last-Event-ID": f"{added.id}:end"})
    assert follow_response(again, tasks.queue, added.id).status_code == 204


def test_a_task_undoes_a_step_and_all_of_it_can_be_sealed(tasks, sql):
    with pytest.raises(InvalidInput, match="the step's value alone"):
        Step("charge", undo=tasks.merge)
    options = {"cipher": Fernet(Fernet.generate_key())}
    with override_settings(TASKS={"default": {"BACKEND": fixtures.BACKEND, "OPTIONS": options}}):
        queue = get_queue()
        with transaction.atomic():
            echoed, failed = tasks.echo.enqueue("M4RKER"), tasks.charge_and_fail.enqueue()
        work(echoed, failed)
        [undo, _] = queue.sync.get_jobs(type=tasks.echo.module_path)
        queue.sync.close()
    assert (undo.undo_of, undo.result) == (int(failed.id), [["2027-01-02"], {}])
    assert echoed.return_value == [["M4RKER"], {}]
    assert "M4RKER" in failed.errors[0].traceback
    for table in ("job", "ended", "jobs"):
        assert sql(
            f"SELECT count(*) FROM towpath.{table} t WHERE t::text ~ 'M4RKER|2027-01-02\"'"
        ) == [(0,)]
