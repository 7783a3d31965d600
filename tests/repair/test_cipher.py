"""With a cipher, nothing of the application's is stored in clear."""

import asyncio
import logging
import shutil
import subprocess
import sys
from pathlib import Path

import psycopg
import pytest
from cryptography.fernet import Fernet, MultiFernet

from towpath import (
    ConfigurationError,
    DatabaseUnavailable,
    Dedup,
    Fatal,
    InvalidInput,
    NewJob,
    Queue,
    Step,
    current_batch,
)
from towpath.handler import output
from towpath.testing import drain, eager

from tests.repair import app
from tests.repair.test_output import clean, followed
from tests.support import ended, idle, outcomes, until

MARKER = "M4RKER"
OLD, NEW = Fernet(Fernet.generate_key()), Fernet(Fernet.generate_key())


def dump_of(url, sql):
    [(folder,)] = sql("SELECT setting FROM pg_config WHERE name = 'BINDIR'")
    program = shutil.which("pg_dump", path=folder) or shutil.which("pg_dump")
    return subprocess.run([program, url], capture_output=True, text=True, check=True).stdout


async def take_every_road(queue, url, executor=None):
    """Returns the job that has taken most of them, and one that has died."""
    queue.register("all", app.every_road, executor=executor)
    queue.register("dies", app.dies, executor=executor, max_attempts=1)
    queue.register("echo", lambda job: job.payload)
    document = {"text": MARKER, "url": url}
    added = await queue.enqueue("all", document)
    dead = await queue.enqueue("dies", MARKER, on_failure="echo")
    await queue.enqueue_many([NewJob("echo", MARKER, after=dead.id), NewJob("echo", MARKER * 9999)])
    async with await psycopg.AsyncConnection.connect(url) as connection:
        await queue.enqueue("echo", MARKER, connection=connection)
        await queue.send_event(added.id, "go", MARKER, connection=connection)
    for _ in range(2):
        await queue.enqueue("echo", MARKER, dedup=Dedup("k", "debounce", window=0.01))
    await queue.update((await queue.enqueue("echo", 1)).id, payload=MARKER)
    await queue.schedule("tick", NewJob("echo", MARKER), every=3600)
    await queue.run_schedule("tick")
    await queue.start_worker(concurrency=4)
    await idle(queue)
    await queue.stop_worker()
    return added, dead


async def check_readable(queue, added, dead):
    job = await queue.get_job(added.id)
    assert (job.status, job.cursor, job.progress) == ("completed", [MARKER, 3], MARKER)
    assert job.result == [MARKER] * 6
    assert clean(await followed(queue, added.id)) == [MARKER] * 2
    steps = {it.name: it.value or it.error for it in await queue.get_steps(added.id)}
    assert (steps["plain"], steps["go"], steps["fails"]) == (MARKER, MARKER, f"OSError: {MARKER}")
    [run] = await queue.history(dead.id)
    assert (run.error, run.traceback.count(MARKER) > 1) == (f"OSError: {MARKER}", True)
    assert await queue.count_jobs(error="OSError") == 1


@pytest.fixture(autouse=True)
def logging_to_a_stream():
    logging.getLogger("app").addHandler(handler := logging.StreamHandler(sys.stderr))
    yield
    logging.getLogger("app").removeHandler(handler)


@pytest.mark.parametrize("executor", [None, "process"])
async def test_no_road_leaves_clear_text_in_a_dump_or_in_the_servers_log(url, sql, executor):
    [(name, data)] = sql("SELECT current_database(), current_setting('data_directory')")
    log = next(filter(Path.exists, (up / "server.log" for up in Path(data, "x").parents)))
    start = log.stat().st_size
    sql(f"ALTER DATABASE {name} SET log_statement = 'all'")
    async with Queue(url, cipher=OLD, retry=0) as queue:
        await check_readable(queue, *await take_every_road(queue, url, executor))
    assert MARKER not in dump_of(url, sql)
    logged = log.read_bytes()[start:]
    assert b"_call_record_v1" in logged
    assert MARKER.encode() not in logged


