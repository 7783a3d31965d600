"""Listing and counting jobs, changing one, and acting on all that a filter matches."""

import functools
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any, TypedDict, Unpack

from towpath.api.core import Core
from towpath.errors import JobNotFound, WrongStatus
from towpath.model import checks, filters
from towpath.model.figures import TypeInfo
from towpath.model.filters import DlqFilter, JobFilter, Narrowing
from towpath.model.records import JobInfo, Page, Status
from towpath.runtime.blocking import blocking, must_await
from towpath.storage import selection
from towpath.storage.calls import read, types
from towpath.storage.calls.manage import Action, Changes
from towpath.storage.calls.operation import Operation


class JobChanges(TypedDict, total=False):
    """What `update` can change. What is left out stays as it is."""

    payload: Any
    priority: int
    queue: str
    run_at: datetime


class ManyJobs:
    _core: Core

    async def get_jobs(
        self,
        limit: int = 100,
        after: str | None = None,
        *,
        queue: str | None = None,
        type: str | None = None,
        status: Status | None = None,
        lane: str | None = None,
        error: str | None = None,
        **more: Unpack[Narrowing],
    ) -> Page[JobInfo]:
        """Newest first. It reads on until the page is full, which for a rare match means reading
        every job.
        """
        only = {"queue": queue, "type": type, "status": status, "lane": lane, "error": error}
        return await self._list(read.get_jobs, {**only, **more}, limit, after)

    async def get_dlq(
        self,
        limit: int = 100,
        after: str | None = None,
        *,
        queue: str | None = None,
        type: str | None = None,
        lane: str | None = None,
        error: str | None = None,
        **more: Unpack[Narrowing],
    ) -> Page[JobInfo]:
        """Latest to die first. `error` is an exception's class name, or an error's first line."""
        only = {"queue": queue, "type": type, "lane": lane, "error": error}
        return await self._list(read.get_dlq, {**only, **more}, limit, after)

    async def _list(
        self,
        listing: Callable[[filters.Stored, int, str | None], Operation[Page[JobInfo]]],
        given: Mapping[str, Any],
        limit: int,
        after: str | None,
    ) -> Page[JobInfo]:
        search = functools.partial(listing, filters.stored(given))
        return await selection.fill_page(self._core.call, search, limit, after)

    async def count_jobs(self, **only: Unpack[JobFilter]) -> int:
        """How many stored jobs match. It reads them, so for a queue's totals `stats` is quicker."""
        matches = selection.matches(self._core, filters.stored(only))
        return sum([len(ids) async for ids in matches])

    async def get_types(
        self, queue: str | None = None, *, since: datetime | None = None
    ) -> list[TypeInfo]:
        """Counts, failures, run and wait times and spend for each type, by name, over the jobs that
        are still stored and were enqueued `since` then. It reads every job.
        """
        stretches = [await self._core.call(types.measure(queue, since, None))]
        while (before := stretches[-1].next) is not None:
            stretches.append(await self._core.call(types.measure(queue, since, before)))
        return types.add_up(stretches)

    @must_await
    async def update(self, job_id: int, **changes: Unpack[JobChanges]) -> None:
        """Changes a job that is pending, retrying or in the DLQ. It keeps its id, its history and
        its place in its lane. In another queue it joins the back of the lane with the same key.
        """
        stored, only = selection.stored_changes(changes), {"statuses": selection.STATUSES["update"]}
        one = selection.Selection("update", only, [checks.job_id(job_id)], None)
        tally = await selection.change(self._core, one, stored)
        if tally.refused:
            raise WrongStatus(f"Job {job_id} was not updated, because {tally.reasons[0].reason}.")
        if not tally.done:
            found = await self._core.call(read.get_briefly([job_id]))
            if not found:
                raise JobNotFound(f"There is no job {job_id}. Check the id and the database.")
            status = "was running just then" if found[0].status in only["statuses"] else None
            raise WrongStatus(
                f"Job {job_id} {status or f'is {found[0].status}'}. Only a job that is pending, "
                "retrying or in the DLQ can be updated."
            )

    @must_await
    async def update_all(self, changes: JobChanges, /, **only: Unpack[JobFilter]) -> int:
        """Updates the jobs that match and that `update` would take, oldest first. Returns how many.
        An empty filter is refused.
        """
        return await self._change("update", only, selection.stored_changes(changes))

    @must_await
    async def cancel_all(self, **only: Unpack[JobFilter]) -> int:
        """Cancels the unfinished jobs that match, as `cancel` does. Returns how many. An empty
        filter is refused.
        """
        if (enclosing := await self._core.enclosing()) and not enclosing.is_test:
            stored = selection.filter_for("cancel", only)
            return await selection.cancel_at_commit(self._core, stored, enclosing.connection)
        return await self._change("cancel", only)

    @must_await
    async def replay_all(self, **only: Unpack[DlqFilter]) -> int:
        """Replays the jobs that `get_dlq` lists for this filter, oldest first. Returns how many."""
        return await self._change("replay", only)

    @must_await
    async def purge_all(self, **only: Unpack[DlqFilter]) -> int:
        """Deletes the jobs that `get_dlq` lists for this filter. Returns how many."""
        return await self._change("purge", only)

    async def _change(
        self, action: Action, given: Mapping[str, Any], changes: Changes | None = None
    ) -> int:
        selected = await selection.select(self._core, action, selection.filter_for(action, given))
        return (await selection.change(self._core, selected, changes)).done


class SyncManyJobs:
    __slots__ = ()

    get_jobs = blocking(ManyJobs.get_jobs)
    get_dlq = blocking(ManyJobs.get_dlq)
    count_jobs = blocking(ManyJobs.count_jobs)
    get_types = blocking(ManyJobs.get_types)
    update = blocking(ManyJobs.update)
    update_all = blocking(ManyJobs.update_all)
    cancel_all = blocking(ManyJobs.cancel_all)
    replay_all = blocking(ManyJobs.replay_all)
    purge_all = blocking(ManyJobs.purge_all)
