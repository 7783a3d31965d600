"""Jobs that run inside a test's own transaction, and at once."""

import asyncio
import contextlib

import asyncpg
import psycopg
import pytest
import sqlalchemy
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy.orm import Session

from towpath import InvalidInput, NewJob, Quota, Rate, Step, TowpathError, current_job
from towpath.testing import drain, eager, enqueued


@pytest.fixture
def connection(url, sql):
    """Whatever a test does on it is rolled back, and nothing may have been done elsewhere."""
    sql("CREATE TABLE paid (id int PRIMARY KEY)")
    with psycopg.connect(url) as connection:
        connection.isolation_level = psycopg.IsolationLevel.READ_COMMITTED
        yield connection
        connection.rollback()
    assert sql("SELECT FROM towpath.job UNION ALL SELECT FROM paid") == []


def paid(connection):
    return [id for (id,) in connection.execute("SELECT id FROM paid ORDER BY id")]


def test_a_family_with_steps_waits_and_limits_runs_there(queue, connection):
    quota = Quota("q", requests=Rate(1, 3600))

    def insert(connection, id):
        connection.execute("INSERT INTO paid VALUES (%s)", [id])

    @queue.task
    def pay(id: int) -> int:
        job = current_job()
        with job.spend(quota, requests=1), job.lease("bank"):
            job.sync.step("pay", insert, connection, id)
        return id

    @queue.task
    async def settle():
        job = current_job()
        joined = await job.join("payments", [pay.job(1), pay.job(2)])
        await queue.send_event(job.id, "go", 10)
        return await job.wait_for("go") + sum([each async for each in joined.results()])

    settle.using(connection=connection).sync.enqueue()
    assert (enqueued.sync(queue), len(enqueued.sync(queue, connection=connection))) == ([], 1)
    assert drain.sync(queue, connection=connection, skip_delays=True)[0].result == 13
    assert paid(connection) == [1, 2]


def test_each_run_ends_as_its_commit_would_have(queue, connection):
    @queue.register("t")
    def handler(job):
        with connection.transaction():
            job.sync.step(Step("pay", connection=connection), calls.append, "pay")
        job.sync.sleep("a day", 86400)
        with connection.transaction():
            job.sync.complete("done", connection=connection)

    calls = []
    _, other = queue.sync.enqueue_many([NewJob("t")] * 2, connection=connection)
    queue.sync.cancel(other.id, connection=connection)
    [job] = drain.sync(queue, connection=connection, skip_delays=True)
    assert (job.status, job.result, calls) == ("completed", "done", ["pay"])


def test_a_handlers_own_rollback_takes_none_of_the_queues_work_along(queue, connection):
    @queue.register("t")
    def handler(job):
        with connection.transaction():
            job.sync.step("charge", calls.append, "charge")
            job.sync.wait_for("reply")  # whose parking rolls the block back
            connection.execute("INSERT INTO paid VALUES (1)")

    calls = []
    added = queue.sync.enqueue("t", connection=connection)
    assert drain.sync(queue, connection=connection)[0].waiting_for == 'the event "reply"'
    queue.sync.send_event(added.id, "reply", connection=connection)
    assert drain.sync(queue, connection=connection)[0].status == "completed"
    assert (calls, paid(connection)) == (["charge"], [1])


def test_a_statement_that_fails_ends_its_run_and_not_the_test(queue, connection):
    @queue.register("t")
    def handler(job):
        job.sync.step("charge", calls.append, "charge")
        connection.execute("INSERT INTO paid VALUES (%s)", [job.attempt])

    calls = []
    connection.execute("INSERT INTO paid VALUES (1)")
    queue.sync.enqueue("t", connection=connection)
    [job] = drain.sync(queue, connection=connection, raise_errors=False)
    assert (job.status, calls, paid(connection)) == ("completed", ["charge"], [1, 2])
    assert job.last_error.startswith("UniqueViolation")


