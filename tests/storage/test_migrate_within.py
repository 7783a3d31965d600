"""`migrate(connection=)`, and the recipe for Alembic as it is printed."""

import contextlib
import re
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
import sqlalchemy
from alembic import command
from alembic.config import Config

from towpath import Queue, SchemaError

from tests.promises.test_upgrade import restore
from tests.storage.test_borrowed import DRIVERS, KINDS, engine_for
from tests.storage.test_schema import works
from tests.support import ROOT, until_sync

SETTINGS = "SELECT name, setting FROM pg_settings ORDER BY name"


@pytest.mark.parametrize("kind", [*DRIVERS, "psycopg-async"])
async def test_it_commits_or_rolls_back_with_the_caller(kind, empty_url):
    async with contextlib.AsyncExitStack() as stack, Queue(empty_url, migrate=False) as queue:
        undone = await KINDS[kind](empty_url, stack)
        assert await undone.call(queue, "migrate") is True
        assert await undone.call(queue, "migrate") is False
        await undone.do("rollback")
        with pytest.raises(SchemaError):
            await queue.stats()


def test_it_leaves_every_setting_as_it_was_and_can_be_used_at_once(empty_url):
    with Queue(empty_url, schema="My-Jobs") as queue, psycopg.connect(empty_url) as connection:
        connection.execute("SET lock_timeout = '7s'; SET LOCAL search_path = public, elsewhere")
        before = dict(connection.execute(SETTINGS))
        assert queue.sync.migrate(connection=connection)
        assert before.items() <= dict(connection.execute(SETTINGS)).items()
        added = queue.sync.enqueue("first", queue="other", connection=connection)
        connection.commit()
        assert connection.execute("SHOW search_path").fetchone() == ('"$user", public',)
        assert queue.sync.migrate() is False
        assert queue.sync.get_job(added.id).type == "first"


def test_one_that_waits_for_another_finds_nothing_left_to_do(empty_url):
    with (
        Queue(empty_url) as queue,
        psycopg.connect(empty_url) as first,
        psycopg.connect(empty_url, autocommit=True) as second,
        ThreadPoolExecutor(1) as thread,
    ):
        second.execute("SET default_transaction_isolation = 'read committed'")
        queue.sync.migrate(connection=first)
        waiting = thread.submit(queue.sync.migrate, connection=second)
        until_sync(lambda: first.execute("SELECT FROM pg_locks WHERE NOT granted").fetchall())
        first.commit()
        waiting.result()
        assert works(queue)


def test_it_upgrades_stored_jobs_once_their_tables_are_free(empty_url):
    restore(empty_url)
    with (
        Queue(empty_url, migrate=False) as queue,
        psycopg.connect(empty_url) as reader,
        psycopg.connect(empty_url) as connection,
        ThreadPoolExecutor(1) as thread,
    ):
        [(stored,)] = reader.execute("SELECT count(*) FROM towpath.job")
        upgrade = thread.submit(queue.sync.migrate, connection=connection)
        pausing = "SELECT FROM pg_stat_activity WHERE pid = %s AND wait_event = 'PgSleep'"
        with psycopg.connect(empty_url, autocommit=True) as observer:
            until_sync(lambda: observer.execute(pausing, [connection.info.backend_pid]).fetchall())
        reader.commit()
        assert upgrade.result()
        connection.commit()
        assert (len(queue.sync.get_jobs(1000)), queue.sync.check()) == (stored, [])


ENV = """
from alembic import context
with context.config.attributes["engine"].connect() as connection:
    context.configure(connection=connection)
    with context.begin_transaction():
        context.run_migrations()
"""
NEXT_REVISION = """
from alembic import context, op
revision, down_revision = "orders", "{}"
def upgrade():
    op.execute("ALTER TABLE orders ADD COLUMN job_id bigint")
    assert not context.config.attributes["fails"]
"""


def test_under_alembic_a_later_failure_undoes_it_and_the_apps_tables_are_found(empty_url, tmp_path):
    page = (ROOT / "docs/guides/database.md").read_text()
    section = page.partition("## Migrating with Alembic")[2]
    recipe = re.search(r"```python\n(.*?)```", section, re.DOTALL)[1]
    (versions := tmp_path / "versions").mkdir()
    (tmp_path / "env.py").write_text(ENV)
    (versions / "a.py").write_text(recipe)
    (versions / "b.py").write_text(
        NEXT_REVISION.format(re.search(r'revision = "(\w+)"', recipe)[1])
    )
    engine = engine_for(empty_url, "psycopg2", sqlalchemy.create_engine)
    config = Config(attributes={"engine": engine, "fails": True})
    config.set_main_option("script_location", str(tmp_path))
    with (
        psycopg.connect(empty_url, autocommit=True) as own,
        Queue(empty_url, migrate=False) as queue,
    ):
        own.execute("CREATE TABLE orders ()")
        with pytest.raises(AssertionError):
            command.upgrade(config, "head")
        assert own.execute("SELECT to_regnamespace('towpath')").fetchone() == (None,)
        config.attributes["fails"] = False
        command.upgrade(config, "head")
        engine.dispose()
        assert own.execute("SELECT version_num FROM alembic_version").fetchall() == [("orders",)]
        assert works(queue)
