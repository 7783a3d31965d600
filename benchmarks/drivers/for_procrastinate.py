import asyncio
from collections.abc import Sequence
from typing import Any

from procrastinate import App, PsycopgConnector

from benchmarks.drivers.base import IN_HAND, Driver, serve
from benchmarks.jobs import PAD, Jobs


class Procrastinate(Driver):
    async def install(self) -> None:
        async with App(connector=PsycopgConnector(conninfo=self.url)).open_async() as app:
            await app.schema_manager.apply_schema_async()

    async def connect(self) -> None:
        async def handler(n: int, pad: str) -> None:
            await self.handle(n)

        self._app = App(connector=PsycopgConnector(conninfo=self.url, min_size=4, max_size=10))
        self._task = self._app.task(name="job")(handler)
        await self._app.open_async()

    async def enqueue(self, jobs: Jobs, number: int) -> None:
        await self._task.configure(lock=jobs.key(number)).defer_async(n=number, pad=PAD)

    async def enqueue_many(self, jobs: Jobs, numbers: Sequence[int]) -> None:
        if not jobs.lanes:
            await self._task.batch_defer_async(*({"n": n, "pad": PAD} for n in numbers))
            return
        # A task's own batch call takes one lock for all of its jobs.
        await self._app.job_manager.batch_defer_jobs_async(
            [self._task.configure(lock=jobs.key(n)).make_new_job(n=n, pad=PAD) for n in numbers]
        )

    async def start_worker(self, keyed: bool, options: dict[str, Any]) -> None:
        self._worker = asyncio.create_task(
            self._app.run_worker_async(
                concurrency=options.get("concurrency", IN_HAND),
                # It is not told when a lock comes free, and would wait 5 s to look again.
                fetch_job_polling_interval=0.05 if keyed else 5,
                install_signal_handlers=False,
            )
        )

    async def stop_worker(self) -> None:
        self._worker.cancel()  # which drains it
        await asyncio.wait([self._worker])


if __name__ == "__main__":
    serve(Procrastinate)
