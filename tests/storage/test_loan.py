"""A lone caller enqueues on a connection that is lent to it. Nothing else changes."""

import asyncio
import threading

import psycopg
import pytest
import uvloop

from towpath import DatabaseUnavailable, InvalidInput, Ordering, Queue
from towpath.api.core import core_of

from tests.support import BACKENDS, until, until_sync


def has_loan(queue):
    loan = core_of(queue)._opened().enqueues._loan
    return loan is not None and loan._connection is not None


def lend(queue):
    queue.sync.enqueue("first")
    until_sync(lambda: has_loan(queue))


def stored(sql):
    return [type for (type,) in sql("SELECT type FROM towpath.jobs ORDER BY id")]


@pytest.fixture
def lent(url):
    with Queue(url, pool_size=1) as queue:
        lend(queue)
        yield queue


@pytest.fixture
def blocker(url):
    """Keeps an enqueue waiting until it commits."""
    with psycopg.connect(url) as connection:
        connection.execute("LOCK towpath.job")
        yield connection


@pytest.mark.parametrize("run", [None, asyncio.run, uvloop.run])
def test_it_needs_no_other_thread(lent, sql, run, monkeypatch):
    monkeypatch.setattr("towpath.storage.transport.loan._PATIENCE", 30)
    held, released = threading.Event(), threading.Event()
    core_of(lent).database.reactor.soon(lambda: (held.set(), released.wait(60)))
    held.wait()
    try:
        added = run(lent.enqueue("second")) if run else lent.sync.enqueue("second")
    finally:
        released.set()
    assert lent.sync.get_job(added.id).type == "second"


def test_other_calls_use_the_same_connection(url, sql):
    with Queue(url) as queue:
        for _ in range(3):
            lend(queue)
            queue.sync.stats()
        assert sql(f"SELECT count(*) {BACKENDS}") == [(1,)]
        lend(queue)
    until_sync(lambda: sql(f"SELECT count(*) {BACKENDS}") == [(0,)])


def test_a_connection_that_died_while_idle_is_not_used(lent, sql):
    assert sql(f"SELECT pg_terminate_backend(pid, 30000) {BACKENDS}") == [(True,)]
    lent.sync.enqueue("second")
    assert stored(sql) == ["first", "second"]


async def test_calls_that_overlap_keep_their_order(url, sql):
    async with Queue(url) as queue:
        lend(queue)
        await asyncio.gather(*(queue.enqueue(str(n), ordering=Ordering("k")) for n in range(50)))
    assert stored(sql) == ["first", *map(str, range(50))]


async def test_a_blocked_loop_does_not_keep_the_connection(lent, sql):
    second = asyncio.create_task(lent.enqueue("second"))
    await asyncio.sleep(0)  # it is sent, and this loop will not read the reply for now
    third = lent.sync.enqueue("third")
    assert (await second).id < third.id
    assert stored(sql) == ["first", "second", "third"]


async def test_a_slow_call_is_sent_once_even_if_its_caller_is_cancelled(lent, blocker, sql):
    for name in ("cancelled", "awaited"):
        call = asyncio.create_task(lent.enqueue(name))
        await until(lambda: sql(f"SELECT 1 {BACKENDS} AND wait_event_type = 'Lock'"))
        if name == "cancelled":
            call.cancel()
    blocker.commit()
    await call
    assert stored(sql) == ["first", "cancelled", "awaited"]


def test_the_deadline_holds(url, sql):
    with Queue(url, database_timeout=1) as queue, psycopg.connect(url) as blocker:
        lend(queue)
        blocker.execute("LOCK towpath.job")
        with pytest.raises(DatabaseUnavailable):
            queue.sync.enqueue("second")
    assert stored(sql) == ["first"]


@pytest.mark.parametrize("ending", ["close", "terminate"])
async def test_a_call_that_is_cut_off_says_so(lent, blocker, sql, ending):
    call = asyncio.create_task(lent.enqueue("second"))
    await asyncio.sleep(0)
    if ending == "close":
        lent.sync.close()
    else:
        sql(f"SELECT pg_terminate_backend(pid, 30000) {BACKENDS}")
    with pytest.raises(DatabaseUnavailable):
        await call


def test_a_refusal_reaches_its_caller(lent, sql):
    lent.sync.set_queue("strict", require_ordering=True)
    lend(lent)
    with pytest.raises(InvalidInput, match="requires an ordering"):
        lent.sync.enqueue("second", queue="strict")
    lent.sync.enqueue("third")
    assert stored(sql) == ["first", "first", "third"]


def test_each_of_many_threads_gets_its_own_reply(lent, sql):
    def work(name):
        for n in range(100):
            ids[f"{name}-{n}"] = lent.sync.enqueue(f"{name}-{n}").id
            if n % 7 == 0:
                lent.sync.stats()

    ids = {}
    threads = [threading.Thread(target=work, args=(name,)) for name in "abc"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(ids) == 300
    assert ids == dict(sql("SELECT type, id FROM towpath.jobs WHERE type <> 'first'"))
