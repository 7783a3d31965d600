"""Past one primary: two servers in one program, and what is refused on Citus."""

import psycopg
import pytest

from towpath import Dedup, Queue, SchemaError, current_job
from towpath.embedded import throwaway

from tests.support import PATIENCE


async def test_two_queues_on_two_servers_work_in_one_program(queue):
    with throwaway({"fsync": "off"}) as other_url:
        async with Queue(other_url) as other:

            @other.task(name="report")
            async def there(order: int) -> str:
                return f"report {order}, as job {current_job().id}"

            @queue.task(name="report")
            async def here(order: int) -> int:
                async def hand_over() -> int:
                    once = Dedup(f"order:{order}", "retained")
                    return (await there.using(dedup=once).enqueue(order)).id

                return await current_job().step("hand over", hand_over)

            await queue.start_worker(concurrency=4)
            await other.start_worker(concurrency=4)
            firsts = await queue.enqueue_many(here.job(n % 10) for n in range(20))
            for n, first in enumerate(firsts):
                id = (await queue.wait(first.id, timeout=PATIENCE)).result
                second = await other.wait(id, timeout=PATIENCE)
                assert second.result == f"report {n % 10}, as job {id}"
            assert ((await queue.stats()).completed, (await other.stats()).completed) == (20, 10)

    # The other server has gone.
    assert (await queue.get_job(firsts[0].id)).status == "completed"


# Citus is not installed, so these are the columns that towpath reads of its two catalogs.
CATALOGS = """
CREATE TABLE pg_dist_partition (logicalrelid regclass);
CREATE TABLE pg_dist_schema (schemaid oid);
ALTER TABLE pg_dist_partition SET SCHEMA pg_catalog;
ALTER TABLE pg_dist_schema SET SCHEMA pg_catalog;
CREATE TABLE orders ();
INSERT INTO pg_dist_partition VALUES ('orders');
INSERT INTO pg_dist_schema VALUES ('public'::regnamespace);
"""
REFUSED = 'Citus distributes the schema "towpath"'


@pytest.fixture
def citus(empty_url):
    with psycopg.connect(empty_url, autocommit=True) as connection:
        connection.execute(CATALOGS)
        yield connection


@pytest.mark.parametrize(
    "distributing",
    [
        "CREATE SCHEMA towpath; INSERT INTO pg_dist_schema VALUES ('towpath'::regnamespace)",
        "SET citus.enable_schema_based_sharding = 'on'",
    ],
)
def test_nothing_is_installed_in_a_distributed_schema(citus, empty_url, distributing):
    citus.execute(distributing)
    with Queue(empty_url) as queue, pytest.raises(SchemaError, match=REFUSED):
        queue.sync.migrate(connection=citus)
    assert citus.execute("SELECT to_regclass('towpath.job')").fetchone() == (None,)


@pytest.mark.parametrize("call", ["migrate", "doctor"])
def test_only_its_own_tables_must_be_ordinary_ones(citus, empty_url, call):
    with Queue(empty_url) as queue:
        assert queue.sync.migrate()
        assert queue.sync.doctor() == []
    citus.execute("INSERT INTO pg_dist_partition VALUES ('towpath.job')")
    with Queue(empty_url, migrate=False) as queue, pytest.raises(SchemaError, match=REFUSED):
        getattr(queue.sync, call)()
