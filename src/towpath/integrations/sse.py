"""A job's updates as server-sent events, for any web framework."""

import re
from collections.abc import AsyncIterator, Iterator

import msgspec

from towpath.api.core import core_of
from towpath.api.following import Follower
from towpath.api.queue import Queue
from towpath.errors import DatabaseUnavailable, JobNotFound
from towpath.model.keys import JobKey, JobRef
from towpath.model.records import Update
from towpath.runtime.blocking import run_blocking

# The last keeps nginx from holding events back.
HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-store",
    "X-Accel-Buffering": "no",
}
KEEP_ALIVE = 15.0  # seconds of silence, after which a comment is sent

_OPENING = b"retry: 1000\n\n"  # it also gets the headers out before the first update
_EVENT_ID = re.compile(r"([0-9]{1,18}):([0-9]{1,9}|end)")


class Stream:
    """Answer with `status`, and if that is 200, with the chunks that iterating over it gives."""

    def __init__(self, status: int, id: int = 0, follower: Follower | None = None) -> None:
        self.status, self._id, self._follower = status, id, follower

    async def chunks(self) -> AsyncIterator[bytes]:
        yield _OPENING
        while chunk := await self._next():
            yield chunk

    def blocking_chunks(self) -> Iterator[bytes]:
        yield _OPENING
        while chunk := run_blocking(self._next()):
            yield chunk

    async def _next(self) -> bytes | None:
        if self._follower is None or self._follower.has_ended:
            return None
        try:
            updates = await self._follower.read(KEEP_ALIVE)
        except (JobNotFound, DatabaseUnavailable):  # the browser asks again, and is told
            return None
        return b"".join(map(self._event, updates)) or b":\n\n"

    def _event(self, update: Update) -> bytes:
        value, place = update.value, str(update.number)
        if update.kind == "ended":  # its payload and its error are not for a browser to see
            value, place = {"status": value.status, "result": value.result}, "end"
        data = msgspec.json.encode({"value": value, "step": update.step})
        return f"id: {self._id}:{place}\nevent: {update.kind}\ndata: ".encode() + data + b"\n\n"


async def open_stream(queue: Queue, job: JobRef, last_event_id: str | None) -> Stream:
    """An id that is not of this job, or of one with this key, is ignored."""
    seen = _EVENT_ID.fullmatch((last_event_id or "").strip())
    try:
        found = await queue.get_job(int(seen[1])) if seen else None
        if found is None or job not in (
            found.id,
            found.dedup and JobKey(found.type, found.dedup, queue=found.queue),
        ):
            seen, found = None, await queue.get_job(job)
    except DatabaseUnavailable:
        return Stream(200)  # a browser gives up on any other status, but asks again after this
    if found is None:
        return Stream(404)
    if seen and seen[2] == "end":
        return Stream(204)
    return Stream(200, found.id, Follower(core_of(queue), found.id, int(seen[2]) if seen else 0))
