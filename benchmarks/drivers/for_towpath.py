import logging
import threading
import time
from collections.abc import Sequence
from typing import Any

from benchmarks.drivers.base import IN_HAND, Driver, serve
from benchmarks.jobs import PAD, Jobs
from towpath import Job, NewJob, Ordering, Queue


def _options(jobs: Jobs, number: int) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if key := jobs.key(number):
        options["ordering"] = Ordering(key, jobs.cap)
    if jobs.priorities > 1:
        options["priority"] = number % jobs.priorities
    if jobs.queues > 1:
        options["queue"] = f"queue-{number % jobs.queues}"
    if jobs.delay:
        options["delay"] = jobs.delay
    return options


class Towpath(Driver):
    _has_keys = _blocks = False

    async def install(self) -> None:
        async with Queue(self.url) as queue:
            await queue.migrate()

    async def connect(self, **settings: Any) -> None:
        self._queue = Queue(self.url, **settings)
        await self._queue.stats()

    async def use_keys(self, has_keys: bool) -> None:
        self._has_keys = has_keys

    async def use_sync(self) -> None:
        self._blocks = True

    async def enqueue(self, jobs: Jobs, number: int) -> None:
        options = _options(jobs, number)
        if self._has_keys:
            options["dedup"] = str(number)
        if self._blocks:
            self._queue.sync.enqueue("job", {"n": number, "pad": PAD}, **options)
        else:
            await self._queue.enqueue("job", {"n": number, "pad": PAD}, **options)

    async def enqueue_many(self, jobs: Jobs, numbers: Sequence[int]) -> None:
        await self._queue.enqueue_many(
            [NewJob("job", {"n": n, "pad": PAD}, **_options(jobs, n)) for n in numbers]
        )

    async def start_worker(self, keyed: bool, options: dict[str, Any]) -> None:
        async def handler(job: Job) -> None:
            await self.handle(job.payload["n"])
            if ending == "fail":
                raise ValueError("as it was told to")
            if ending == "defer":
                job.move_to_delayed(3600)

        def plain_handler(job: Job) -> None:
            with lock:
                self.record(job.payload["n"], time.monotonic())

        lock = threading.Lock()
        if (ending := options.pop("ending", None)) == "fail":
            logging.getLogger("towpath").setLevel(logging.ERROR)  # successes are not logged either
        self._queue.register("job", plain_handler if options.pop("plain", False) else handler)
        if options.setdefault("concurrency", IN_HAND) is None:
            del options["concurrency"]
        await self._queue.start_worker(**options)

    async def stop_worker(self) -> None:
        await self._queue.close()


if __name__ == "__main__":
    serve(Towpath)
