"""A step or a checkpoint commits with the handler's own writes, or is refused."""

import contextlib

import asyncpg
import psycopg
import pytest
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy import Column, Integer, create_engine, text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Session

from towpath import LeaseLost, NewJob, Step
from towpath.testing import drain

from tests.support import ended, until

INSERT = "INSERT INTO invoice DEFAULT VALUES"


class Base(DeclarativeBase):
    pass


class Invoice(Base):
    __tablename__ = "invoice"
    id = Column(Integer, primary_key=True)
    cents = Column(Integer)


@pytest.fixture(autouse=True)
def rows(sql):
    sql("CREATE TABLE invoice (id serial PRIMARY KEY, cents int)")
    return lambda: sql("SELECT count(*) FROM invoice")[0][0]


@pytest.fixture
def engine(url):
    yield (engine := create_engine("postgresql+psycopg://", creator=lambda: psycopg.connect(url)))
    engine.dispose()


async def run(queue, handler):
    queue.register("t", handler)
    await queue.enqueue("t")
    return (await drain(queue, skip_delays=True, raise_errors=False))[0]


@pytest.fixture(params=["psycopg", "async psycopg", "asyncpg", "Session", "AsyncSession"])
def transaction(request, url, engine):
    """Opens one, and gives its connection and a function that inserts through it."""

    @contextlib.asynccontextmanager
    async def begin():
        if request.param == "psycopg":
            with psycopg.connect(url) as connection:
                yield connection, lambda own: own.execute(INSERT).rowcount
        elif request.param == "Session":
            with Session(engine) as session, session.begin():
                yield session, lambda own: own.add(Invoice())
        elif request.param == "async psycopg":
            async with await psycopg.AsyncConnection.connect(url) as connection:
                yield connection, lambda own: awaited(own.execute(INSERT))
        elif request.param == "asyncpg":
            given = conninfo_to_dict(url)
            connection = await asyncpg.connect(database=given.pop("dbname"), **given)
            try:
                async with connection.transaction():
                    yield connection, lambda own: awaited(own.execute(INSERT))
            finally:
                await connection.close()
        else:
            own_engine = create_async_engine(
                "postgresql+psycopg://", async_creator=lambda: psycopg.AsyncConnection.connect(url)
            )
            try:
                async with AsyncSession(own_engine) as session, session.begin():
                    yield session, lambda own: awaited(own.execute(text(INSERT)))
            finally:
                await own_engine.dispose()

    async def awaited(call):
        await call

    return begin


async def test_a_step_commits_or_rolls_back_with_its_transaction(queue, transaction, rows):
    runs = []

    async def handler(job):
        runs.append(1)
        async with transaction() as (connection, insert):
            await job.step(Step("invoice", connection=connection), insert, connection)
            if len(runs) == 1:
                raise ConnectionError
        await job.sleep("later", 60)

    assert ((await run(queue, handler)).status, len(runs), rows()) == ("completed", 3, 1)


async def test_a_step_that_leaves_writes_uncommitted_is_refused(queue, transaction, rows):
    async def handler(job):
        with contextlib.suppress(Exception):
            async with transaction() as (connection, insert):
                await job.step("invoice", insert, connection)

    job = await run(queue, handler)
    assert (job.status, rows()) == ("dlq", 0)
    assert "write Step('invoice', connection=...)" in job.last_error


@pytest.mark.parametrize("write", ["statement", "new object", "changed object"])
async def test_a_sessions_writes_are_seen_though_it_is_no_argument(queue, engine, write):
    def handler(job):
        with Session(engine) as session, session.begin():
            session.add(invoice := Invoice())
            session.flush()
            writes = {
                "statement": lambda: session.execute(text(INSERT)).rowcount,
                "new object": lambda: session.add(Invoice()),
                "changed object": lambda: setattr(invoice, "cents", 5),
            }
            job.sync.step("invoice", writes[write])

    assert "has left writes uncommitted" in (await run(queue, handler)).last_error


async def test_a_charge_that_only_reads_is_not_repeated_by_a_rollback(queue, transaction, work):
    async def handler(job):
        async with transaction() as (connection, insert):
            if hasattr(inserted := insert(connection), "__await__"):
                await inserted
            await job.step("charge", lambda _: work.do("charge"), connection)
            work.do("commit", fails=1)

    assert ((await run(queue, handler)).status, work.done) == ("completed", ["charge", "commit"])


