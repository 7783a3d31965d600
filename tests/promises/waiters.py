"""Jobs that the dumps hold from format 2 on, each parked on another kind of wait.

The same handlers wrote the dumps and finish their jobs, so do not change the ones that are here.
"""

import contextlib
from datetime import date

from towpath import ChildFailed, Fatal, NewJob, Quota, Rate, current_job

FAR = 30 * 365 * 86400  # what is put off must stay put off for as long as the dump is used
QUEUE = "waits"
LIFELONG = Quota("lifelong", tokens=Rate(10, per=FAR))


def register(queue, *, mended):
    """Returns the list to which each step adds its job's type and its name when it is called."""
    called = []

    def handler(function):
        queue.register(function.__name__, function, queue=QUEUE, retry=FAR)

    async def step(name, value=None):
        def call():
            called.append(f"{job.type} {name}")
            return name if value is None else value

        job = current_job()
        return await job.step(name, call)

    async def dated() -> date:
        called.append("retried dated")
        return date(2026, 1, 2)

    @handler
    async def child(job):
        if job.payload == "breaks" and not mended:
            raise Fatal("broken")
        return job.payload

    @handler
    async def retried(job):
        values = [len(await step("large", "é\0" * 5000)), (await job.step("dated", dated)).day]
        if not mended:
            raise ConnectionError
        return [*values, await step("last")]

    @handler
    async def listens(job):
        await step("ask")
        first = await job.wait_for("first")
        return [first, await job.wait_for("go", timeout=job.payload), await step("last")]

    @handler
    async def reminds(job):
        try:
            return await job.wait_for("never", timeout=0)
        except TimeoutError:
            return [await step("remind"), await job.wait_for("go")]

    @handler
    async def sleeps(job):
        await job.sleep("short", 0)
        await step("between")
        await job.sleep("long", FAR)
        return await job.wait_for("early")

    @handler
    async def joins(job):
        await step("split")
        joined = await job.join("parts", [NewJob("child", **each) for each in job.payload])
        return [list(joined.results()), await step("last")]

    @handler
    async def refunds(job):
        with contextlib.suppress(ChildFailed):
            await job.join("pay", [NewJob("child", "breaks")])
            return await step("ship")
        return [await step("refund"), await job.wait_for("go")]

    @handler
    async def pages(job):
        if job.cursor is None:
            await job.checkpoint(1, enqueue=[NewJob("child", 1)], group="pages")
            job.move_to_delayed(FAR)
        await job.checkpoint(2, enqueue=[NewJob("child", 2)], group="pages")
        return list((await job.join("pages")).results())

    @handler
    async def follows(job):
        return list((await job.dependencies()).results())

    @handler
    async def spends(job):
        await step("plan")
        async with job.spend(LIFELONG, tokens=10):
            return await step("call")

    @handler
    async def leases(job):
        await step("plan")
        async with job.lease("cooling") as lease:
            if job.payload:
                lease.cool_down(FAR)
            return await step("call")

    return called


async def enqueue(queue):
    """Each job's header `case` says what it is there for."""

    async def add(case, *job, **options):
        return (await queue.enqueue(*job, headers={"case": case}, **options)).id

    await add("retried", "retried")
    await queue.send_event(await add("event", "listens"), "first", 1)
    await queue.send_event(await add("timeout", "listens", FAR), "first", 1)
    await add("timed out", "reminds")
    await queue.send_event(await add("sleep", "sleeps"), "early", {"kept": True})
    await add("join", "joins", [{"payload": 1}, {"payload": 2, "delay": FAR}])
    await add("dead join", "joins", [{"payload": 1}, {"payload": "breaks"}])
    await add("caught join", "refunds")
    await add("pages", "pages")
    late = await add("late", "child", "late", delay=FAR)
    await add("after", "follows", after=[late], on_failure="child", expires=FAR)
    await add("spent", "spends")
    await add("quota", "spends")
    await add("cooled", "leases", True)
    await add("lease", "leases")
