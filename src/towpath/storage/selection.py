"""Finding all the jobs that a filter matches, and changing them in batches beside workers."""

import math
from array import array
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

from towpath.errors import DatabaseUnavailable, InvalidInput, WrongStatus
from towpath.model import checks, codec, filters, records, words
from towpath.model.records import JobInfo, Page
from towpath.runtime.blocking import pause
from towpath.runtime.clock import monotonic
from towpath.storage.calls import manage, read
from towpath.storage.calls.manage import Action, Refused
from towpath.storage.calls.operation import Operation
from towpath.storage.failures import ConnectionLost, TooSlow
from towpath.storage.transport.handle import Handle

_EFFORT = 200_000  # jobs that one call of a search reads
_BATCHES = {"cancel": 2000, "update": 500, "replay": 200, "purge": 200, "erase": 500}
_BATCH_BYTES = 16 * 1024 * 1024  # of new payloads
_NAMED = 5  # refusals that are kept

STATUSES: dict[Action, list[str]] = {
    "cancel": ["pending", "processing", "retrying"],
    "update": ["pending", "retrying", "dlq"],
    "replay": ["dlq"],
    "purge": ["dlq"],
    "erase": list(records.STATUSES),
}
PAST = {
    "cancel": "cancelled",
    "update": "updated",
    "replay": "replayed",
    "purge": "purged",
    "erase": "erased",
}


@dataclass(frozen=True, slots=True)
class Selection:
    """The jobs that matched at one time. A change takes those of them that still do."""

    action: Action
    only: filters.Stored
    ids: Sequence[int]  # oldest first
    as_of: datetime | None  # a job that has ended since then is left
    spared: Sequence[int] = ()  # not taken as anyone's relatives either


@dataclass(slots=True)
class Tally:
    """What became of a selection."""

    action: Action
    selected: int
    done: int = 0
    running: int = 0  # of those done: they were processing, and are being interrupted
    refused: int = 0
    reasons: list[Refused] = field(default_factory=list)  # the first few

    def sentences(self) -> str:
        past = PAST[self.action]
        if self.selected and not (self.done or self.refused):
            return (
                f"Of the {words.counted(self.selected, 'job')}, none was left to {self.action}: "
                "that had been done already, or they have moved on."
            )
        said = [f"{past.capitalize()} {words.counted(self.done, 'job')}."]
        if self.done > self.selected:
            said.append(f"Of those, {self.done - self.selected:,} came of the ones that matched.")
        if self.running:
            said.append(f"Of those, {self.running:,} will end once interrupted.")
        if self.refused:
            first = self.reasons[0]
            others = f", nor {self.refused - 1:,} more" if self.refused > 1 else ""
            said.append(f"Job {first.id} was not {past}, because {first.reason}{others}.")
        if (missed := self.selected - self.done - self.refused) > 0:
            said.append(f"{words.counted(missed, 'job')} no longer matched by then.")
        return " ".join(said)


def filter_for(action: Action, given: Mapping[str, Any]) -> filters.Stored:
    """Narrows a filter to the jobs that the action can apply to."""
    only = filters.stored(given)
    if field := next((field for field, value in given.items() if value is None), None):
        raise InvalidInput(
            f"{field} is None, so nothing was {PAST[action]}. Give it a value, or to match every "
            "job, leave it out."
        )
    if not only and action in ("cancel", "update", "erase"):
        raise InvalidInput(
            f"The filter is empty, so it would {action} every job. Name at least a queue, a type "
            "or a status."
        )
    allowed = STATUSES[action]
    if not set(only.setdefault("statuses", allowed)) <= set(allowed):
        raise InvalidInput(
            f"The filter picks jobs whose status is {only['statuses'][0]}, but {action} takes only "
            f"these: {', '.join(allowed)}."
        )
    return only


def stored_changes(given: object) -> manage.Changes:
    if not isinstance(given, Mapping) or not given:
        checks.refuse("The change", "at least one of payload, priority, queue and run_at", given)
    check: dict[str, Callable[[str, Any], object]] = {
        "payload": codec.encode,
        "priority": checks.integer,
        "queue": checks.name,
        "run_at": checks.instant,
    }
    checks.known_options(given, check)
    return {name: check[name](name, value) for name, value in given.items()}


async def matches(
    handle: Handle, only: filters.Stored, connection: object = None
) -> AsyncIterator[list[int]]:
    """Newest first, so a job that is enqueued meanwhile is never met."""
    before = None
    while True:
        found = await handle.call(read.find_jobs(only, before, _EFFORT), connection)
        yield found.ids
        if (before := found.next) is None:
            return


async def select(
    handle: Handle, action: Action, only: filters.Stored, as_of: datetime | None = None
) -> Selection:
    """With `as_of`, it leaves out the jobs that have been enqueued or have ended since."""
    if as_of:
        only = only | {"until": min(as_of, only.get("until", as_of))}
    as_of = as_of or await handle.call(read.now())
    ids = array("q")
    async for some in matches(handle, only if action == "erase" else only | {"ended_by": as_of}):
        ids.extend(some)
    ids.reverse()
    return Selection(action, only, ids, as_of)


