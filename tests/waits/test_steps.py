import asyncio
import functools
import threading
from datetime import UTC, date, datetime
from decimal import Decimal

import pydantic
import pytest

from towpath import Fatal, InvalidInput, NewJob, Quota, Rate, Step, current_job
from towpath.handler import flow, journal
from towpath.testing import StandInJob, drain

from tests.support import PATIENCE, ended, outcomes, until
from tests.waits import app


@pytest.mark.parametrize(
    ("handler", "executor"),
    [(app.flow, None), (app.plain_flow, None), (app.flow, "process"), (app.plain_flow, "process")],
)
async def test_every_kind_of_handler_steps_joins_sleeps_and_waits(
    queue, waits, tmp_path, handler, executor
):
    queue.register("flow", handler, executor=executor)
    queue.register("square", app.square)
    added = await queue.enqueue("flow", str(log := tmp_path / "log"))
    await queue.start_worker(concurrency=1)
    job = await waits(added, 'the event "approval"')
    assert (job.status, job.due_at, job.attempts) == ("pending", None, 0)
    assert await queue.send_event(added.id, "approval", {"ok": True})
    job = await ended(queue, added)
    assert job.result == {"squares": [0, 1, 4, 9], "approval": {"ok": True}}
    assert job.waiting_for is None
    assert log.read_text() == "charge 7\n"


async def test_steps_survive_retry_and_replay_and_each_new_one_renews_the_attempts(queue):
    calls, attempts = [], []

    def work(n):
        calls.append(n)
        if calls.count(n) <= (2 if n == 3 else 1):
            raise ConnectionError
        return n

    @queue.register("t", max_attempts=2)
    async def handler(job):
        attempts.append(job.attempt)
        return [await job.step(f"work-{n}", work, n) for n in range(4)]

    added = await queue.enqueue("t")
    [job] = await drain(queue, raise_errors=False)
    assert (job.status, attempts) == ("dlq", [1, 2, 2, 2, 2])
    await queue.replay(added.id)
    [job] = await drain(queue)
    assert (job.result, calls) == ([0, 1, 2, 3], [0, 0, 1, 1, 2, 2, 3, 3, 3])


class Model(pydantic.BaseModel):
    price: Decimal


def as_model() -> Model:
    return Model(price="1.10")


async def as_tuple(*, name, function) -> "tuple[date, set[int]]":
    return date(2026, name, function), {1}


class Callable:
    def __call__(self) -> datetime:
        return datetime(2026, 1, 1, tzinfo=UTC)


async def test_a_value_has_its_annotated_type_in_the_first_run_and_in_later_ones(queue):
    seen = []

    @queue.register("t")
    async def handler(job):
        seen.append(
            [
                await job.step("model", as_model),
                await job.step("tuple", as_tuple, name=3, function=4),
                await job.step("partial", functools.partial(as_tuple, name=5), function=6),
                await job.step("object", Callable()),
                await job.step("class", app.Receipt, 1, date(2026, 1, 1)),
                await job.step("unannotated", lambda: [1, 2]),
                await job.step(
                    Step("told", returns=dict[int, Decimal]), lambda: {7: Decimal("2.5")}
                ),
                await job.step("hidden", lambda: asyncio.sleep(0, "awaited")),
                await job.step("built in", len, "abc"),
                await job.step("none", lambda: None),
                await job.step("large", lambda: "\0é" * 5000),
            ]
        )
        await job.sleep("again", 60)

    await queue.enqueue("t")
    await drain(queue, skip_delays=True)
    expected = [
        Model(price=Decimal("1.10")),
        (date(2026, 3, 4), {1}),
        (date(2026, 5, 6), {1}),
        datetime(2026, 1, 1, tzinfo=UTC),
        app.Receipt(1, date(2026, 1, 1)),
        [1, 2],
        {7: Decimal("2.5")},
        "awaited",
        3,
        None,
        "\0é" * 5000,
    ]
    assert seen == [expected, expected]