async def test_a_step_that_commits_its_own_writes_is_stored(queue, engine, rows):
    def add(session):
        session.add(Invoice())
        session.commit()

    def handler(job):
        with Session(engine) as session:
            job.sync.step("invoice", add, session)
        job.sync.sleep("later", 60)

    assert ((await run(queue, handler)).status, rows()) == ("completed", 1)


async def test_a_step_that_was_rolled_back_may_be_made_again_in_the_same_run(queue, url, rows):
    def handler(job):
        with psycopg.connect(url) as connection:
            for commits in (False, True, True):
                step = Step("invoice", connection=connection)
                job.sync.step(step, lambda: connection.execute(INSERT).rowcount)
                connection.commit() if commits else connection.rollback()

    job = await run(queue, handler)
    assert ("is used for a second step" in job.last_error, rows()) == (True, 1)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("waits", "begins before the transaction of the step 'invoice' has committed"),
        ("returns", "returned before the transaction of the step 'invoice' had committed"),
        ("autocommit", "commits each statement by itself"),
        ("no schema", "leads to another database"),
        ("another queue", "leads to another database"),
    ],
)
async def test_a_transaction_that_cannot_hold_the_step_is_refused(
    queue, url, clone, template, rows, mistake, words
):
    with contextlib.ExitStack() as stack:
        if other := {"no schema": "template0", "another queue": template}.get(mistake):
            _, url = stack.enter_context(clone(other))
        connection = psycopg.connect(url, autocommit=mistake == "autocommit")
        stack.callback(connection.close)

        def handler(job):
            step = Step("invoice", connection=connection)
            job.sync.step(step, lambda: connection.execute(INSERT).rowcount)
            if mistake == "waits":
                job.sync.sleep("later", 0)

        job = await run(queue, handler)
    assert (job.status, rows()) == ("dlq", 0)
    assert words in job.last_error


async def test_an_open_step_holds_nobody_up_and_cannot_commit_once_its_lease_is_lost(
    queue, url, sql, rows
):
    connections = []

    @queue.register("t")
    async def handler(job):
        connections.append(connection := await psycopg.AsyncConnection.connect(url))

        async def insert():
            await connection.execute(INSERT)

        await job.step(Step("invoice", connection=connection), insert)
        if len(connections) == 1:
            sql("UPDATE towpath.running SET lease = 0, token = 0")
            await until(lambda: len(connections) == 2)
        else:
            await connection.commit()

    added = await queue.enqueue("t")
    await queue.start_worker(concurrency=2, recovery_interval=0.05)
    assert (await ended(queue, added)).status == "completed"
    isolation = await (await connections[0].execute("SHOW transaction_isolation")).fetchone()
    cause = "no longer holds its lease" if isolation == ("read committed",) else "not serialize"
    with pytest.raises(psycopg.Error, match=cause):
        await connections[0].commit()
    for each in connections:
        await each.close()
    assert rows() == 1


async def test_a_checkpoint_and_its_children_commit_with_the_transaction(queue, engine, rows, work):
    queue.register("child", lambda job: job.payload)

    def handler(job):
        for page in range(job.cursor or 0, 3):
            with Session(engine) as session, session.begin():
                session.add(Invoice())
                children = [NewJob("child", page)]
                job.sync.checkpoint(page + 1, enqueue=children, group="all", connection=session)
                work.do(f"page {page}", fails=page == 1)
        return list(job.sync.join("all").results())

    assert ((await run(queue, handler)).result, rows()) == ([0, 1, 2], 3)


async def test_a_checkpoint_on_its_own_is_refused_while_writes_are_uncommitted(queue, engine):
    def handler(job):
        with engine.connect() as connection:
            connection.execute(text(INSERT))
            connection.commit()
            job.sync.checkpoint(1)
            connection.execute(text(INSERT))
            job.sync.checkpoint(2)

    job = await run(queue, handler)
    assert (job.status, job.cursor) == ("dlq", 1)
    assert "give checkpoint connection=" in job.last_error


async def test_a_run_that_has_deferred_cannot_complete_whatever_it_catches(queue, url, rows):
    def handler(job):
        with contextlib.suppress(BaseException):
            job.move_to_delayed(3600)
        with contextlib.suppress(psycopg.Error, LeaseLost), psycopg.connect(url) as connection:
            connection.execute(INSERT)
            with contextlib.suppress(BaseException):
                job.sync.complete(connection=connection)

    queue.register("t", handler)
    await queue.enqueue("t")
    [job] = await drain(queue)
    assert (job.status, rows()) == ("pending", 0)
