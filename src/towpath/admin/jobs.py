"""Finding and changing jobs, for an operator.

Where a change takes `shown`, it is made only if the job is still as a page showed it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from towpath.admin import relatives
from towpath.admin.actions import NOT_AS_SHOWN, Outcome
from towpath.admin.reach import HasGrown, Reach, changed_among, reach_of
from towpath.api.core import core_of
from towpath.api.following import Follower
from towpath.api.queue import Queue
from towpath.errors import JobNotFound, WrongStatus, no_such_job
from towpath.model import checks, filters, words
from towpath.model.keys import JobRef
from towpath.model.records import STATUSES, JobInfo, Page, Update
from towpath.storage import selection
from towpath.storage.calls import reach, read, waits
from towpath.storage.calls.manage import Action as Verb
from towpath.storage.selection import PAST, Selection

__all__ = [
    "PAST",
    "TAKES",
    "HasChanged",
    "HasGrown",
    "Jobs",
    "Reach",
    "Selection",
    "Shown",
    "Verb",
    "status_of",
]

TAKES = selection.STATUSES  # the statuses that each verb applies to, by a filter

_SEARCH_SECONDS = 7  # then a page offers to search further
_COUNTED = 40_000  # jobs that are read for a quick count
_IN_STATS = {"pending": "pending", "processing": "processing", "retrying": "failed", "dlq": "dlq"}


@dataclass(frozen=True)
class Shown:
    at: datetime | None
    status: str | None = None
    others: int | None = None  # the related jobs that its confirmation counted


class HasChanged(WrongStatus):
    def __init__(self, job: JobInfo) -> None:
        now = f"is {job.status} now"
        if job.status == "dlq":
            now = "has run again, and is back in the DLQ"
        super().__init__(f"Job {job.id} {now}, {NOT_AS_SHOWN}")


@dataclass(frozen=True)
class DeadEnd:
    """Why a job in the DLQ should be rerun instead of replayed."""

    sentence: str
    from_step: str | None = None


def status_of(job: JobInfo) -> str:
    return "in the DLQ" if job.status == "dlq" else job.status


class Jobs:
    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._core = core_of(queue)

    # Looking

    async def id_of(self, job: JobRef) -> int:
        return await self._core.id_of(job)

    async def latest_output(self, id: int, most: int = 20) -> list[Update]:
        last = await self._core.call(read.last_output(id))
        if last is None:
            return []
        follower, updates = Follower(self._core, id, max(last - most, 0)), []
        while page := [it for it in await follower.read(0) if it.kind in ("output", "restarted")]:
            updates += page
            if page[-1].number >= last:
                break
        return updates

    async def briefly(self, ids: Sequence[int]) -> list[JobInfo]:
        """Without their documents, which may be large."""
        return await self._core.call(read.get_briefly(list(ids)))

    async def one(self, id: int) -> JobInfo:
        if not (found := await self.briefly([checks.job_id(id)])):
            raise no_such_job(id)
        return found[0]

    async def whole(self, id: int) -> JobInfo:
        if (job := await self._queue.get_job(id)) is None:
            raise no_such_job(id)
        return job

    async def explain(self, id: int) -> str | None:
        try:
            return await self._queue.explain(id)
        except JobNotFound:
            return None

    async def relatives(self, id: int) -> relatives.Relatives:
        return await relatives.relatives_of(self._core, id)

    async def dead_ends(self, ids: Sequence[int]) -> dict[int, DeadEnd]:
        return {
            id: DeadEnd(f"It cannot be replayed, because {found.refused}.")
            if found.refused
            else DeadEnd(
                f"The timeout of its wait for {found.timed_out!r} is stored, so unless its code "
                "has changed, it dies again when it is replayed. Rerun it from that wait.",
                found.timed_out,
            )
            for id, found in (await self._core.call(reach.dead_ends(list(ids)))).items()
        }

    async def reach(self, verb: Verb, ids: Sequence[int], *, family: bool = False) -> Reach:
        return await reach_of(self._core, verb, ids, family=family)

    async def search(
        self, given: Mapping[str, Any], limit: int, after: str | None = None, *, dlq: bool = False
    ) -> Page[JobInfo]:
        """A page of brief jobs, which may come back short if the search takes too long."""
        only = filters.stored(given)
        is_search = only.keys() & filters.Narrowing.__annotations__
        patience = _SEARCH_SECONDS if is_search else 0
        listing = read.get_dlq if dlq else read.get_jobs
        return await selection.fill_page(
            self._core, listing, only, limit, after, brief=True, patience=patience
        )

    async def has_any(self, given: Mapping[str, Any], *, dlq: bool) -> bool:
        """Among the jobs that one call reads."""
        listing = read.get_dlq if dlq else read.get_jobs
        return bool(await self._core.call(listing(filters.stored(given), 1, None, brief=True)))

    async def count(self, given: Mapping[str, Any], *, quick: bool) -> tuple[int, bool]:
        """How many jobs match, and whether that is all of them."""
        if given.keys() <= {"queue", "status"} and given.get("status") in _IN_STATS:
            stats = await self._queue.stats(given.get("queue"))
            return getattr(stats, _IN_STATS[given["status"]]), True
        if not quick:
            return await self._queue.count_jobs(**given), True
        found = await self._core.call(read.find_jobs(filters.stored(given), None, _COUNTED))
        return len(found.ids), found.next is None

    def check_payload(self, type: str, payload: object) -> None:
        """Against the arguments of the type's task, if this program has one."""
        self._core.registry.check_payload(type, payload)

    # Changing one

    async def cancel(self, id: int, shown: Shown | None = None) -> Outcome:
        reached = await self.reach("cancel", [id])
        reached.refuse_more_than(shown.others if shown else None)
        if shown and shown.status:
            if not await self._as_shown("cancel", id, shown):
                raise HasChanged(await self.one(id))
        elif not await self._queue.cancel(id):
            raise WrongStatus(f"Job {id} has already ended: it is {status_of(await self.one(id))}.")
        job = await self.one(id)
        fate = {"processing": "is being interrupted", "cancelled": "is cancelled"}.get(
            job.status, f"ended before it could be stopped: it is {status_of(job)}"
        )
        return Outcome(await self._with_others(f"Job {id} {fate}.", reached))

    async def _with_others(self, sentence: str, reached: Reach) -> str:
        return f"{sentence} {(await reached.result(self._core))[1]}".strip()

    async def run_now(self, id: int, shown: Shown | None = None) -> Outcome:
        if shown and shown.at:
            runs = await self._queue.history(id)
            if runs and runs[-1].started_at > shown.at:
                raise WrongStatus(f"Job {id} has run meanwhile, {NOT_AS_SHOWN}")
        await self._queue.run_now(id)
        return Outcome(f"Job {id} is due now.")

    async def replay(self, id: int, shown: Shown | None = None) -> Outcome:
        reached, dead_end = await self.reach("replay", [id]), (await self.dead_ends([id])).get(id)
        reached.refuse_more_than(shown.others if shown else None)
        if shown is None:
            await self._queue.replay(id)
        elif not await self._as_shown("replay", id, shown):
            if (job := await self.one(id)).status == "dlq":
                raise HasChanged(job)
            return Outcome(f"Job {id} was replayed already, and is {job.status}.")
        said = await self._with_others(f"Job {id} is replayed.", reached)
        return Outcome(said, doubt=dead_end.sentence if dead_end else None)

    async def purge(self, id: int, shown: Shown | None = None) -> Outcome:
        reached = await self.reach("purge", [id])
        if shown is None:
            await self._queue.purge(id)
        elif not await self._as_shown("purge", id, shown):
            if found := await self.briefly([id]):
                raise HasChanged(found[0])
            return Outcome(f"Job {id} was purged already.")
        return Outcome(await self._with_others(f"Job {id} is purged.", reached))

    async def rerun(self, id: int, from_step: str | None) -> Outcome:
        added = await self._queue.rerun(id, from_step)
        result = {"id": added.id, "created": added.created}
        if not added.created:
            stands = f"Job {added.id} is unfinished, and stands in for a rerun. Nothing was added."
            return Outcome(stands, result, refused=True)
        return Outcome(f"Job {id} is rerun as job {added.id}.", result)

    async def erase(self, id: int) -> Outcome:
        await self.one(id)
        return await self.change(Selection("erase", {}, [id], None))

    async def update(self, id: int, changes: dict[str, Any], shown: Shown | None = None) -> Outcome:
        job = await self.one(id)
        if "payload" in changes:
            self.check_payload(job.type, changes["payload"])
        if shown is None:
            await self._queue.update(id, **changes)
        elif not await self._as_shown("update", id, shown, changes):
            raise HasChanged(await self.one(id))
        doubt = f"It stays in the DLQ until `towpath replay {id}`." if job.status == "dlq" else None
        return Outcome(f"Job {id} has a new {words.series(list(changes))}.", doubt=doubt)

    async def send_event(self, id: int, name: str, value: object) -> Outcome:
        awaited = (await self._core.call(waits.get_steps(id))).awaited_events()
        first = await self._queue.send_event(id, name, value)
        result = {"id": id, "name": name, "first": first}
        if not first:
            had = f"Job {id} has had the event {name!r} or its timeout already, and that stands."
            return Outcome(had, result, refused=True)
        doubt = None
        if name not in awaited:
            waits_for = f"It waits for {words.named(awaited)}" if awaited else "It waits for none"
            doubt = f"{waits_for}, so this one is kept in case it asks. Check the spelling."
        return Outcome(f"Job {id} has been sent the event {name!r}.", result, doubt)

    async def reach_family(self, verb: Verb, id: int) -> Reach:
        """Raises if there is nothing to change."""
        await self.one(id)
        reached = await self.reach(verb, [id], family=True)
        if reached.is_whole and not reached.others:
            raise WrongStatus(f"No job of the family of job {id} can be {PAST[verb]}.")
        return reached

    async def on_family(self, verb: Verb, id: int, shown: Shown | None = None) -> Outcome:
        reached = await self.reach_family(verb, id)
        if verb == "replay" and shown and shown.at:
            died_since, _ = await changed_among(self._core, verb, reached.others, shown.at)
            if died_since:
                raise WrongStatus(f"Job {died_since[0]} has died meanwhile, {NOT_AS_SHOWN}")
        await self._core.call(waits.on_family("cancel" if verb == "cancel" else "replay", id))
        done, said = await reached.result(self._core)
        return Outcome(said, refused=not done and reached.is_whole)

    async def rehearse(self, verb: Verb, id: int, *, family: bool) -> Outcome:
        """Says what the verb would do, and changes nothing."""
        job, past = await self.one(id), PAST[verb]
        if family:
            jobs = words.counted(len((await self.reach(verb, [id], family=True)).others), "job")
            return Outcome(f"Job {id} would have {jobs} of its family {past}.")
        if not (job.status != "processing" if verb == "purge" else job.status in TAKES[verb]):
            raise WrongStatus(f"Job {id} would not be {past}: its status is {job.status}.")
        details = (await self.reach(verb, [id])).details()
        return Outcome(f"Job {id} would be {past}. Its status is {job.status}. {details}".strip())

    async def _as_shown(
        self, verb: Verb, id: int, shown: Shown, changes: dict[str, Any] | None = None
    ) -> bool:
        statuses = TAKES[verb]
        if shown.status and (verb in ("cancel", "purge") or shown.status == "dlq"):
            allowed = (
                statuses if verb == "cancel" else [it for it in STATUSES if it != "processing"]
            )
            checks.choice("status", shown.status, allowed)
            statuses = [shown.status]
        stored = selection.stored_changes(changes) if changes else None
        return await selection.change_one(self._core, verb, id, statuses, shown.at, stored)

    # Changing many: first `select`, and once the operator has agreed, `change`

    async def select(
        self, verb: Verb, given: Mapping[str, Any], as_of: datetime | None = None
    ) -> Selection:
        return await selection.select(self._core, verb, _filter_for(verb, given), as_of)

    @staticmethod
    def selected(
        verb: Verb, given: Mapping[str, Any], ids: Sequence[int], as_of: datetime
    ) -> Selection:
        """What `select` gave to an earlier request."""
        return Selection(verb, _filter_for(verb, given), ids, as_of)

    @staticmethod
    def check_changes(changes: dict[str, Any]) -> None:
        selection.stored_changes(changes)

    async def change(
        self,
        selected: Selection,
        changes: dict[str, Any] | None = None,
        progress: Callable[[int], object] = lambda jobs: None,
        others: int | None = None,
    ) -> Outcome:
        """`others` is how many related jobs the confirmation counted."""
        stored = selection.stored_changes(changes) if selected.action == "update" else None
        reached = await self.reach(selected.action, selected.ids)
        reached.refuse_more_than(others)
        tally = await selection.change(self._core, selected, stored, progress)
        left = {"refused": tally.refused, "reasons": tally.reasons} if tally.refused else {}
        said = await self._with_others(tally.sentences(), reached) if tally.done else None
        return Outcome(said or tally.sentences(), {"count": tally.done, **left}, refused=bool(left))

    async def take_stock(
        self, selected: Selection, changes: dict[str, Any] | None = None
    ) -> tuple[str, Selection]:
        """After a change whose answer was lost: how far it got, and what is left of it."""
        assert selected.as_of
        verb, ids = selected.action, selected.ids
        stored = selection.stored_changes(changes) if verb == "update" else None
        done = set((await changed_among(self._core, verb, ids, selected.as_of, stored))[0])
        said = f"By now, {len(done):,} of the {words.counted(len(ids), 'job')} are {PAST[verb]}."
        return said, replace(selected, ids=[id for id in ids if id not in done])


def _filter_for(verb: Verb, given: Mapping[str, Any]) -> filters.Stored:
    """Dead jobs are updated only if the filter asks for them."""
    only = selection.filter_for(verb, given)
    if verb == "update" and not given.keys() & {"status", "error"}:
        only["statuses"] = [status for status in only["statuses"] if status != "dlq"]
    return only