@pytest.mark.parametrize("first", [OLD, None], ids=["an old key", "no cipher"])
async def test_after_a_reseal_only_the_new_key_is_needed(url, sql, first):
    async with Queue(url, cipher=first, retry=0) as queue:
        jobs = await take_every_road(queue, url)
        await queue.enqueue_many([NewJob("echo", MARKER, delay=3600)] * 1200)
    async with Queue(url, cipher=NEW) as queue:
        assert bool((await queue.reseal()).unopened) == bool(first)
    async with Queue(url, cipher=MultiFernet([NEW, OLD])) as queue:
        assert (await queue.reseal()).unopened == 0
    async with Queue(url, cipher=NEW) as queue:
        assert (await queue.reseal()).unopened == 0
        await check_readable(queue, *jobs)
        tick = await queue.run_schedule("tick")
        assert (await queue.get_job(tick.id)).payload == MARKER
    assert MARKER not in dump_of(url, sql)


@pytest.mark.parametrize("what", ["payload", "event", "result"])
async def test_a_worker_leaves_what_it_cannot_open_for_one_that_can(url, what):
    async def handler(job):
        joined = await job.join("kid", [NewJob("kid", queue="kids")])
        return [job.payload, await job.wait_for("go"), [it async for it in joined.results()]]

    async with Queue(url, cipher=OLD) as old, Queue(url, cipher=MultiFernet([NEW, OLD])) as new:
        for queue in (old, new):
            queue.register("t", handler)
            queue.register("kid", lambda job: 3)
        added = await (new if what == "payload" else old).enqueue(
            "t", 1, max_attempts=1, on_crash="dlq"
        )
        await (new if what == "event" else old).send_event(added.id, "go", 2)
        await new.start_worker(queues=["kids"] if what == "result" else ["none"])
        await old.start_worker(queues=["default"] if what == "result" else None)

        async def is_left():
            return "released" in await outcomes(old, added)

        await until(is_left)
        await new.stop_worker()
        await new.start_worker()
        await old.stop_worker()
        assert (await ended(new, added)).result == [1, 2, [3]]


async def test_a_process_with_no_cipher_reads_sealed_and_may_not_write(url, queue, sql):
    async with Queue(url, cipher=OLD, retry=0) as sealing:
        added, dead = await take_every_road(sealing, url)
        waiting = await sealing.enqueue("echo", delay=3600)
        for only in ({"search": "x"}, {"payload": {"a": 1}}, {"error": "OSError: x"}):
            for listing in (sealing.get_jobs, sealing.get_dlq, sealing.erase):
                with pytest.raises(InvalidInput, match="sealed"):
                    await listing(**only)
        [(clear,)] = sql("SELECT towpath.enqueue('echo', '7')")
        await drain(sealing)
        assert (await sealing.get_job(clear)).result == 7

    job = await queue.get_job(added.id)
    assert {job.payload, job.result, job.cursor, job.progress} == {"sealed"}
    assert (await queue.get_job(dead.id)).last_error == "OSError: sealed"
    assert {it.value or it.error for it in await queue.get_steps(added.id)} == {"sealed", None}
    assert clean(await followed(queue, added.id)) == ["sealed"] * 2
    for write in (
        lambda: queue.enqueue("echo", 1),
        lambda: queue.send_event(waiting.id, "go", 1),
        lambda: queue.update(waiting.id, payload=1),
        lambda: queue.schedule("s", NewJob("echo"), every=60),
        queue.start_worker,
    ):
        with pytest.raises(ConfigurationError, match="has no cipher"):
            await write()
    await queue.update(waiting.id, priority=1)
    assert await queue.cancel(waiting.id)


async def test_no_value_passes_for_a_sealed_one(queue):
    queue.register("echo", lambda job: job.payload)
    for value in ("sealed", "sealed:abc", '"\\u0073ealed:abc"', ['"\\u0073ealed"']):
        added = await queue.enqueue("echo", value)
        await drain(queue)
        assert (await queue.get_job(added.id)).result == value


async def test_an_error_of_the_ciphers_is_an_outage(url):
    class Flaky:
        failures, decrypt = 1, OLD.decrypt

        def encrypt(self, data):
            self.failures -= 1
            if self.failures >= 0:
                raise OSError(data)
            return OLD.encrypt(data)

    async with Queue(url, cipher=(cipher := Flaky())) as queue:

        @queue.register("t", max_attempts=1)
        async def handler(job):
            cipher.failures = 2
            value = await job.step("a", str, MARKER)
            cipher.failures = 1
            return value

        with pytest.raises(DatabaseUnavailable, match=r"the cipher raised OSError\.$"):
            await queue.enqueue("t", MARKER)
        added = await queue.enqueue("t")
        await queue.start_worker()
        assert (await ended(queue, added)).result == MARKER


