"""Jobs with random combinations of every option, beside an operator who acts at random."""

import asyncio
import collections
import contextlib
import os
import random
from dataclasses import replace

import pytest

from towpath import (
    Dedup,
    InvalidInput,
    JobNotFound,
    NewJob,
    Ordering,
    Queue,
    Quota,
    Rate,
    WrongStatus,
    current_batch,
    current_job,
)

from tests.support import idle, until

QUOTAS = [Quota("wide", calls=Rate(12, per=0.1)), Quota("narrow", calls=Rate(3, per=0.1))]
CAPS = {"one": 1, "two": 2, "loose": 3, "rated": 2}
QUEUES = ["default", "other"]
# What may stay: settings, workers and the counts, and a quota and a queue until they are a day old.
KEPT = {"schema_version", "epoch", "clock", "worker", "retention", "prune_cursor", "activity"}
KEPT |= {"queue", "queue_name", "total", "quota", "quota_limit", "quota_total"}


def draw_job(rng, earlier):
    def maybe(chance, *values):
        return rng.choice(values) if rng.random() < chance else None

    lane = maybe(0.6, *CAPS)
    key = f"key:{rng.randrange(6)}"
    dedups = (
        key,
        Dedup(key, "retained"),
        *(Dedup(key, m, window=0.05) for m in ("throttle", "debounce")),
    )
    payload = {
        "quotas": rng.sample(range(2), rng.randrange(3)),
        "spends": rng.choice([1, 1, 2]),
        "lease": maybe(0.3, "gpu", "disk"),
        "does": rng.choice(["nothing"] * 4 + ["fails once", "dies", "sleeps", "steps"]),
    }
    return NewJob(
        rng.choice(["single", "single", "batched"]),
        payload,
        queue=rng.choice(QUEUES),
        priority=maybe(0.3, -1, 5),
        ordering=lane
        and Ordering(
            lane,
            CAPS[lane],
            strict=lane != "loose",
            rate=Rate(4, per=0.1) if lane == "rated" else None,
        ),
        dedup=maybe(0.3, *dedups),
        delay=maybe(0.2, 0.05),
        expires=maybe(0.15, 0.01, 0.5, 60),
        after=maybe(0.2, *earlier[-10:]) if earlier else None,
        allow_failures=maybe(0.5, True),
        on_failure=maybe(0.3, "hook"),
        on_crash=maybe(0.2, "dlq"),
    )


class Application:
    def __init__(self, url):
        self.queues = [Queue(url, retry=0) for _ in range(2)]
        self.finished, self.inside = collections.Counter(), collections.Counter()
        self.breaches = []
        for queue in self.queues:
            queue.task(name="hook")(lambda job_id: None)
            queue.register("single", self.single)
            queue.batch_task(name="batched", size=3, wait=0.01)(self.batched)

    @contextlib.contextmanager
    def counted(self, key, most):
        self.inside[key] += 1
        if self.inside[key] > most:
            self.breaches.append(key)
        try:
            yield
        finally:
            self.inside[key] -= 1

    async def work(self, owner, jobs):
        plan = jobs[0].payload
        with contextlib.ExitStack() as counts:
            for job in jobs:
                counts.enter_context(self.counted(job.id, 1))
                if lane := job.headers.get("lane"):
                    counts.enter_context(self.counted((job.queue, lane), CAPS[lane]))
            for nth in range(plan["spends"] if plan["quotas"] else 0):
                async with owner.spend([QUOTAS[n] for n in plan["quotas"]], calls=1):
                    if plan["does"] == "steps" and owner is jobs[0]:
                        await owner.step(f"call-{nth}", int)
            if plan["lease"]:
                async with owner.lease(plan["lease"], limit=2):
                    with self.counted(plan["lease"], 2):
                        await asyncio.sleep(0.005)
            if plan["does"] == "sleeps" and owner is jobs[0]:
                await owner.sleep("rest", 0.02)

    def outcome(self, job):
        does = job.payload["does"]
        if does == "dies" or (does == "fails once" and job.attempt == 1):
            return KeyError()
        self.finished[job.id] += 1
        return None

    async def single(self, job):
        await self.work(current_job(), [job])
        if error := self.outcome(job):
            raise error

    async def batched(self, items: list[dict]):
        await self.work(batch := current_batch(), batch.jobs)
        return [self.outcome(job) for job in batch.jobs]


async def operate(queue, rng, ids):
    id, name, lane = rng.choice(ids), rng.choice(QUEUES), rng.choice([None, *CAPS])
    actions = [
        lambda: queue.pause(name, lane=lane),
        lambda: queue.resume(name, lane=lane),
        lambda: queue.resume(name),
        lambda: queue.cancel(id),
        lambda: queue.update(id, priority=rng.randrange(-2, 7)),
        lambda: queue.update(id, queue=name),
        lambda: queue.replay_all(queue=name),
        lambda: queue.purge(id),
        lambda: queue.run_now(id),
    ]
    with contextlib.suppress(WrongStatus, JobNotFound):
        await rng.choice(actions)()


@pytest.mark.parametrize("seed", range(int(os.environ.get("TOWPATH_TEST_SEEDS", "2"))))
async def test_whatever_is_accepted_ends_once_within_its_limits_and_leaves_nothing(url, sql, seed):
    rng, app, ids, refused = random.Random(seed), Application(url), [], 0
    async with app.queues[0] as queue, app.queues[1]:
        for each in app.queues:
            await each.start_worker(concurrency=8, recovery_interval=0.2)
        for _ in range(150):
            try:
                job = draw_job(rng, ids)
                job = replace(job, headers={"lane": job.ordering.key} if job.ordering else None)
                ids.append((await queue.enqueue_many([job]))[0].id)
            except InvalidInput:
                refused += 1
            if ids and rng.random() < 0.4:
                await operate(queue, rng, ids)
        for name in QUEUES:
            for lane in (None, *CAPS):
                await queue.resume(name, lane=lane)
        await idle(queue)

        assert (app.breaches, await queue.check()) == ([], [])
        assert set(app.finished.values()) == {1}
        for job in await queue.get_jobs(1000, status="completed"):
            assert job.type == "hook" or app.finished[job.id] == 1
        assert refused < 30

        await queue.purge_all()
        for name in QUEUES:
            await queue.set_queue(name, retention=0)
        tables = sql("SELECT tablename FROM pg_tables WHERE schemaname = 'towpath'")
        left = {table for (table,) in tables} - KEPT

        def is_clean():
            rows = "SELECT FROM towpath.{} t WHERE t::text NOT LIKE '%%towpath:pruner%%' LIMIT 1"
            left.difference_update([table for table in left if not sql(rows.format(table))])
            return not left

        try:
            await until(is_clean)
        finally:
            print("Left in:", left)
