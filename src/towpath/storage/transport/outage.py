"""Keeping background work going through failures, and saying so once."""

import asyncio
import random
from collections.abc import Awaitable, Callable
from typing import TypeVar

from towpath.errors import ConfigurationError, DatabaseUnavailable, SchemaError, TowpathError
from towpath.runtime.reporting import log
from towpath.storage.failures import (
    ConnectionLost,
    Contended,
    NotAdmitted,
    ReadOnly,
    TooNew,
    TooSlow,
)

T = TypeVar("T")


MAINTENANCE_TIMEOUT = 10  # the longest that a silent socket holds up maintenance
_LONGEST_BACKOFF = 2
_SHARED = (DatabaseUnavailable, ConfigurationError, SchemaError)  # all parts meet these alike


class Outage:
    """Shared by the parts of a worker, so that one outage is one warning."""

    def __init__(self) -> None:
        self._counts: dict[str, int] = {}
        self._causes: dict[str, object] = {}  # what each failing part last met
        self.fatal: TooNew | None = None  # no waiting will mend it, so the process has to stop
        self.on_fatal: Callable[[], object] = tuple

    def is_failing(self, part: str) -> bool:
        return part in self._counts

    def failed(self, part: str, error: Exception) -> float:
        """Returns how long to wait before the next try."""
        count = self._counts[part] = self._counts.get(part, 0) + 1
        cause = next((kind for kind in _SHARED if isinstance(error, kind)), (part, type(error)))
        if isinstance(error, TooNew):
            self.fatal = self.fatal or error
            self.on_fatal()
        elif cause not in self._causes.values():
            if cause is DatabaseUnavailable:
                log.warning("Waiting for the database. %s", error)
            else:
                trace = None if isinstance(error, TowpathError) else error
                log.error("%s failed, and will be tried again. %s", part, error, exc_info=trace)
        self._causes[part] = cause
        return min(0.05 * 2.0 ** min(count, 10), _LONGEST_BACKOFF) * random.uniform(0.5, 1)

    def succeeded(self, part: str) -> None:
        if not self._counts.pop(part, None):
            return
        was_shared = self._causes.pop(part) in _SHARED
        if was_shared and not any(cause in _SHARED for cause in self._causes.values()):
            log.info("The database is back")


class BatchSize:
    """Halves on a failure, so that work goes on under a short statement_timeout or a slow link."""

    def __init__(self, largest: int) -> None:
        self._largest = self.size = largest

    def failed(self) -> None:
        self.size = max(self.size // 2, 1)

    def succeeded(self) -> None:
        self.size = min(self.size + self.size // 8 + 1, self._largest)


async def once_admitted(start: Callable[[], Awaitable[T]], outage: Outage) -> T:
    """Waits for a server that is there, but is busy, starting, migrating or failing over. Any other
    failure at start-up is more likely a mistake, and is raised.
    """
    while True:
        try:
            started = await start()
        except (NotAdmitted, ConnectionLost, Contended, ReadOnly, TooSlow) as error:
            await asyncio.sleep(outage.failed("Starting", error))
        else:
            outage.succeeded("Starting")
            return started
