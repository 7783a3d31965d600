"""The clock for deadlines and leases, which a test that freezes time must not stop."""

import asyncio
import functools
import time
from collections.abc import Callable

# Libraries such as freezegun replace `time.monotonic` wherever they find it, and leave this alone.
monotonic: Callable[[], float] = (
    functools.partial(time.clock_gettime, time.CLOCK_MONOTONIC)
    if hasattr(time, "clock_gettime")
    else functools.partial(time.monotonic)
)


class Loop(asyncio.SelectorEventLoop):
    """An event loop whose timers go by that clock."""

    def time(self) -> float:
        return monotonic()
