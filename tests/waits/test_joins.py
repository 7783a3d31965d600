import asyncio

import pytest

from towpath import ChildFailed, Fatal, InvalidInput, NewJob, Ordering, Queue, WrongStatus
from towpath.testing import drain, enqueued

from tests.support import ended, idle, reaches, until
from tests.waits import app


@pytest.fixture
def broken(queue):
    """Registers "parent" and "child". A child dies while its payload is in the set returned."""
    broken, queue.ran = set(), []

    @queue.register("child")
    async def child(job):
        queue.ran.append(job.payload)
        if job.payload in broken:
            raise Fatal(f"no {job.payload}")
        return job.payload

    @queue.register("parent")
    async def parent(job):
        children = await job.join("all", [NewJob(**each) for each in job.payload])
        return [each async for each in children.results()]

    return broken


def children(*payloads, **options):
    return [{"type": "child", "payload": payload, **options} for payload in payloads]


async def statuses(queue):
    return [job.status for job in await enqueued(queue)]


async def test_results_come_in_order_in_pages_and_the_parent_goes_on_once(queue, broken):
    added = await queue.enqueue("parent", children(*range(4100), "x" * 3_000_000, None))
    await queue.start_worker(concurrency=200)
    job = await ended(queue, added)
    assert job.result == [*range(4100), "x" * 3_000_000, None]
    assert job.deferrals <= 1
    family = await queue.get_family(added.id)
    assert (family.completed, family.total) == (4103, 4103)
    assert (await queue.get_jobs(1))[0].parent_id == added.id


async def test_a_join_of_no_jobs_does_not_wait(queue, broken):
    await queue.enqueue("parent", [])
    [job] = await drain(queue)
    assert (job.result, job.deferrals) == ([], 0)


async def test_a_parent_that_is_killed_between_pages_loses_and_doubles_no_child(queue):
    queue.register("pager", app.pager, executor="process")
    queue.register("square", app.square)
    added = await queue.enqueue("pager")
    await queue.start_worker()
    assert (await ended(queue, added)).result == [n**2 for n in range(20)]
    assert (await queue.stats()).completed == 21


async def test_pages_that_have_all_ended_do_not_release_a_parent_that_is_still_paging(queue):
    queue.register("square", app.square)

    @queue.register("t")
    async def handler(job):
        if job.cursor is None:
            await job.checkpoint(1, enqueue=[NewJob("square", 2)], group="g")
            job.move_to_delayed(3600)
        # Also in the last run, when the group is closed.
        await job.checkpoint(2, enqueue=[NewJob("square", 3)], group="g")
        joined = await job.join("g", [NewJob("square", 4)])
        with pytest.raises(InvalidInput, match="has been joined"):
            await job.checkpoint(4, enqueue=[NewJob("square", 5)], group="g")
        return list(joined.results())

    await queue.enqueue("t")
    parent, child = await drain(queue)
    assert (parent.status, parent.waiting_for, child.status) == ("pending", None, "completed")
    assert (await drain(queue, skip_delays=True))[0].result == [4, 9, 16]


async def test_a_retry_is_no_ending_and_failures_may_be_allowed(queue, broken):
    broken.add("dead")

    @queue.register("flaky", retry=3600)
    async def flaky(job):
        assert job.attempt > 1
        return "at last"

    @queue.register("t")
    async def handler(job):
        jobs = [NewJob("flaky"), NewJob("child", "dead"), NewJob("child", "late", delay=7200)]
        joined = await job.join("all", jobs, allow_failures=True)
        listed = [each.status async for each in joined.jobs()]
        return [joined.completed, joined.dlq, joined.cancelled, list(joined.results()), listed]

    await queue.enqueue("t")
    parent, *_ = await drain(queue, raise_errors=False)
    assert parent.waiting_for == '2 of the 3 jobs of the join "all"'
    with pytest.raises(WrongStatus, match="waits for 2 of the 3 jobs"):
        await queue.run_now(parent.id)
    await queue.cancel((await enqueued(queue))[-1].id)
    await drain(queue, skip_delays=True)
    result = (await queue.get_job(parent.id)).result
    assert result == [1, 1, 1, ["at last"], ["completed", "dlq", "cancelled"]]