def test_sessions_that_are_bound_to_the_tests_connection_commit_as_usual(queue, url, connection):
    engine = sqlalchemy.create_engine(
        "postgresql+psycopg://",
        connect_args=conninfo_to_dict(url),
        isolation_level="READ COMMITTED",
    )
    with contextlib.closing(engine.connect()) as outer:
        outer.begin()

        def session():
            return Session(outer, join_transaction_mode="create_savepoint")

        @queue.register("t")
        def handler(job):
            def pay():
                own.execute(sqlalchemy.text(f"INSERT INTO paid VALUES ({job.id})"))
                if job.payload == "commits":
                    own.commit()

            with session() as own:
                job.sync.step("pay", pay)

        with session() as own:
            queue.sync.enqueue_many([NewJob("t", "commits"), NewJob("t")], connection=own)
            own.commit()
            good, bad = drain.sync(queue, connection=own, raise_errors=False)
        assert (good.status, "left writes uncommitted" in bad.last_error) == ("completed", True)
        assert outer.exec_driver_sql("SELECT id FROM paid").all() == [(good.id,)]
    engine.dispose()


@pytest.mark.parametrize("driver", ["psycopg", "asyncpg"])
async def test_an_async_connection_serves_too(queue, url, sql, driver):
    @queue.register("t")
    async def handler(job):
        await job.sleep("a day", 86400)
        return await job.step("add", lambda: 2)

    if driver == "psycopg":
        connection = await psycopg.AsyncConnection.connect(url, autocommit=True)
    else:
        given = conninfo_to_dict(url)
        connection = await asyncpg.connect(database=given.pop("dbname"), **given)
    await connection.execute("BEGIN ISOLATION LEVEL READ COMMITTED")
    await queue.enqueue("t", connection=connection)
    assert [job.result for job in await drain(queue, connection=connection, skip_delays=True)] == [
        2
    ]
    await connection.close()
    assert sql("SELECT FROM towpath.job") == []


def test_an_older_snapshot_is_refused(queue, connection):
    connection.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
    with pytest.raises(InvalidInput, match="only under read committed"):
        drain.sync(queue, connection=connection)


@pytest.mark.parametrize("way", ["awaited", "blocking", "blocking, on a loop"])
async def test_an_eager_enqueue_returns_once_its_job_has_run(queue, way):
    order = []

    @queue.task
    def inner():
        order.append("inner")

    @queue.task
    async def outer():
        await current_job().step("enqueue", lambda: inner.sync.enqueue().id)
        order.append("outer")
        order.append(await current_job().wait_for("go"))

    with eager(queue):
        if way == "awaited":
            added = await outer.enqueue()
        elif way == "blocking":
            added = await asyncio.to_thread(outer.sync.enqueue)
        else:
            added = outer.sync.enqueue()
        assert order == ["inner", "outer"]
        await queue.send_event(added.id, "go", "heard")
        assert order[-1] == "heard"
    assert (await queue.get_job((await inner.enqueue()).id)).status == "pending"


def test_it_raises_what_the_handler_raised_in_the_transaction_that_it_joined(queue, connection):
    queue.register("t", lambda job: 1 / 0, max_attempts=1)
    with eager(queue), pytest.raises(ZeroDivisionError):
        queue.sync.enqueue("t", connection=connection)
    assert [job.status for job in enqueued.sync(queue, connection=connection)] == ["dlq"]


async def test_jobs_that_enqueue_each_other_without_end_are_stopped(queue):
    @queue.task(max_attempts=1)
    async def again():
        await again.enqueue()

    with eager(queue), pytest.raises(TowpathError, match="no end"):
        await again.enqueue()


def test_an_eager_enqueue_joins_the_blocks_connection(queue, connection):
    queue.register("t", lambda job: "done")
    with eager(queue, connection=connection):
        assert queue.sync.get_job(queue.sync.enqueue("t").id).result == "done"


async def test_no_job_runs_inside_a_handler_that_has_not_enqueued_it(queue):
    @queue.task
    async def child(): ...

    @queue.task
    async def parent():
        await child.enqueue()

    with eager(queue):
        await queue.enqueue_many([parent.job()] * 60)
    assert (await queue.stats()).completed == 120


async def test_eager_enqueues_side_by_side_each_wait_for_their_own(queue):
    @queue.task
    async def nap(seconds: float):
        await asyncio.sleep(seconds)

    async def status_after(seconds):
        return (await queue.get_job((await nap.enqueue(seconds)).id)).status

    with eager(queue):
        assert await asyncio.gather(*map(status_after, (0, 0.1, 0.2))) == ["completed"] * 3