async def test_a_deploy_may_add_drop_and_reorder_steps_but_not_change_a_type(queue):
    calls = []

    def number(name) -> int:
        calls.append(name)
        return len(calls)

    def receipt(name) -> app.Receipt: ...

    async def old(job):
        for name in "abc":
            await job.step(name, number, name)
        await job.wait_for("dropped", timeout=0.01 if job.payload else None)

    async def new(job):
        values = {name: await job.step(name, job.payload or number, name) for name in "dca"}
        await job.sleep("added", 0)
        return values

    async def changed(job):
        await job.step("b", receipt, "b")

    version = old

    @queue.register("t")
    async def handler(job):
        return await version(job)

    first, second = await queue.enqueue("t"), await queue.enqueue("t")
    await drain(queue)
    version = new
    await queue.send_event(first.id, "dropped")
    [job] = await drain(queue)
    assert job.result == {"d": 7, "c": 3, "a": 1}
    version = changed
    await queue.send_event(second.id, "dropped")
    [job] = await drain(queue, raise_errors=False)
    assert (job.status, job.attempts) == ("dlq", 1)
    assert "stored value of the step 'b' is 5, which does not fit" in job.last_error


async def test_a_wait_that_a_deploy_dropped_no_longer_wakes_the_job(queue):
    @queue.register("t")
    async def handler(job):
        await (job.wait_for("new") if job.deferrals else job.sleep("old", 3600))

    added = await queue.enqueue("t")
    [job] = await drain(queue, skip_delays=True)
    assert (job.waiting_for, job.due_at, job.deferrals) == ('the event "new"', None, 2)
    assert await queue.cancel(added.id)


async def test_steps_run_side_by_side_and_are_all_stored_before_a_wait_ends_the_run(queue, waits):
    meeting, calls = threading.Barrier(20), []

    def meet(n):
        calls.append(n)
        meeting.wait(PATIENCE)

    async def ask():
        await asyncio.sleep(0.05)
        calls.append("ask")

    async def branch(job):
        await asyncio.gather(*(job.step(f"meet-{n}", meet, n) for n in range(20)))

    @queue.register("t")
    async def handler(job):
        return (await asyncio.gather(job.wait_for("reply"), branch(job), job.step("ask", ask)))[0]

    added = await queue.enqueue("t")
    await queue.start_worker()
    await waits(added, "reply")
    assert len(calls) == 21
    await queue.send_event(added.id, "reply", 5)
    assert ((await ended(queue, added)).result, len(calls)) == (5, 21)


async def test_a_step_that_fails_beside_a_wait_fails_the_run(queue):
    async def ask():
        await asyncio.sleep(0.05)
        raise Fatal("no address")

    @queue.register("t")
    async def handler(job):
        await asyncio.gather(job.wait_for("reply"), job.step("ask", ask))

    await queue.enqueue("t")
    [job] = await drain(queue, raise_errors=False)
    assert (job.status, job.last_error) == ("dlq", "Fatal: no address")


async def test_a_step_may_wait_inside_and_may_be_tried_again_after_an_error(queue):
    tries = []

    async def inner():
        tries.append(1)
        if len(tries) == 1:
            raise ConnectionError
        return await current_job().wait_for("go")

    @queue.register("t")
    async def handler(job):
        try:
            return await job.step("outer", inner)
        except ConnectionError:
            return await job.step("outer", inner)

    added = await queue.enqueue("t")
    await drain(queue)
    await queue.send_event(added.id, "go", 3)
    [job] = await drain(queue)
    assert (job.result, len(tries)) == (3, 3)