@pytest.mark.parametrize("road", ["purge", "expiry", "no handler"])
async def test_a_parent_hears_of_a_child_that_never_runs(url, road):
    async with Queue(url, unhandled_timeout=0.1) as queue:
        options = {"purge": {"delay": 3600}, "expiry": {"delay": 3600, "expires": 0.1}}

        @queue.register("parent")
        async def parent(job):
            await job.join("all", [NewJob("child", **options.get(road, {}))])

        added = await queue.enqueue("parent")
        await queue.start_worker(recovery_interval=0.05)
        [child] = await until(lambda: enqueued(queue, "child"))
        if road == "purge":
            await queue.purge(child.id)
        job = await ended(queue, added)
    assert job.status == "dlq"
    assert job.last_error.startswith(
        f'ChildFailed: 1 of the 1 jobs of the join "all" did not complete: job {child.id} ('
    )


@pytest.mark.parametrize("replayed", ["root", "middle", "leaf"])
async def test_replaying_any_level_brings_back_the_others_and_repeats_no_work(
    queue, broken, replayed
):
    broken.add("b")
    root = await queue.enqueue("parent", [{"type": "parent", "payload": children("a", "b", "c")}])
    await drain(queue, raise_errors=False)
    assert await statuses(queue) == ["dlq", "dlq", "completed", "dlq", "completed"]
    jobs = await enqueued(queue)
    assert f"job {jobs[3].id} (Fatal: no b)" in jobs[1].last_error
    broken.clear()
    await queue.replay(jobs[{"root": 0, "middle": 1, "leaf": 3}[replayed]].id)
    assert await statuses(queue) == ["pending", "pending", "completed", "pending", "completed"]
    await drain(queue)
    assert (await queue.get_job(root.id)).result == [["a", "b", "c"]]
    assert queue.ran == ["a", "b", "c", "b"]


async def test_replaying_one_child_leaves_its_dead_siblings_alone(queue, broken):
    broken.update("ab")
    await queue.enqueue("parent", children("a", "b"))
    _, a, b = await drain(queue, raise_errors=False)
    broken.clear()
    await queue.replay(a.id)
    await drain(queue, raise_errors=False)
    assert await statuses(queue) == ["dlq", "completed", "dlq"]
    await queue.replay(b.id)
    await drain(queue)
    assert await statuses(queue) == ["completed"] * 3


async def test_a_failure_that_the_parent_has_dealt_with_stays_as_it_was_seen(queue, broken):
    broken.update(["card", "mail"])
    seen = []

    @queue.register("t")
    async def handler(job):
        try:
            await job.join("pay", [NewJob("child", "card")])
        except ChildFailed:
            seen.append("refused")
        await job.join("tell", [NewJob("child", "mail")])

    added = await queue.enqueue("t")
    await drain(queue, raise_errors=False)
    broken.clear()
    await queue.replay(added.id)
    await drain(queue)
    assert await statuses(queue) == ["completed", "dlq", "completed"]
    assert queue.ran == ["card", "mail", "mail"]
    assert len(seen) == 4


async def test_a_duplicate_is_waited_for_and_is_not_cancelled_with_the_parent(queue, broken):
    shared = await queue.enqueue("child", "first", dedup="k", delay=3600)
    payload = [*children("second", dedup="k"), *children("own", delay=3600)]
    one, two = await queue.enqueue("parent", payload), await queue.enqueue("parent", payload)
    await drain(queue)
    assert await queue.cancel(one.id)
    assert await statuses(queue) == ["pending", "cancelled", "pending", "cancelled", "pending"]
    assert (await enqueued(queue))[3].last_error == f"Cancelled: with its parent, job {one.id}"
    await drain(queue, skip_delays=True)
    assert (await queue.get_job(two.id)).result == ["first", "own"]
    assert (await queue.get_job(shared.id)).parent_id is None


async def test_a_cancel_returns_before_a_large_family_is_swept_and_reaches_all_of_it(queue, broken):
    late = children(*range(3000), delay=3600)
    running = asyncio.Event()

    @queue.register("stuck")
    async def stuck(job):
        running.set()
        await asyncio.Event().wait()

    @queue.register("leaves early")
    async def leaves(job):
        await job.checkpoint(1, enqueue=[NewJob("stuck")], group="never joined")

    root = await queue.enqueue(
        "parent", [{"type": "parent", "payload": late}, {"type": "leaves early"}]
    )
    await queue.start_worker()
    await running.wait()
    await until(lambda: _has(queue, root, pending=3002, completed=1))
    await queue.cancel(root.id)
    await until(lambda: _has(queue, root, cancelled=3003, completed=1))


async def _has(queue, added, **counts):
    family = await queue.get_family(added.id)
    return all(getattr(family, status) == count for status, count in counts.items())


