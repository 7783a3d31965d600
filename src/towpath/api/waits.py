"""Events and families."""

from typing import Any

from towpath.api.core import Core
from towpath.model.family import Family
from towpath.runtime.blocking import blocking, must_await
from towpath.storage.calls import waits


class Waits:
    _core: Core

    @must_await
    async def send_event(
        self, job_id: int, name: str, value: Any = None, *, connection: object = None
    ) -> bool:
        """Gives a JSON value to the job's `wait_for(name)`, now or when it asks.

        Returns whether this event is the one that counts: the first of its name, and not after
        that wait has timed out. Raises WrongStatus if the job has ended.
        """
        core = self._core
        connection = await core.joined(connection)
        is_first = await core.call(waits.send_event(job_id, name, value), connection)
        if core.after_work_added:
            await core.after_work_added([job_id], connection)
        return is_first

    async def get_family(self, job_id: int) -> Family:
        """Counts the job and its descendants by status. It reads each of them."""
        return await self._core.call(waits.get_family(job_id))


class SyncWaits:
    __slots__ = ()

    send_event = blocking(Waits.send_event)
    get_family = blocking(Waits.get_family)
