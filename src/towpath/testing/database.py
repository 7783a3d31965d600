"""A database made for a test session, and the redirection of every Queue to it."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from dataclasses import replace
from urllib.parse import quote, urlencode

import psycopg
from psycopg import sql

from towpath.api.core import every_core
from towpath.api.queue import Queue
from towpath.embedded import throwaway
from towpath.errors import ConfigurationError
from towpath.runtime.blocking import run_blocking
from towpath.storage.locate.settings import Address, Settings, Target
from towpath.storage.locate.url import parse_url

_SERVER = "TOWPATH_TEST_DATABASE_URL"
_WORKER_GRACE = 5

# Much quicker than a new database or TRUNCATE, which both make new files.
EMPTY = """
DO $$
DECLARE
    _table regclass;
BEGIN
    SET LOCAL lock_timeout = '5s';
    FOR _table IN
        SELECT oid FROM pg_class
        WHERE relkind = 'r' AND relname NOT IN ('schema_version', 'epoch') AND relnamespace IN (
            SELECT relnamespace FROM pg_class c JOIN pg_attribute ON attrelid = c.oid
            WHERE relname = 'schema_version' AND attname = 'oldest_reader')
    LOOP
        EXECUTE format('DELETE FROM %s', _table);
    END LOOP;
END $$
"""


@contextlib.contextmanager
def sandbox() -> Iterator["Sandbox"]:
    """Only the test variable is read, so the application's own database is never reached."""
    with contextlib.ExitStack() as stack:
        if (given := os.environ.get(_SERVER)) is None:
            given = stack.enter_context(throwaway({"fsync": "off"}))
        server = parse_url(given, _SERVER)
        name = f"towpath_test_{uuid.uuid4().hex}"
        create = "CREATE DATABASE {} TEMPLATE template0 ENCODING UTF8"
        _administer(server, create, name)
        stack.callback(_administer, server, "DROP DATABASE {} WITH (FORCE)", name)
        yield Sandbox(_url({**server, "dbname": name}))


def _administer(server: dict[str, str], statement: str, name: str) -> None:
    try:
        with psycopg.connect(_url(server), autocommit=True) as connection:
            connection.execute(sql.SQL(statement).format(sql.Identifier(name)))
    except psycopg.Error as error:
        raise ConfigurationError(
            f"The test database cannot be made or dropped: {str(error).strip()}. Check that "
            f"{_SERVER} names a running server and a role with CREATEDB, or unset it."
        ) from None


def _url(parameters: dict[str, str]) -> str:
    """A form that libpq, asyncpg and SQLAlchemy all read, also for a socket."""
    rest = dict(parameters)
    name = quote(rest.pop("dbname", ""), safe="")
    return f"postgresql:///{name}?{urlencode(rest, quote_via=quote)}"


class Sandbox:
    def __init__(self, url: str) -> None:
        self.url = url
        self._installed: set[str] = set()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        with psycopg.connect(self.url, autocommit=True) as connection:
            connection.execute(EMPTY)
        with contextlib.ExitStack() as stack:
            # For all, so that it also holds for a queue that is made or configured in the middle of
            # a test, as in an app factory.
            stack.callback(setattr, Target, "tests", Target.tests)
            Target.tests = self._redirect
            _disconnect()
            stack.callback(_disconnect)
            # Now, since a queue with migrate=False may first be used on its caller's connection.
            wanted = {"towpath", *(core.settings.schema for core in list(every_core))}
            for schema in wanted - self._installed:
                with Queue(self.url, schema=schema) as installer:
                    installer.sync.migrate()
                self._installed.add(schema)
            yield

    def _redirect(self, settings: Settings) -> Settings:
        return replace(settings, address=Address(self.url), migrate=True, password=None, role=None)


def _disconnect() -> None:
    """Not queue.close(), which would wait for ever for a worker whose event loop has stopped."""
    for core in list(every_core):
        if core.worker and core.worker.is_alive():
            core.worker.stop_now(_WORKER_GRACE)
            core.worker = None
        run_blocking(core.close())
