"""`retry_on`, `grace`, `declare`, `imports`, and what a failed run keeps."""

import asyncio
import re
import textwrap

import psutil
import pytest

from towpath import ConfigurationError, InvalidInput, Ordering, Queue, TowpathError
from towpath.testing import drain

from tests.support import ended, outcomes
from tests.worker import apps


@pytest.mark.parametrize("executor", [None, "process"])
async def test_only_the_listed_errors_are_retried_and_retry_is_given_each(queue, executor):
    seen = []

    def backoff(attempt, error):
        seen.append((attempt, type(error)))
        return 0

    queue.register("t", apps.raises, retry_on=ConnectionError, retry=backoff, executor=executor)
    listed, other = await queue.enqueue("t", "connection"), await queue.enqueue("t", "key")
    await queue.start_worker()
    assert (await ended(queue, listed)).attempts == 3
    job = await ended(queue, other)
    assert (job.status, job.attempts, job.last_error) == ("dlq", 1, "KeyError: 'no luck'")
    assert seen == [(1, ConnectionResetError), (2, ConnectionResetError)]


@pytest.mark.parametrize("lingers", [0, 600])
async def test_a_child_is_told_first_and_killed_after_its_grace(queue, tmp_path, lingers):
    queue.register("t", apps.tidy, executor="process", grace=1 if lingers else 600)
    payload = {"folder": str(tmp_path), "lingers": lingers}
    added = await queue.enqueue("t", payload, timeout=1, max_attempts=1)
    await queue.start_worker()
    await ended(queue, added)
    assert await outcomes(queue, added) == ["timed_out"]
    assert (tmp_path / "reason").read_text() == "timed_out"
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


def test_a_grace_needs_a_process(queue):
    with pytest.raises(InvalidInput, match="process"):
        queue.register("t", apps.tidy, grace=1)


async def test_the_error_inside_a_task_group_is_the_one_that_is_named_and_judged(queue):
    async def fail():
        raise ConnectionError("the provider hung up")

    @queue.register("t", retry_on=ConnectionError, max_attempts=2)
    async def handler(job):
        async with asyncio.TaskGroup() as group:
            group.create_task(fail())

    await queue.enqueue("t")
    [job] = await drain(queue, raise_errors=False)
    assert job.attempts == 2
    assert job.last_error.startswith("ConnectionError: the provider hung up")
    assert await queue.count_jobs(error="ConnectionError") == 1


@pytest.mark.parametrize("executor", [None, "process"])
async def test_a_failed_run_keeps_its_last_lines_bounded(queue, executor):
    queue.register("t", apps.chatty, executor=executor, max_attempts=1)
    added = await queue.enqueue("t")
    await queue.start_worker()
    await ended(queue, added)
    [run] = await queue.history(added.id)
    traceback, _, logged = run.traceback.partition("Last lines logged:\n")
    assert "KeyError: 'at the end'" in traceback
    assert re.findall(r"line (\d+) x", logged) == [str(n) for n in range(80, 100)]
    assert len(logged) < 7000


async def test_a_producer_imports_only_declarations_and_a_worker_the_bodies(
    url, tmp_path, monkeypatch
):
    declarations = f"""
        from towpath import Ordering, Queue
        queue = Queue({url!r}, imports=["shop_bodies"])

        @queue.declare(queue="mail", max_attempts=9, ordering=lambda to, **_: Ordering(to))
        def greet(to: str, greeting: str = "Hello") -> str: ...
    """
    bodies = """
        from shop_jobs import greet

        @greet.implement
        def _(to, greeting):
            return f"{greeting}, {to}"
    """
    (tmp_path / "shop_jobs.py").write_text(textwrap.dedent(declarations))
    (tmp_path / "shop_bodies.py").write_text(textwrap.dedent(bodies))
    monkeypatch.syspath_prepend(tmp_path)
    from shop_jobs import greet, queue

    async with queue:
        added = await greet.enqueue("Ada")
        with pytest.raises(TowpathError, match="only declared"):
            greet("Ada")
        [job] = await drain(queue)
    assert (job.id, job.queue, job.lane, job.max_attempts) == (added.id, "mail", "Ada", 9)
    assert job.result == greet("Ada") == "Hello, Ada"


async def test_a_body_that_does_not_fit_and_a_missing_import_are_named(url):
    async with Queue(url, imports=["no_such_module"]) as queue:

        @queue.declare(ordering=Ordering("k"))
        def greet(to: str) -> None: ...

        with pytest.raises(InvalidInput, match="cannot implement"):
            greet.implement(lambda name: None)
        with pytest.raises(ConfigurationError, match="no_such_module"):
            await queue.start_worker()


async def test_a_cell_that_is_run_again_replaces_its_task(queue):
    notebook = {"__name__": "__main__", "queue": queue}
    for answer in (1, 2):
        cell = f"@queue.task(name='answer')\ndef answer(): return {answer}"
        exec(compile(cell, f"<cell {answer}>", "exec"), notebook)
    await notebook["answer"].enqueue()
    assert [job.result for job in await drain(queue)] == [2]
