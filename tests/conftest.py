"""Each test gets a database of its own, cloned from a migrated template."""

import contextlib
import os
import signal
import uuid

import psycopg
import pytest
from psycopg.conninfo import make_conninfo

from towpath import Queue
from towpath.embedded import throwaway

from tests.support import Processes


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="Fail the run if a test is skipped.")


def pytest_configure():
    # `nohup` and a script's `&` ignore these, and the processes that tests signal would inherit
    # that. A handler that does nothing keeps this process as deaf, and is not inherited.
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if session.config.getoption("--no-skips") and reporter and reporter.stats.get("skipped"):
        reporter.write_line("\nA test was skipped, which --no-skips does not allow.")
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture(scope="session")
def server_url():
    if url := os.environ.get("TOWPATH_TEST_DATABASE_URL"):
        yield url
        return
    # These tests never crash the server, so they need not wait for the disk.
    settings = {"fsync": "off", "max_connections": "200"}
    if isolation := os.environ.get("TOWPATH_TEST_ISOLATION"):
        settings["default_transaction_isolation"] = isolation
    with throwaway(settings) as url:
        yield url


@pytest.fixture(scope="session")
def clone(server_url):
    """Copies a database for the length of a `with` block, which gets the copy's name and URL."""
    with psycopg.connect(server_url, autocommit=True) as admin:
        # PostgreSQL 15 began to copy through the WAL unless told otherwise, which is slower here.
        strategy = "STRATEGY FILE_COPY" if admin.info.server_version >= 150000 else ""

        @contextlib.contextmanager
        def copy(template):
            name = f"towpath_test_{uuid.uuid4().hex}"
            admin.execute(f"CREATE DATABASE {name} TEMPLATE {template} ENCODING UTF8 {strategy}")
            try:
                yield name, make_conninfo(server_url, dbname=name)
            finally:
                admin.execute(f"DROP DATABASE {name} WITH (FORCE)")

        yield copy


@pytest.fixture(scope="session")
def template(clone):
    with clone("template0") as (name, url):
        with Queue(url) as queue:
            queue.sync.migrate()
        yield name


@pytest.fixture
def empty_url(clone):
    """A database with no towpath schema."""
    with clone("template0") as (_, url):
        yield url


@pytest.fixture
def url(clone, template):
    """A migrated database, whose invariants must hold when the test is over."""
    with clone(template) as (_, url):
        yield url
        with Queue(url) as queue:
            assert queue.sync.check() == []


@pytest.fixture
async def queue(url):
    """Retries at once. Use `queue.sync` from a plain test."""
    queue = Queue(url, retry=0)
    yield queue
    await queue.stop_worker(timeout=0)
    await queue.close()


@pytest.fixture
def sql(url):
    """Runs a statement in a transaction of its own, and returns its rows."""
    with psycopg.connect(url, autocommit=True) as connection:
        # Whatever the server's default: a test's own statements should not meet retryable errors.
        connection.execute("SET default_transaction_isolation = 'read committed'")

        def run(statement, *parameters):
            cursor = connection.execute(statement, parameters or None)
            return None if cursor.description is None else cursor.fetchall()

        yield run


@pytest.fixture
def processes(tmp_path):
    with Processes(tmp_path) as started:
        yield started


@pytest.fixture(autouse=True)
def no_ambient_database(monkeypatch, tmp_path_factory):
    """No test may reach the developer's own database, or leave embedded data behind."""
    for name in ("TOWPATH_DATABASE_URL", "DATABASE_URL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TOWPATH_DATA_DIR", str(tmp_path_factory.getbasetemp() / "embedded"))
