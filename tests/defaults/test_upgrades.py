"""Upgrades, restores and copies of the database, with processes connected."""

import asyncio
import uuid

import psycopg
import pytest
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from towpath import Ordering, Queue, Quota, QuotaExhausted, Rate, SchemaError

from tests.promises.test_upgrade import restore
from tests.support import PATIENCE, ended, reaches, until, until_sync

ALIVE = "UPDATE towpath.worker SET heartbeat_at = now(), stopped_at = NULL, lease = 3600"


def run(url, statement):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.description and cursor.fetchall()


def version(url):
    return run(url, "SELECT version FROM towpath.schema_version")[0][0]


@pytest.mark.parametrize("stored", [1, 2])
def test_first_use_upgrades_only_once_the_older_workers_have_gone(empty_url, stored):
    restore(empty_url, stored)
    run(empty_url, ALIVE)
    with Queue(empty_url) as queue:
        with pytest.raises(SchemaError, match="towpath migrate"):
            queue.sync.enqueue("t")
        assert version(empty_url) == stored
        run(empty_url, "UPDATE towpath.worker SET stopped_at = now()")
        assert queue.sync.enqueue("t").created


def test_nor_beside_a_producer_that_it_would_stop_unless_it_is_told_to(empty_url):
    restore(empty_url, 1)
    run(empty_url, "UPDATE towpath.worker SET stopped_at = now()")
    with psycopg.connect(empty_url, autocommit=True) as old, Queue(empty_url) as queue:
        with pytest.raises(psycopg.errors.UndefinedFunction):
            old.execute('CALL "towpath"._whatever_it_called_last()')
        with pytest.raises(SchemaError, match="towpath migrate"):
            queue.sync.stats()
        assert queue.sync.migrate()


@pytest.fixture
def role(empty_url):
    """Makes a role that lasts as long as the test."""
    made = []

    def make():
        made.append(name := f"test_{uuid.uuid4().hex}")
        run(empty_url, f"CREATE ROLE {name} LOGIN")
        return name

    yield make
    run(empty_url, f"DROP OWNED BY {', '.join(made)} CASCADE; DROP ROLE {', '.join(made)}")


@pytest.mark.parametrize("way", ["by itself", "in a transaction"])
async def test_a_migration_runs_as_the_owner_and_keeps_grants(empty_url, role, way):
    owner, worker, reader = role(), role(), role()
    name = conninfo_to_dict(empty_url)["dbname"]
    run(empty_url, f"GRANT CREATE ON DATABASE {name} TO {owner}")
    restore(make_conninfo(empty_url, options=f"-c role={owner}"), 2)
    run(
        empty_url,
        f"""
        GRANT USAGE ON SCHEMA towpath TO {worker}, {reader};
        REVOKE ALL ON ALL ROUTINES IN SCHEMA towpath FROM PUBLIC;
        GRANT ALL ON ALL TABLES IN SCHEMA towpath TO {worker};
        GRANT ALL ON ALL SEQUENCES IN SCHEMA towpath TO {worker};
        GRANT ALL ON ALL ROUTINES IN SCHEMA towpath TO {worker};
        GRANT SELECT ON towpath.schema_version, towpath.worker TO {reader}""",
    )
    async with Queue(make_conninfo(empty_url, user=reader)) as stranger:
        with pytest.raises(SchemaError, match=f'belongs to the role "{owner}"'):
            await stranger.migrate()
    async with Queue(empty_url) as admin:
        if way == "by itself":
            assert await admin.migrate()
        else:
            async with await psycopg.AsyncConnection.connect(empty_url) as connection:
                assert await admin.migrate(connection=connection)
                assert await (await connection.execute("SHOW role")).fetchone() == ("none",)

    inside = "'towpath'::regnamespace"
    owners = f"""SELECT relowner::regrole::text FROM pg_class WHERE relnamespace = {inside}
                 UNION SELECT proowner::regrole::text FROM pg_proc WHERE pronamespace = {inside}"""
    assert run(empty_url, owners) == [(owner,)]
    leaks = f"""SELECT proname::text FROM pg_proc WHERE pronamespace = {inside}
                AND has_function_privilege('{reader}', oid, 'EXECUTE')
                UNION SELECT 'pledge'
                WHERE has_table_privilege('{reader}', 'towpath.pledge', 'SELECT')"""
    assert run(empty_url, leaks) == []
    url = make_conninfo(empty_url, user=worker)
    async with Queue(url, migrate=False) as queue:

        @queue.register("new")
        def handler(job):
            with psycopg.connect(url) as connection:
                job.sync.checkpoint(1, connection=connection)

        added = await queue.enqueue("new", queue="own")
        await queue.start_worker(queues=["own"])
        assert (await ended(queue, added)).cursor == 1


WORKER = """
import asyncio
from towpath import Queue
queue = Queue()

@queue.register("t")
async def handler(job):
    await asyncio.Event().wait()
"""


