"""One reader's way through a job's output."""

from towpath.errors import DatabaseUnavailable, no_such_job
from towpath.model import checks, codec
from towpath.model.keys import JobRef
from towpath.model.records import Update
from towpath.runtime.blocking import pause
from towpath.runtime.reactor import Closed
from towpath.runtime.reporting import log
from towpath.storage.calls import read, waiting
from towpath.storage.calls.operation import decoder
from towpath.storage.transport.handle import Handle

_PAUSE = 0.25


class Follower:
    """It asks for a page only when its reader wants one, so a slow reader costs nobody anything."""

    def __init__(self, handle: Handle, job: JobRef, after: int) -> None:
        self._handle, self._job = handle, job
        self._seen = waiting.Seen(checks.integer("after", after, 0), 0)
        self._progress: str | None = None
        self._is_behind = True
        self._is_cut_off = False
        self.has_ended = False

    async def read(self, timeout: float = float("inf")) -> list[Update]:
        """It is empty if nothing has come in that time, and during an outage."""
        try:
            id = self._job = await self._handle.id_of(self._job)
            news = decoder(waiting.News | None)(await self._ask(id, timeout))
        except Closed:
            raise
        except DatabaseUnavailable as error:
            if not self._is_cut_off:
                log.warning("A follower of job %s is waiting. %s", self._job, error)
            self._is_cut_off = True
            await pause(_PAUSE)
            return []
        if news is None:
            raise no_such_job(id)
        updates = [
            Update(number, "output", codec.decode("output", text), step)
            if text
            else Update(number, "restarted", None, step)
            for number, step, text in news.output
        ]
        number = updates[-1].number if updates else self._seen.number
        self._seen = waiting.Seen(number, news.mark)
        self._is_behind, self._is_cut_off = news.has_more, False
        if news.progress not in (None, self._progress):  # sealed again, it only looks new
            self._progress = news.progress
            updates.append(Update(number, "progress", codec.decode("progress", news.progress)))
        if (ended := bytes(news.ended)) != b"null":
            self.has_ended = True
            updates.append(Update(number, "ended", read.job_info(ended)))
        return updates

    async def _ask(self, id: int, timeout: float) -> bytes:
        handle = self._handle
        found = await handle.enclosing()
        if not (handle.lent or handle.test_connection is not None or (found and found.is_test)):
            return await handle.wait(id, timeout, self._seen, self._is_behind)
        # The shared poll cannot see into a test's transaction.
        if not self._is_behind:
            await pause(_PAUSE)
        return bytes((await handle.call(waiting.ended_among([id], [True], [self._seen]))).jobs[1])