async def test_waiting_parents_hold_no_slot_or_cap_and_go_first_when_woken(queue):
    order = []

    @queue.register("child")
    async def child(job):
        order.append(f"child {job.payload}")
        await queue.enqueue("other", job.payload)

    @queue.register("other")
    async def other(job):
        order.append(f"other {job.payload}")

    @queue.register("parent")
    async def parent(job):
        await job.join("one", [NewJob("child", job.payload)])
        order.append(f"parent {job.payload}")

    await queue.enqueue_many([NewJob("parent", n) for n in range(30)])
    await queue.set_queue("default", global_concurrency=1)
    await queue.start_worker(concurrency=1)
    await idle(queue)
    pairs = [f"{kind} {n}" for n in range(30) for kind in ("child", "parent")]
    assert order == [*pairs, *(f"other {n}" for n in range(30))]


@pytest.mark.parametrize(
    ("strict", "delay", "expected"),
    [(True, 60, "a A b B c C"), (False, 60, "a b c A B C"), (False, 0, "a A b B c C")],
)
async def test_only_a_strict_lane_is_held_and_a_woken_parent_goes_first(
    queue, strict, delay, expected
):
    order = []
    queue.register("child", lambda job: None)

    @queue.register("parent", ordering=Ordering("lane", strict=strict))
    async def parent(job):
        if not job.deferrals:
            order.append(job.payload)
        await job.join("one", [NewJob("child", priority=1, delay=delay)])
        order.append(job.payload.upper())

    await queue.enqueue_many([NewJob("parent", name) for name in "abc"])
    await drain(queue, skip_delays=True)
    assert " ".join(order) == expected


@pytest.mark.parametrize(
    ("child", "words"),
    [
        (lambda root: NewJob("x", ordering=Ordering("held", 5)), "keeps its slot while it waits"),
        (lambda root: NewJob("x", after=[root]), "would form a cycle"),
        (lambda root: NewJob("root", dedup="root"), "would form a cycle"),
        (lambda root: NewJob("x", after=[root + 10**9]), "there is no such job"),
    ],
)
async def test_a_child_that_could_never_run_is_refused_with_its_siblings(queue, child, words):
    @queue.register("root", ordering=Ordering("held", 5), dedup="root")
    async def root(job):
        await job.join("middle", [NewJob("middle", job.id)])

    @queue.register("middle")
    async def middle(job):
        await job.join("leaves", [NewJob("sound"), child(job.payload)])

    await queue.enqueue("root")
    with pytest.raises(InvalidInput, match=words):
        await drain(queue)
    assert [job.type for job in await enqueued(queue)] == ["root", "middle"]


async def test_retention_keeps_what_a_waiter_needs_and_then_nothing(url, sql):
    async with Queue(url, retention=0) as queue:
        queue.register("square", app.square)

        @queue.register("t")
        async def handler(job):
            await job.step("one", int)
            joined = await job.join("all", [NewJob("square", n) for n in range(3)])
            await job.wait_for("go")
            results.extend(joined.results())

        results = []
        added = await queue.enqueue("t")
        await drain(queue)
        with pytest.raises(WrongStatus, match=f"that job {added.id} has yet to read"):
            await queue.purge((await enqueued(queue))[1].id)
        unrelated = await queue.enqueue("square", 1)
        await queue.start_worker(recovery_interval=0.05)
        await until(lambda: not sql("SELECT FROM towpath.job WHERE id = %s", unrelated.id))
        await queue.send_event(added.id, "go")
        tables = ("job", "journal", "wait", "edge", "event", "note", "sweep")
        await until(lambda: not any(sql(f"SELECT FROM towpath.{table}") for table in tables))
    assert results == [0, 1, 4]


async def test_a_schedule_without_overlap_waits_for_the_last_jobs_children(queue, sql):
    @queue.register("sweep")
    async def sweep(job):
        await job.join("all", [NewJob("part")])

    @queue.register("part")
    async def part(job):
        await job.wait_for("go")

    await queue.schedule("sweep", NewJob("sweep"), every=1, overlap=False)
    await queue.start_worker(recovery_interval=0.05)
    [child] = await until(lambda: enqueued(queue, "part"))
    skipped = "SELECT FROM towpath.schedule WHERE next_at > %s::timestamptz + interval '1 s'"
    await until(lambda: sql(skipped, child.enqueued_at))
    assert len(await enqueued(queue, "sweep")) == 1
    await queue.send_event(child.id, "go")
    await reaches(queue, child.parent_id, "completed")
    await until(lambda: sql("SELECT FROM towpath.job WHERE type = 'sweep' OFFSET 1"))
