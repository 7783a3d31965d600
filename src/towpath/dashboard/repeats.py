"""A double click sends a change twice. The second is given the first one's answer."""

import asyncio
import hashlib
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future

from starlette.responses import Response

from towpath.dashboard.visit import LARGE_FORM, Visit
from towpath.runtime.blocking import promise
from towpath.runtime.clock import monotonic

_KEPT = 10  # seconds


class Repeats:
    """It knows only its own process. A repeat that reaches another finds the jobs changed, and says
    so. Under Django each request has its own thread and loop.
    """

    def __init__(self) -> None:
        self._answers: dict[bytes, Future[Response | None]] = {}
        self._forget_at: dict[bytes, float] = {}
        self._lock = threading.Lock()

    async def once(self, visit: Visit, change: Callable[[], Awaitable[Response]]) -> Response:
        if visit.shown_at is None:  # nothing tells two such requests from one that came twice
            return await change()
        if "take_stock" in (form := await visit.form(LARGE_FORM)):  # it only reads
            return await change()
        request = repr((visit.here(), form))
        key = hashlib.sha256(request.encode(errors="backslashreplace")).digest()
        mine: Future[Response | None] = promise()
        with self._lock:
            now = monotonic()
            for old in [old for old, at in self._forget_at.items() if at < now]:
                del self._answers[old], self._forget_at[old]
            first = self._answers.setdefault(key, mine)
        if first is not mine:
            return await asyncio.wrap_future(first) or await change()
        answer = None
        try:
            answer = await change()
            return answer
        finally:
            with self._lock:
                self._forget_at[key] = monotonic() + (_KEPT if answer else 0)
            mine.set_result(answer)
