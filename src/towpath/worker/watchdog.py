"""Notices when a handler blocks the event loop, and names it; or when the loop has been closed."""

import asyncio
from collections.abc import Callable

from towpath.handler.run import Context
from towpath.runtime.reactor import wait_for
from towpath.runtime.reporting import log

_PATIENCE = 1.0


class Watchdog:
    """Lives on the reactor."""

    def __init__(self, context: Context, on_closed: Callable[[], None]) -> None:
        self._on_closed = on_closed
        self._context = context
        self.blocked = False

    async def run(self) -> None:
        answered = asyncio.Event()
        step = min(_PATIENCE, self._context.settings.lease) / 4
        loop = self._context.loop
        while not loop.is_closed():
            answered.clear()
            self._context.on_loop(self._context.database.reactor.soon, answered.set)
            for _ in range(4):  # in steps, so that a pause of the whole process is not blamed
                await wait_for(answered, step)
            if not answered.is_set() and not loop.is_closed():
                self.blocked = True
                self._warn()
                while not answered.is_set() and not loop.is_closed():
                    await wait_for(answered, step)
                self.blocked = False
                self._context.wake.set()
            await asyncio.sleep(2 * step)
        self._on_closed()

    def _warn(self) -> None:
        task = asyncio.current_task(self._context.loop)
        culprit = next((run for run in self._context.held if task and run.task is task), None)
        log.warning(
            "%s is blocking the event loop. Leases are still renewed, but no other job can start "
            "or go on. Move blocking calls to a thread, or make the handler a plain def.",
            culprit or "Something",
            extra=culprit.log_fields if culprit else None,
        )