async def test_a_checkpoint_at_the_same_cursor_renews_no_attempts(url):
    async with Queue(url, cipher=OLD, retry=0) as queue:

        @queue.register("t")
        async def handler(job):
            for page in (1, 2):
                await job.checkpoint(page)
            await asyncio.sleep(0)
            raise KeyError

        added = await queue.enqueue("t")
        await queue.start_worker()
        assert (await ended(queue, added)).status == "dlq"
        assert len(await queue.history(added.id)) == 3


def test_a_key_in_place_of_a_cipher_is_refused_and_not_shown():
    with pytest.raises(InvalidInput, match=r"as Fernet\(key\) does\.$"):
        Queue(cipher=b"secret")


async def test_a_run_that_outlasts_a_reseal_writes_no_old_key_back(url):
    async def handler(job):
        if job.runs:
            assert (await rotated.reseal()).unopened == 0
        await job.checkpoint({"page": 5})
        raise KeyError

    async with Queue(url, cipher=OLD) as old, Queue(url, cipher=MultiFernet([NEW, OLD])) as rotated:
        added = await old.enqueue("t", max_attempts=2)
        for queue in (old, rotated):
            queue.register("t", handler)
            await queue.run_now(added.id)
            await drain(queue, raise_errors=False)
    async with Queue(url, cipher=NEW) as new:
        job = await new.get_job(added.id)
    assert (job.status, job.last_error[:8], job.cursor) == ("dlq", "KeyError", {"page": 5})


async def test_limits_count_clear_bytes_and_towpaths_own_errors_can_be_filtered(url, monkeypatch):
    monkeypatch.setattr(output, "MOST_BYTES", 20)
    async with Queue(url, cipher=OLD) as queue:
        queue.register("t", app.async_stream)
        queue.register("dies", lambda job: int("x"), max_attempts=1)
        added, dead = await queue.enqueue("t"), await queue.enqueue("dies")
        later = await queue.enqueue("t", after=dead.id)
        await drain(queue, queues=["default"], raise_errors=False)
        await queue.send_event(added.id, "go")
        await drain(queue, raise_errors=False)
        assert (await queue.get_job(added.id)).status == "completed"
        assert await queue.count_jobs(error=(await queue.get_job(later.id)).last_error) == 1


async def test_batch_tasks_and_eager_mode_are_sealed_too(url, sql):
    async with Queue(url, cipher=NEW) as queue:

        @queue.batch_task(name="shout", size=2)
        async def shout(words: list[str]) -> list[str]:
            for job in current_batch().jobs:
                await job.emit(job.payload)
            return [word.upper() for word in words]

        @queue.register("order")
        async def order(job):
            await job.step(Step("charge", undo=shout), lambda: f"{MARKER} refund")
            raise Fatal(MARKER)

        added = await queue.enqueue_many(shout.job(f"{MARKER} {word}") for word in "ab")
        with eager(queue, raise_errors=False):
            await queue.enqueue("order")
        results = {job.result for job in await queue.get_jobs(type="shout")}
        assert results == {f"{MARKER} {word}" for word in ("A", "B", "REFUND")}
        assert clean(await followed(queue, added[1].id)) == [f"{MARKER} b"]
    assert MARKER not in dump_of(url, sql)


@pytest.mark.parametrize("how", ["retry", "wake"])
async def test_same_cursor_twice_in_a_run(url, how):
    async with Queue(url, retry=0, cipher=NEW) as queue:

        @queue.register("t")
        async def handler(job):
            if job.cursor is None:
                await job.checkpoint(1)
            await job.emit("a")
            await job.checkpoint(1)
            await job.emit("b")
            if how == "wake":
                await job.wait_for("go")
            elif job.runs == 0:
                raise KeyError

        added = await queue.enqueue("t")
        await drain(queue, raise_errors=False)
        if how == "wake":
            await queue.send_event(added.id, "go")
        await drain(queue, raise_errors=False)
        assert clean(await followed(queue, added.id)) == ["a", "b"]