@pytest.mark.parametrize("command", ["worker", "scheduler"])
async def test_a_process_stops_at_a_schema_that_is_too_new(
    queue, url, sql, processes, tmp_path, command
):
    (tmp_path / "app.py").write_text(WORKER)
    process = processes.start(
        *("-m", "towpath", command, "app:queue", "--recovery-interval", "0.1"),
        cwd=tmp_path,
        env={"TOWPATH_DATABASE_URL": url},
    )
    await until(lambda: "is running" in process.output())
    added = await queue.enqueue("t")
    if command == "worker":
        await reaches(queue, added.id, "processing")
    # As a release that has dropped this one's entry points.
    sql("""
        UPDATE towpath.schema_version SET version = 99;
        DROP PROCEDURE towpath._call_exchange_v2, towpath._call_recover_v1, towpath._call_enqueue_v2
    """)
    assert await asyncio.to_thread(process.wait, PATIENCE) == 1
    assert process.output().count("too new for this release") == 1
    assert "Traceback" not in process.output()
    with pytest.raises(SchemaError, match="too new"):
        await queue.enqueue("t")
    [(status,)] = sql("SELECT status FROM towpath.jobs")
    assert status == ("processing" if command == "worker" else "pending")  # until it is recovered


async def test_a_process_that_has_seen_the_schema_waits_for_all_of_it(queue, sql, caplog):
    queue.register("t", lambda job: "done")
    await queue.start_worker(polling_interval=0.05)
    cut = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity"
    cut += " WHERE datname = current_database() AND application_name = 'towpath'"
    sql(f"ALTER SCHEMA towpath RENAME TO dumped; {cut}")
    await until(lambda: "will be tried again" in caplog.text)
    for _ in range(2):
        with pytest.raises(SchemaError):
            await queue.stats()
    assert sql("SELECT to_regnamespace('towpath')") == [(None,)]

    # As pg_restore leaves it once the rows are in.
    sql("ALTER TABLE dumped.ended DROP CONSTRAINT ended_pkey")
    sql(f"ALTER SCHEMA dumped RENAME TO towpath; {cut}")
    with pytest.raises(SchemaError, match="until pg_restore has finished"):
        await queue.stats()
    sql("ALTER TABLE towpath.ended ADD PRIMARY KEY (id)")
    assert (await ended(queue, await queue.enqueue("t"))).result == "done"


def test_a_run_from_before_a_restore_cannot_end_the_job_that_now_has_its_id(sessions):
    worker, *_ = sessions
    [(tick,)] = worker.sql("SELECT nextval('towpath.tick')")
    stale, repeats = {}, 0
    for _ in range(10):
        worker.sql(
            "DELETE FROM towpath.job; DELETE FROM towpath.running; DELETE FROM towpath.tally"
        )
        worker.sql("SELECT setval('towpath.tick', %s)", tick)
        [job] = worker.add(1)
        assert worker.claim() == [job]
        stale.setdefault("outcome", worker.outcome(job))
        assert stale["outcome"].id == job
        repeats += stale["outcome"].token == worker.fences[job].token
    assert repeats <= 2  # the first, and by a chance of one in 7,000 another


def test_floors_from_another_copy_of_the_database_are_void(clone, template):
    with clone(template) as (name, url):
        run(url, "INSERT INTO towpath.epoch DEFAULT VALUES")
        with clone(name) as (_, copy):
            inside = (make_conninfo(each, options="-c search_path=towpath") for each in (url, copy))
            [(one,)], [(other,)] = (run(each, "SELECT _epoch()") for each in inside)
    assert one != other


@pytest.mark.parametrize("first", ["SQL", "a queue", "a queue, with no job left"])
def test_sequences_that_a_copy_has_left_behind_are_mended(url, sql, first):
    quota = Quota("q", requests=Rate(2, 3600))
    sql("SELECT setval('towpath.tick', 5000)")
    with Queue(url) as queue:
        with queue.sync.spend(quota, requests=1):
            pass
        if "no job" not in first:
            queue.sync.enqueue("t", ordering=Ordering("a"))
    sql("ALTER SEQUENCE towpath.tick RESTART")
    if first == "SQL":
        assert sql("SELECT towpath.enqueue('t', lane => 'a')")[0][0] > 5000
    with Queue(url) as queue:
        assert queue.sync.enqueue("t").id > 5000
        with queue.sync.spend(quota, requests=1):
            pass
        with pytest.raises(QuotaExhausted), queue.sync.spend(quota, requests=1):
            pass


def test_a_role_with_no_right_commits_what_a_definer_has_done_for_it(empty_url, role):
    clerk = role()
    with Queue(empty_url) as queue:
        waiting = queue.sync.enqueue("t")
        run(
            empty_url,
            f"""CREATE FUNCTION public.place_order() RETURNS void
                SECURITY DEFINER LANGUAGE sql AS $$
                    SELECT towpath.enqueue('t'), towpath.send_event({waiting.id}, 'go'),
                           towpath._cancel_at_commit_v1({waiting.id})
                $$""",
        )
        run(make_conninfo(empty_url, user=clerk), "SELECT public.place_order()")
        until_sync(lambda: queue.sync.get_job(waiting.id).status == "cancelled")
        assert queue.sync.stats().pending == 1
