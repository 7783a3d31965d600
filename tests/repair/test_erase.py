"""Erasing a customer's jobs."""

import asyncio
import threading

import pytest

from towpath import Dedup, Fatal, InvalidInput, NewJob, Queue, Step, WrongStatus
from towpath.storage import selection
from towpath.testing import drain

from tests.support import ended, idle, reaches, until


def tables_with(sql, marker):
    tables = sql("SELECT tablename FROM pg_tables WHERE schemaname = 'towpath'")
    found = "SELECT FROM towpath.{} t WHERE strpos(t::text, %s) > 0 LIMIT 1"
    return {table for (table,) in tables if sql(found.format(table), marker)}


async def test_nothing_of_a_customer_is_left_and_no_hook_or_undo_starts(queue, sql):
    started = []
    for type in ("refund", "alert"):
        queue.register(type, lambda job: started.append(job.type) or job.payload)

    @queue.register("t", on_failure="alert")
    async def handler(job):
        name, does = job.payload
        await job.step(Step("charge", undo="refund"), str, name)
        await job.emit(name)
        await job.progress(name)
        await job.checkpoint(name)
        if does == "joins":
            await job.join("kids", [NewJob("t", [name, it]) for it in ("ends", "waits", "runs")])
        elif does == "dies":
            raise Fatal(name)
        elif does == "runs":
            running.append(job.id)
            await asyncio.Event().wait()
        elif does == "waits":
            await job.wait_for("never")
        return name

    running, added = [], {}
    for name in ("MARKER", "other"):
        for does in ("joins", "dies", "ends", "later"):
            added[name, does] = await queue.enqueue(
                "t",
                [name, does],
                headers={"customer": name, "trace": "1"},
                dedup=Dedup(f"{name}:{does}", "throttle", window=3600),
                delay=3600 if does == "later" else None,
            )
        await queue.send_event(added[name, "joins"].id, "note", name)
    await queue.start_worker(concurrency=8)
    await ended(queue, added["MARKER", "ends"])
    await ended(queue, await queue.rerun(added["MARKER", "ends"].id, "charge"))

    async def has_settled():
        stats = await queue.stats()
        return len(running) == 2 and (stats.pending, stats.processing, stats.completed) == (6, 2, 9)

    await until(has_settled)
    assert {"job", "journal", "output", "event", "run", "ended", "dedup"} <= tables_with(
        sql, "MARKER"
    )
    before = len(started)
    assert await queue.erase(headers={"customer": "MARKER"}) == 10
    assert tables_with(sql, "MARKER") == set()
    assert (await queue.count_jobs(), len(started), (await queue.stats()).dlq) == (9, before, 1)
    await queue.erase(headers={"customer": "other"})
    await idle(queue)


async def test_a_job_that_does_not_stop_is_reported_and_erased_by_the_next_call(url):
    go = threading.Event()
    async with Queue(url, database_timeout=1) as queue:
        queue.register("t", lambda job: go.wait())
        added = await queue.enqueue("t")
        await queue.start_worker()
        await reaches(queue, added.id, "processing")
        await until(lambda: all(run.has_begun for run in queue._core.worker._engine._context.held))
        try:
            with pytest.raises(WrongStatus, match=f"job {added.id} or another has not stopped"):
                await queue.erase(status="processing")
        finally:
            go.set()
        await ended(queue, added)
        assert await queue.erase(status="processing") == 1


async def test_a_large_family_goes_in_batches(queue):
    @queue.register("parent")
    async def parent(job):
        await job.join("kids", [NewJob("kid", queue="idle")] * 3000)

    await queue.enqueue("parent")
    await queue.start_worker(queues=["default"])
    await until(lambda: queue.count_jobs(type="kid"))
    assert await queue.erase(type="parent") == 3001
    assert (await queue.stats()).pending == 0


@pytest.mark.parametrize("only", [{}, {"headers": None}, {"headers": {}}, {"headers": {"a": 7}}])
async def test_a_filter_that_would_match_too_much_is_refused(queue, only):
    await queue.enqueue("t", headers={"a": "7"})
    with pytest.raises(InvalidInput):
        await queue.erase(**only)
    assert await queue.count_jobs(headers={"a": "7"}) == 1


async def test_a_parent_whose_child_goes_long_before_it_starts_no_undo(queue, monkeypatch):
    async def call(operation, *rest):
        reply = await real(operation, *rest)
        if operation.name == "erase_v1" and reply.done and not reply.left:
            await drain(queue, queues=["default"], raise_errors=False)
        return reply

    @queue.register("parent", on_failure="alert")
    async def parent(job):
        await job.step(Step("charge", undo="refund"), int)
        await job.join("kid", [NewJob("kid", queue="idle", headers=job.headers)])

    await queue.enqueue("parent", headers={"customer": "7"})
    await drain(queue, queues=["default"])
    real = queue._core.call
    monkeypatch.setitem(selection._BATCHES, "erase", 1)
    monkeypatch.setattr(queue._core, "call", call)
    assert await queue.erase(headers={"customer": "7"}) == 2


async def test_every_hook_of_a_job_that_died_twice_goes(queue):
    queue.register("t", lambda job: int("x"), on_failure="alert", max_attempts=1)
    queue.register("alert", lambda job: job.headers)
    added = await queue.enqueue("t", headers={"customer": "7"})
    await drain(queue, raise_errors=False)
    await queue.replay(added.id)
    await drain(queue, raise_errors=False)
    assert await queue.count_jobs(type="alert", headers={"customer": "7"}) == 2
    assert await queue.erase(type="t") == 3


async def test_a_job_does_not_erase_itself(queue):
    @queue.register("forget", max_attempts=1)
    async def forget(job):
        if job.payload == "parent":
            await job.join("kid", [NewJob("forget")])
        return await queue.erase(type="forget")

    await queue.enqueue("forget", delay=3600)
    await queue.start_worker()
    assert (await ended(queue, await queue.enqueue("forget"))).result == 1
    assert (
        "Nothing was erased"
        in (await ended(queue, await queue.enqueue("forget", "parent"))).last_error
    )


@pytest.mark.parametrize("role", ["hook", "rerun"])
async def test_a_job_that_erases_is_not_erased_as_a_relative(queue, role):
    done, broken = [], [role == "rerun"]

    @queue.register("forget", max_attempts=1)
    async def forget(job):
        if broken[0]:
            raise Fatal
        done.append(await queue.erase(headers={"customer": "7"}))

    queue.register("t", lambda job: int("x"), on_failure="forget", max_attempts=1)
    first = await queue.enqueue("t" if role == "hook" else "forget", headers={"customer": "7"})
    await queue.start_worker()
    if role == "rerun":
        await ended(queue, first)
        broken[0] = False
        await queue.rerun(first.id)
    await idle(queue)
    left = [(it.type, it.status) for it in await queue.get_jobs()]
    assert (done, left) == ([1], [("forget", "completed")])


async def test_a_stuck_erase_does_not_fail_another_customers(url):
    go, begun = threading.Event(), threading.Event()
    async with Queue(url, database_timeout=2) as queue:
        queue.register("kid", lambda job: begun.set() or go.wait())

        @queue.register("t")
        async def t(job):
            await job.join("kids", [NewJob("kid")])

        await queue.enqueue("t", headers={"customer": "7"})
        await queue.enqueue("t", headers={"customer": "8"}, delay=3600)
        await queue.start_worker()
        await until(begun.is_set)
        try:
            with pytest.raises(WrongStatus):
                await queue.erase(headers={"customer": "7"})
            assert await queue.erase(headers={"customer": "8"}) == 1
        finally:
            go.set()
            await queue.stop_worker()