async def sparing(handle: Handle, selection: Selection, own: set[int]) -> Selection:
    """Leaves out the caller's jobs, and refuses their ancestors, whose end would cancel them."""
    ids, above, spared = set(selection.ids), own, set[int]()
    while above:
        spared |= above
        jobs = await handle.call(read.get_briefly(list(above)))
        if taken := (above := {job.parent_id for job in jobs if job.parent_id}) & ids:
            raise InvalidInput(
                f"Nothing was erased, since the filter matches job {min(taken)}, and this job "
                "descends from it. Erase from a job that is no child."
            )
    return replace(selection, ids=sorted(ids - own), spared=sorted(spared))


async def cancel_at_commit(handle: Handle, only: filters.Stored, connection: object) -> int:
    ids = [id async for some in matches(handle, only, connection) for id in some]
    return sum([bool(await handle.call(manage.cancel_at_commit(id), connection)) for id in ids])


async def change(
    handle: Handle,
    selection: Selection,
    changes: manage.Changes | None = None,
    progress: Callable[[int], object] = lambda jobs: None,
) -> Tally:
    """Each batch commits by itself. A job that another transaction has locked is tried again at the
    end, for as long as one call may take.
    """
    action, changes = selection.action, changes or {}
    if action == "erase":
        return await _erase(handle, selection, progress)
    # A job that died again since it was selected is not replayed or purged by a repeated request.
    only = selection.only | {"ended_by": selection.as_of}
    size = min(_BATCHES[action], _BATCH_BYTES // max(len(str(changes.get("payload"))), 1) or 1)
    tally = Tally(action, len(selection.ids))
    # Cancelling the head of a lane first would let the next in line start.
    left = selection.ids[::-1] if action == "cancel" else selection.ids
    give_up_at = None
    try:
        while left:
            busy: list[int] = []
            for at in range(0, len(left), size):
                batch = list(left[at : at + size])
                changed = await handle.call(manage.change_jobs(action, batch, only, changes))
                tally.done += changed.done
                tally.running += changed.running
                tally.refused += len(changed.refused)
                tally.reasons = (tally.reasons + changed.refused)[:_NAMED]
                busy += changed.busy
                progress(len(batch) - len(changed.busy))
            if left := busy:
                give_up_at = give_up_at or monotonic() + handle.settings.timeout
                if monotonic() > give_up_at:
                    raise DatabaseUnavailable(
                        f"An open transaction keeps {words.counted(len(busy), 'job')} locked, "
                        f"starting with job {busy[0]}."
                    )
                await pause(0.02)
    except DatabaseUnavailable as error:
        if not tally.done:
            raise
        in_doubt = (
            ", and perhaps one batch more" if isinstance(error, ConnectionLost | TooSlow) else ""
        )
        raise DatabaseUnavailable(
            f"It stopped after it had {PAST[action]} {words.counted(tally.done, 'job')} of "
            f"{tally.selected:,}{in_doubt}. {error}"
        ) from error
    return tally


async def _erase(handle: Handle, selection: Selection, progress: Callable[[int], object]) -> Tally:
    """Goes round until the jobs and their relatives are gone, or nothing has moved for as long as
    one call may take.
    """

    async def go_round(jobs: set[int]) -> set[int]:
        # Newest first, so that no job starts because the one ahead of it is gone.
        ordered, left = sorted(jobs, reverse=True), set[int]()
        for at in range(0, len(ordered), size):
            erased = await handle.call(manage.erase(ordered[at : at + size], [*selection.spared]))
            left.update(erased.left, erased.relatives)
            tally.done += erased.done
            progress(erased.done)
        return left

    ids, size = selection.ids, _BATCHES["erase"]
    tally, left = Tally("erase", len(ids)), set(ids)
    for at in range(0, len(ids), 10 * size):
        await handle.call(manage.mark_erased(list(ids[at : at + 10 * size])))
    moved_at = monotonic()
    while left:
        if left != (left := await go_round(left)):
            moved_at = monotonic()
        elif monotonic() < moved_at + handle.settings.timeout:
            await pause(0.05)
        else:
            raise WrongStatus(
                f"It erased {words.counted(tally.done, 'job')}, but {len(left):,} are left, since "
                f"job {max(left)} or another has not stopped, or is held by an open transaction. "
                "Erase them again once it has."
            )
    # What an earlier erase has left goes too if it can, but this one does not wait for it.
    left = set(await handle.call(manage.left_erased()))
    while left != (left := await go_round(left)):
        pass
    return tally


async def change_one(
    handle: Handle,
    action: Action,
    job_id: int,
    statuses: list[str],
    as_of: datetime | None = None,
    changes: manage.Changes | None = None,
) -> bool:
    """Returns False, and changes nothing, if the job has another status or has ended since."""
    one = Selection(action, {"statuses": statuses}, [checks.job_id(job_id)], as_of)
    tally = await change(handle, one, changes)
    if tally.refused:
        reason = tally.reasons[0].reason
        raise WrongStatus(f"Job {job_id} was not {PAST[action]}, because {reason}.")
    return tally.done > 0


async def fill_page(
    handle: Handle,
    listing: Callable[..., Operation[Page[JobInfo]]],
    only: filters.Stored,
    limit: int,
    after: str | None,
    *,
    brief: bool = False,
    patience: float = math.inf,
) -> Page[JobInfo]:
    """One call reads a bounded number of jobs. This calls again until the page is full, or for
    `patience` seconds.
    """
    give_up_at = monotonic() + patience
    page = await handle.call(listing(only, limit, after, brief=brief))
    while page.next and len(page) < limit and monotonic() < give_up_at:
        more = await handle.call(listing(only, limit - len(page), page.next, brief=brief))
        page += more
        page.next = more.next
    return page