async def test_a_timeout_waits_for_a_steps_thread_and_keeps_its_value(queue):
    may_end, calls = threading.Event(), []

    def slow():
        calls.append(current_job())
        may_end.wait(PATIENCE)
        return "done"

    @queue.register("t", timeout=0.5)
    async def handler(job):
        return await job.step("slow", slow)

    added = await queue.enqueue("t")
    await queue.start_worker()
    await until(lambda: calls and calls[0].interrupted)
    assert (await queue.get_job(added.id)).status == "processing"
    may_end.set()
    assert (await ended(queue, added)).result == "done"
    assert (await outcomes(queue, added), len(calls)) == (["timed_out", "completed"], 1)


async def twice(job):
    await job.sleep("nap", 0)
    await job.sleep("nap", 0)


async def repeated(job):
    for _ in range(2):
        await job.step("same", int)


async def too_many(job):
    for n in range(4):
        await job.step(f"step-{n}", int)


def unresolvable() -> "int[str]": ...


@pytest.mark.parametrize(
    ("handler", "words", "stored"),
    [
        (repeated, "'same' is used for a second step", 1),
        (twice, "'nap' is used for a second sleep", 0),
        (too_many, "'step-3' is over the limit of 3 steps", 3),
        (lambda job: job.step("", int), "A step's name must be", 0),
        (lambda job: job.step("x", 5), "must be callable", 0),
        (lambda job: job.step("x", asyncio.sleep(0)), "was given a call", 0),
        (lambda job: job.step("x", unresolvable), "cannot be resolved", 0),
        (lambda job: job.step("x", object), "step 'x' is .* cannot be stored", 0),
        (lambda job: job.step("x", float, "nan"), "step 'x' is .* cannot be stored", 0),
        (lambda job: job.step("x", lambda: "x" * 2**24), "over the limit", 0),
        (lambda job: job.sleep("x", None), "duration must be", 0),
        (lambda job: job.wait_for("x", timeout="soon"), "timeout must be", 0),
        (lambda job: job.join("x", [5]), r"jobs\[0\] must be a NewJob", 0),
    ],
)
async def test_bad_input_is_named_and_not_stored(queue, sql, monkeypatch, handler, words, stored):
    for module in (flow, journal):
        monkeypatch.setattr(module, "MOST", 3)
    queue.register("t", handler)
    await queue.enqueue("t")
    with pytest.raises(InvalidInput, match=words):
        await drain(queue)
    assert sql("SELECT count(*) FROM towpath.journal WHERE kind = 'step'") == [(stored,)]


async def test_a_stand_in_notes_steps_children_sleeps_and_what_it_waits_for(tmp_path):
    log = str(tmp_path / "log")
    with StandInJob(log) as job:
        await app.flow(job)
    assert job.steps == {"charge": {"number": 7, "on": "2026-01-02"}}
    assert (job.enqueued, job.waiting_for) == ([NewJob("square", n) for n in range(4)], "squares")

    job = StandInJob(log, steps=job.steps, joins={"squares": [0, 1]}, events={"approval": "yes"})
    assert app.plain_flow(job) == {"squares": [0, 1], "approval": "yes"}
    assert (job.slept, (tmp_path / "log").read_text()) == ({"rest": 0.01}, "charge 7\n")

    job = StandInJob(events={"late": TimeoutError}, dependencies=[1, KeyError("x")])
    with pytest.raises(TimeoutError):
        await job.wait_for("late")
    inputs = await job.dependencies()
    assert (inputs.completed, inputs.dlq, list(inputs.results())) == (1, 1, [1])
    assert [each.status for each in inputs.jobs()] == ["completed", "dlq"]


async def test_a_spend_after_a_cursor_is_not_taken_for_one_before_it(queue, work):
    quota = Quota("q", requests=Rate(1, 3600))

    @queue.register("t")
    async def handler(job):
        if job.cursor is None:
            async with job.spend(quota, requests=1):
                await work.step("submit")
            job.move_to_delayed(0, cursor="poll")
        async with job.spend(quota, requests=1):
            work.do("poll")

    added = await queue.enqueue("t")
    await drain(queue)
    assert work.done == ["submit"]
    assert (await queue.get_job(added.id)).waiting_for == 'the quota "q"'
