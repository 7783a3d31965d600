"""A worker's life as its caller sees it: start, signals, stop."""

import asyncio
import contextlib
import contextvars
import multiprocessing
import os
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait

from towpath.errors import TowpathError
from towpath.handler.batch import jobs_in
from towpath.handler.registry import Registry
from towpath.handler.run import Context, Run
from towpath.model import checks
from towpath.model.policy import Policy, WorkerSettings
from towpath.runtime import reporting
from towpath.runtime.blocking import is_blocking, pause, promise, result_of
from towpath.runtime.platform import running_loop, start_thread
from towpath.runtime.reporting import log
from towpath.storage.transport.handle import Handle
from towpath.worker import collector, escapes, forks
from towpath.worker.engine import Engine


class Worker:
    """Its public methods are for any thread or loop."""

    def __init__(
        self,
        handle: Handle,
        registry: Registry,
        policy: Policy,
        settings: WorkerSettings,
        child_setup: Callable[[], Callable[[], object]],
    ) -> None:
        self._child_setup = child_setup
        self._core = handle
        self._registry = registry
        self._policy = policy
        self._settings = settings
        self._pid = os.getpid()
        self._context: Context | None = None
        self._engine: Engine | None = None
        self._stop_requests: list[float | None] = []
        self.started: Future[None] = promise()
        self._stopped: Future[None] = promise()
        self._stuck = False

    def is_alive(self) -> bool:
        """False in a forked child, which has none of the worker's threads."""
        return self._pid == os.getpid() and not self._stopped.done()

    def is_ready(self) -> bool:
        return self.is_alive() and self._engine is not None and self._engine.is_ready()

    def is_stuck(self) -> bool:
        return self.is_alive() and self._engine is not None and self._engine.is_stuck()

    def has_given_up(self) -> bool:
        """On a handler that will not stop. This is known even while the loop is blocked."""
        return self._engine is not None and self._engine.gave_up.done()

    def left_handlers_running(self) -> bool:
        return self._stuck

    async def start(self) -> None:
        if _is_starting_child():
            raise TowpathError(
                "A child process imports the application, and that has started another worker. "
                'Start the worker under `if __name__ == "__main__":`.'
            )
        if is_blocking():
            serve = contextvars.copy_context().run
            start_thread(lambda: serve(self._serve_on_own_loop), "towpath-worker")
        else:
            self._task = escapes.WorkerTask(self._serve(), name="towpath-worker")
        try:
            await result_of(self.started)
        except BaseException:
            self.request_stop(0)
            raise

    async def stop(self, timeout: float | None) -> None:
        if not self.is_alive():
            return
        self.request_stop(timeout)
        run = next((job._port for job in jobs_in()), None)
        if isinstance(run, Run) and run.context is self._context and not run.outcome:
            return  # one of its own handlers is asking, and would wait for itself
        if is_blocking() and self._context and self._context.loop is running_loop():
            raise TowpathError("Blocking here would stop the worker's own loop: await this call.")
        await result_of(self._stopped)

    async def run(self, shutdown_timeout: float | None) -> None:
        with self._signals_stop(shutdown_timeout):
            await self.start()
            try:
                # Python runs a signal's handler only when the main thread wakes.
                while is_blocking() and not self._stopped.done():
                    await pause(0.05)
                await result_of(self._stopped)
            except asyncio.CancelledError:
                await self.stop(shutdown_timeout or 0)
                raise

    def request_stop(self, timeout: float | None) -> None:
        self._stop_requests.append(timeout)
        if self._engine and self._context:
            self._context.database.reactor.soon(self._context.stop, timeout)

    def stop_now(self, patience: float) -> None:
        """Blocks only for so long, and not at all if the worker's loop has stopped."""
        self.request_stop(0)
        if self._context and self._context.loop.is_running():
            wait([self._stopped], patience)

    def _signals_stop(self, timeout: float | None) -> contextlib.AbstractContextManager[None]:
        def on_signal(number: int, frame: object) -> None:
            # Not through the event loop, which a handler may be blocking.
            self.request_stop(0 if heard else timeout)
            heard.append(number)

        heard: list[int] = []
        is_main = threading.current_thread() is threading.main_thread()
        return forks.handling(forks.STOP_SIGNALS if is_main else (), on_signal)

    def _serve_on_own_loop(self) -> None:
        with asyncio.Runner() as runner:
            escapes.run_to_end(runner.get_loop(), self._serve())

    async def _serve(self) -> None:
        """The task that stands for the worker on the handlers' loop."""
        failure: BaseException | None = None
        try:
            loop = asyncio.get_running_loop()
            context = Context(
                self._core.database, self._registry, self._policy, self._settings, loop
            )
            self._context = context
            async with contextlib.AsyncExitStack() as stack:
                context.resources = await open_resources(self._registry, stack)
                stack.enter_context(collector.room_for(self._settings.concurrency))
                await self._work(context)
        except (asyncio.CancelledError, GeneratorExit):
            pass
        except BaseException as error:
            failure = error
        if failure and self.started.done():
            if isinstance(failure, TowpathError):
                log.error("The worker has stopped. %s", failure)
            else:
                log.error("The worker has failed", exc_info=failure)
        self._end(failure)

    def _end(self, failure: BaseException | None = None) -> None:
        for future in (self._stopped, self.started):
            if future.done():
                continue
            if failure:
                future.set_exception(failure)
            else:
                future.set_result(None)

    async def _work(self, context: Context) -> None:
        self._engine = engine = Engine(context, self._child_setup)
        engine.started.add_done_callback(lambda _: self.started.set_result(None))
        for timeout in list(self._stop_requests):
            context.database.reactor.soon(context.stop, timeout)
        running = context.database.reactor.submit(engine.run())
        endings = _then(running, engine.runner.close), _then(engine.gave_up, reporting.flush)
        for future in endings:  # this task never resumes on a loop that is closed
            future.add_done_callback(lambda _: self._end() if context.loop.is_closed() else None)
        ends = [*map(asyncio.wrap_future, endings)]
        try:
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            self._abandon(context, engine)
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        self._stuck = not running.done()
        for end in ends:
            end.cancel()  # nothing waits for these any more
        if running.done():
            running.result()

    def _abandon(self, context: Context, engine: Engine) -> None:
        """The loop is shutting down and has cancelled every task: no job is to blame for that."""
        context.is_loop_ending = True
        self.request_stop(0)
        for run in context.held.copy():
            if not (task := run.task) or not task.cancelling():
                continue  # the engine will interrupt it
            run.interruption = run.interruption or "shutdown"
            if stop := run.stop:
                stop()
            if run.started_at is None:
                engine.runner.give_up(run)


def _then(future: Future[None], step: Callable[[], None]) -> Future[None]:
    """Takes a step that may block, off the reactor, once the future is done."""
    taken: Future[None] = promise()

    def take() -> None:
        try:
            step()
        finally:
            taken.set_result(None)

    def begin(_: object) -> None:
        try:
            start_thread(take, "towpath-closing")
        except RuntimeError:  # no thread can start while Python shuts down
            take()

    future.add_done_callback(begin)
    return taken


async def open_resources(registry: Registry, stack: contextlib.AsyncExitStack) -> dict[str, object]:
    resources: dict[str, object] = {}
    for hook in registry.around_worker:
        yielded = await hook.enter_async(stack)
        if yielded is not None and not isinstance(yielded, Mapping):
            checks.refuse("What a worker hook yields", 'a mapping, as in {"http": client}', yielded)
        resources.update(yielded or {})
    return resources


def _is_starting_child() -> bool:
    # It has its name before it imports the main module, and knows its parent only afterwards.
    process = multiprocessing.current_process()
    is_new = process.name == "towpath-child" and multiprocessing.parent_process() is None
    return is_new or vars(process).get("towpath_is_importing", False)
