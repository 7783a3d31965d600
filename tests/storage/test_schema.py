import re
import socket
import uuid

import psycopg
import pytest
from psycopg.conninfo import make_conninfo

from towpath import (
    ConfigurationError,
    DatabaseUnavailable,
    NewJob,
    Ordering,
    Queue,
    SchemaError,
)
from towpath.storage.schema import script as schema

from tests.support import PATIENCE, ROOT


def works(queue):
    queue.register("t", lambda job: job.payload)
    added = queue.sync.enqueue_many(NewJob("t", n, ordering=Ordering("k", 2)) for n in range(20))
    queue.sync.run_worker(concurrency=4, burst=True)
    return [queue.sync.get_job(each.id).result for each in added] == list(range(20))


def test_first_use_installs_the_schema_apart_from_the_callers_transaction(empty_url):
    with Queue(empty_url) as queue, psycopg.connect(empty_url) as connection:
        queue.sync.enqueue("t", connection=connection)
        connection.rollback()
        assert queue.sync.stats().pending == 0
        assert queue.sync.migrate() is False


def test_without_migration_the_error_says_how_to_get_the_schema(empty_url):
    with Queue(empty_url, migrate=False) as queue:
        with pytest.raises(SchemaError, match="towpath migrate"):
            queue.sync.enqueue("t")
        with psycopg.connect(empty_url) as own, pytest.raises(SchemaError, match="towpath migrate"):
            queue.sync.enqueue("t", connection=own)
        assert queue.sync.migrate() is True
        assert works(queue)


def test_processes_that_migrate_at_once_apply_it_once(empty_url, processes):
    program = "import sys, towpath; print(towpath.Queue(sys.argv[1]).sync.migrate())"
    started = [processes.start("-c", program, empty_url) for _ in range(4)]
    assert [process.wait(PATIENCE) for process in started] == [0] * 4
    assert sorted(process.output().strip() for process in started) == ["False"] * 3 + ["True"]


def test_the_printed_script_installs_the_same_schema(empty_url):
    with psycopg.connect(empty_url, autocommit=True) as connection:
        connection.execute(schema.script("My-Jobs").encode())
    with Queue(empty_url, schema="My-Jobs") as queue:
        assert queue.sync.migrate() is False
        assert works(queue)


def test_schemas_are_separate_queues(url):
    with Queue(url) as one, Queue(url, schema="other") as other:
        one.sync.enqueue("t")
        assert (one.sync.stats().pending, other.sync.stats().pending) == (1, 0)


def test_changed_functions_are_replaced_under_stored_jobs_and_users_views(queue, sql, url):
    added = queue.sync.enqueue("kept", {"a": 1})
    sql("CREATE VIEW mine AS SELECT * FROM towpath.jobs")
    sql("UPDATE towpath.schema_version SET checksum = 'older'; DROP FUNCTION towpath._get_job")
    with Queue(url) as upgraded:
        assert upgraded.sync.get_job(added.id).payload == {"a": 1}
    assert sql("SELECT id FROM mine") == [(added.id,)]


def test_a_newer_schema_is_used_if_it_allows_and_else_refused_clearly(url, sql):
    sql("UPDATE towpath.schema_version SET version = 99, checksum = 'newer'")
    with Queue(url) as queue:
        assert queue.sync.migrate() is False
    sql("UPDATE towpath.schema_version SET oldest_reader = 98")
    with Queue(url) as queue, pytest.raises(SchemaError, match=r"version 99, too new.*Upgrade"):
        queue.sync.stats()
    sql("UPDATE towpath.schema_version SET oldest_reader = 1")


def test_a_schema_that_holds_other_things_is_left_alone(url, sql):
    sql("CREATE TABLE public.schema_version (version text)")
    with Queue(url, schema="public") as queue, pytest.raises(SchemaError, match="not empty"):
        queue.sync.stats()


def test_a_role_that_owns_only_its_schema_is_enough(empty_url):
    role = f"towpath_test_{uuid.uuid4().hex}"
    with psycopg.connect(empty_url, autocommit=True) as admin:
        admin.execute(
            f"CREATE ROLE {role} LOGIN PASSWORD 'p'; CREATE SCHEMA jobs AUTHORIZATION {role}"
        )
        url = make_conninfo(empty_url, user=role, password="p")
        try:
            with Queue(url, schema="jobs") as queue:
                assert works(queue)
            with Queue(url) as queue, pytest.raises(ConfigurationError, match="lacks a right"):
                queue.sync.stats()
        finally:
            admin.execute(f"DROP OWNED BY {role}; DROP ROLE {role}")


@pytest.mark.parametrize(
    "setting",
    [
        "default_transaction_isolation = 'repeatable read'",
        "default_transaction_isolation = 'serializable'",
        "DateStyle = 'SQL, DMY'",
        "TimeZone = 'Asia/Kathmandu'",
        "search_path = ''",
    ],
)
def test_the_databases_defaults_change_nothing(empty_url, setting):
    with psycopg.connect(empty_url, autocommit=True) as admin:
        admin.execute(f"ALTER DATABASE {admin.info.dbname} SET {setting}")
    with Queue(empty_url) as queue:
        assert works(queue)
        with psycopg.connect(empty_url, autocommit=True) as connection:
            connection.execute("""
                CREATE OR REPLACE FUNCTION towpath._check() RETURNS text[]
                LANGUAGE sql AS $$ SELECT ARRAY[current_setting('transaction_isolation')] $$
            """)
        assert queue.sync.check() == ["read committed"]


def test_an_unreachable_server_is_named_and_its_password_is_not():
    with socket.socket() as reserved:  # bound, and not listening
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
        queue = Queue(f"postgres://app:hunter2@127.0.0.1:{port}/shop")
        for call in (lambda: queue.sync.enqueue("t"), queue.sync.start_worker):
            with pytest.raises(DatabaseUnavailable, match=f"port={port}.*is running") as raised:
                call()
            assert "hunter2" not in str(raised.value)
            assert raised.value.__context__ is None or raised.value.__suppress_context__
        queue.sync.close()


def test_a_missing_database_is_a_mistake_not_an_outage(server_url):
    with (
        Queue(make_conninfo(server_url, dbname="no_such_database")) as queue,
        pytest.raises(ConfigurationError, match="does not exist"),
    ):
        queue.sync.stats()


def test_configure_names_the_database_before_first_use_and_not_after(url, empty_url):
    with Queue() as queue:
        queue.configure(url)
        assert works(queue)
        queue.configure(url)
        with pytest.raises(ConfigurationError, match="before its first use"):
            queue.configure(empty_url)


def test_todays_code_calls_each_entry_point():
    source = "".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    called = set(re.findall(r"\b[a-z_]+_v\d+\b", source)) - {"_v1"}
    called |= {"run_now_v1", "replay_v1", "purge_v1"}  # named by their action
    assert called == schema.entry_points().keys()


def test_the_client_reads_each_entry_points_types_as_the_server_does(sql):
    for name, types in schema.entry_points().items():
        assert sql(
            "SELECT to_regprocedure(%s) IS NOT NULL", f"towpath._{name}({', '.join(types)})"
        ) == [(True,)], name
