"""The pytest plugin, run as an application's own test suite runs it."""

import re
import subprocess
import sys

import psycopg
import pytest

from tests.support import ROOT

pytest_plugins = ["pytester"]

APP = """
from towpath import Queue

queue = Queue()
strict = Queue("postgresql:///production?host=/nowhere", schema="jobs", migrate=False)

@queue.task
def greet(name: str):
    return f"Hello, {name}"
"""

SUITE = """
import asyncpg, psycopg, pytest, sqlalchemy
from sqlalchemy.ext.asyncio import create_async_engine
from app import greet, queue, strict
from towpath import ConfigurationError, DatabaseUnavailable, Queue
from towpath.testing import drain
from towpath.testing import enqueued

@pytest.fixture(scope="session")
def engine(towpath_url):
    engine = sqlalchemy.create_engine(towpath_url.replace(":", "+psycopg:", 1))
    with engine.begin() as connection:
        connection.exec_driver_sql("CREATE TABLE plan AS SELECT 'seed' AS name")
    yield engine
    engine.dispose()

@pytest.mark.parametrize("round", range(2))
def test_each_test_starts_clean_beside_the_apps_tables(towpath_db, engine, round):
    with engine.begin() as connection:
        name = connection.exec_driver_sql("SELECT name FROM plan").scalar_one()
        assert strict.sync.enqueue("audit", connection=connection, dedup="once").created
        greet.using(connection=connection).sync.enqueue(name)
    assert [job.result for job in drain.sync(queue)] == ["Hello, seed"]
    assert (queue.sync.stats().completed, len(enqueued.sync(strict))) == (1, 1)
    assert queue.sync.check() == []
    queue.sync.pause()

async def test_the_url_suits_asyncpg(towpath_db):
    engine = create_async_engine(towpath_db.replace(":", "+asyncpg:", 1))
    async with engine.begin() as connection:
        await greet.using(connection=connection).enqueue("a")
    await engine.dispose()
    connection = await asyncpg.connect(towpath_db)
    await greet.using(connection=connection).enqueue("b")
    await connection.close()
    assert len(await drain(queue)) == 2

def test_a_queue_made_or_configured_in_the_test_is_redirected_too(towpath_db):
    made = Queue()
    made.configure("postgresql:///production?host=/nowhere")
    made.sync.enqueue("late")
    assert [job.type for job in enqueued.sync(queue)] == ["late"]

async def test_a_worker_is_left_on_the_tests_loop(towpath_db):
    await queue.start_worker()

def test_a_worker_is_left_in_a_thread(towpath_db):
    queue.sync.start_worker()

def test_no_worker_is_left_after_that(towpath_db):
    greet.sync.enqueue("c")
    assert len(drain.sync(queue)) == len(queue.sync.get_workers()) == 1

def test_without_the_fixture_a_queue_is_as_configured():
    with pytest.raises((ConfigurationError, DatabaseUnavailable), match="nowhere"):
        strict.sync.stats()
"""


@pytest.fixture
def project(pytester):
    pytester.makeini(
        "[pytest]\nasyncio_mode = auto\nasyncio_default_fixture_loop_scope = function\n"
    )
    pytester.makepyfile(app=APP, test_app=SUITE)
    return pytester


def count(url, query):
    with psycopg.connect(url) as connection:
        return connection.execute(query).fetchone()[0]


def test_a_suite_runs_on_a_server_of_its_own_and_never_on_the_configured_one(
    project, empty_url, monkeypatch
):
    monkeypatch.delenv("TOWPATH_TEST_DATABASE_URL", raising=False)
    monkeypatch.setenv("TOWPATH_DATABASE_URL", empty_url)
    project.runpytest_subprocess().assert_outcomes(passed=8)
    assert count(empty_url, "SELECT to_regnamespace('towpath')") is None


def test_a_given_server_gets_a_database_that_is_dropped_afterwards(project, url, sql, monkeypatch):
    sql("SELECT towpath.enqueue('mine', '1')")
    monkeypatch.setenv("TOWPATH_TEST_DATABASE_URL", url)
    project.makepyfile(
        test_app="""
        import pathlib, psycopg
        def test_it(towpath_db):
            with psycopg.connect(towpath_db) as connection:
                pathlib.Path("name").write_text(connection.info.dbname)
                assert connection.execute("SELECT * FROM towpath.jobs").fetchall() == []
        """
    )
    project.runpytest_subprocess().assert_outcomes(passed=1)
    name = (project.path / "name").read_text()
    assert sql("SELECT 1 FROM pg_database WHERE datname = %s", name) == []
    assert sql("SELECT type FROM towpath.jobs") == [("mine",)]


def test_a_server_that_cannot_be_used_is_an_error_that_shows_no_password(project, monkeypatch):
    monkeypatch.setenv("TOWPATH_TEST_DATABASE_URL", "postgresql://me:s3cret@/db?host=/nowhere")
    project.makepyfile(test_app="def test_it(towpath_db): ...")
    result = project.runpytest_subprocess("--showlocals")
    result.assert_outcomes(errors=1)
    assert "TOWPATH_TEST_DATABASE_URL names a running server" in result.stdout.str()
    assert "s3cret" not in result.stdout.str()


def test_loading_the_plugin_loads_nothing_else():
    program = (
        "import sys, towpath.testing.plugin\n"
        "print(*sorted(m for m in sys.modules if m.startswith(('towpath', 'psycopg', 'msgspec'))))"
    )
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert loaded.split() == [
        "towpath",
        "towpath.testing",
        "towpath.testing.plugin",
        "towpath.under_test",
    ]


def test_the_tests_in_the_manual_pass(project, server_url, monkeypatch):
    monkeypatch.setenv("TOWPATH_TEST_DATABASE_URL", server_url)
    page = (ROOT / "docs/guides/testing.md").read_text()
    blocks = re.findall(r"^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    uses_engine = "def test_engine(engine): engine.connect().close()"
    project.makepyfile(test_app="\n".join([*blocks, uses_engine]))
    project.runpytest_subprocess("-o", "usefixtures=towpath_db").assert_outcomes(passed=5)
