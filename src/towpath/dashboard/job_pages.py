"""The pages that list jobs, and the page of one job."""

from asyncio import gather
from collections.abc import Callable
from functools import partial
from typing import Any

from starlette.responses import RedirectResponse, Response

from towpath.dashboard import filters, formats
from towpath.dashboard.pages import ROWS, explain, queue_names
from towpath.dashboard.visit import Refusal, Visit
from towpath.model.filters import Narrowing, stored, why_none
from towpath.model.records import STATUSES, JobInfo, Page
from towpath.storage import relatives, selection
from towpath.storage.calls import read, types
from towpath.storage.calls.operation import Operation

DLQ_WINDOW = 10_000  # the newest jobs of the DLQ, which are all that is grouped
_SEARCH_SECONDS = 7  # then the page offers to search further
_COUNTED = 40_000  # jobs that are read for a count, unless all are asked for
_IN_STATS = {"pending": "pending", "processing": "processing", "retrying": "failed", "dlq": "dlq"}

Listing = Callable[..., Operation[Page[JobInfo]]]


async def jobs(visit: Visit) -> Response:
    if wanted := visit.get("id"):
        return RedirectResponse(visit.url(f"/jobs/{filters.job_id('The id', wanted)}"), 303)
    if visit.get("typed"):
        return await _tidy(visit, read.get_jobs)
    given, now = filters.texts(visit), await visit.now()
    only = filters.read(given, now)
    found, names = await gather(_find(visit, read.get_jobs, only, ROWS), queue_names(visit))
    status = "dlq" if "error" in only else only.get("status")
    offered = [
        action
        for action, statuses in selection.STATUSES.items()
        if only and (status in statuses or (status is None and action in ("cancel", "update")))
    ]
    return visit.page(
        "jobs.html",
        jobs=found,
        only=given,
        count=await _count(visit, only, found),
        offered=offered,
        hint=why_none(only, search="Search"),
        names=names,
        statuses=STATUSES,
        now=now,
    )


async def dlq(visit: Visit) -> Response:
    if visit.get("typed"):
        return await _tidy(visit, read.get_dlq)
    given, now = filters.texts(visit), await visit.now()
    given.pop("status", None)
    only = filters.read(given, now)
    grouped = not (only.keys() - {"queue"} or visit.get("after"))
    found, stats, names, groups = await gather(
        _find(visit, read.get_dlq, only, 20 if grouped else ROWS),
        visit.queue.stats(),
        queue_names(visit),
        visit.read(read.dlq_groups(only.get("queue"), DLQ_WINDOW if grouped else 0, ROWS)),
    )
    return visit.page(
        "dlq.html",
        jobs=found,
        groups=groups,
        only=given,
        count=await _count(visit, only | {"status": "dlq"}, found),
        total=stats.dlq,
        hint=why_none(only, search="Search"),
        window=DLQ_WINDOW,
        names=names,
        now=now,
    )


async def _tidy(visit: Visit, listing: Listing) -> Response:
    """Leads from what was typed into the form to the address of what was meant."""
    given, now = filters.texts(visit), await visit.now()

    async def finds_none(*names: str) -> bool:
        only = stored(filters.read({name: given[name] for name in names}, now))
        return not await visit.read(listing(only, 1, None, brief=True))

    for name, text in list(given.items()):
        is_name = name in ("queue", "type", "lane", "error", "dedup")
        if text != text.strip() and (not is_name or not text.strip() or await finds_none(name)):
            given[name] = text.strip()
    given = {name: text for name, text in given.items() if text}
    for name in given.keys() & {"since", "until"}:  # so that "2h" does not move as the page stays
        given[name] = formats.instant(filters.moment(name.capitalize(), given[name], now))
    for name in ("lane", "error"):
        if name in given and "search" not in given and await finds_none(name):
            given["search"] = given.pop(name)
            notice = f"No job has exactly that {name}, so this is a search for {given['search']!r}."
            return visit.done("searched", notice, to=visit.address(visit.path, given))
    return RedirectResponse(visit.url(visit.path, **given), 303)


async def _find(visit: Visit, listing: Listing, given: dict[str, Any], rows: int) -> Page[JobInfo]:
    only = stored(given)
    patience = _SEARCH_SECONDS if only.keys() & Narrowing.__annotations__ else 0
    search = partial(listing, only, brief=True)
    return await selection.fill_page(visit.read, search, rows, visit.get("after"), patience)


async def _count(visit: Visit, given: dict[str, Any], shown: Page[JobInfo]) -> tuple[int, bool]:
    """How many jobs match, and whether that is all of them."""
    if not (shown.next or visit.get("after")):
        return len(shown), True
    if given.keys() <= {"queue", "status"} and given.get("status") in _IN_STATS:
        return getattr(
            await visit.queue.stats(given.get("queue")), _IN_STATS[given["status"]]
        ), True
    if visit.get("count"):
        return await visit.queue.count_jobs(**given), True
    found = await visit.read(read.find_jobs(stored(given), None, _COUNTED))
    return max(len(found.ids), len(shown)), found.next is None


async def job(visit: Visit) -> Response:
    job_id = visit.job_id
    now = await visit.now()  # first: a job that ends after this has changed since it was shown
    runs, info, why, family = await gather(
        visit.queue.history(job_id),
        visit.queue.get_job(job_id),
        explain(visit, job_id),
        relatives.relatives_of(visit.core, job_id),
    )
    if info is None:
        raise Refusal(404, "No such job", f"Job {job_id} has just been purged or pruned.")
    awaited = [step.name for step in family.steps.steps if step.kind == "event" and step.awaited]
    return visit.page(
        "job.html",
        job=info,
        runs=runs,
        why=why,
        relatives=family,
        state_of=relatives.state_of,
        awaited=awaited,
        now=max(now, info.ended_at or now),
    )


async def job_types(visit: Visit) -> Response:
    name = visit.get("queue")
    if visit.get("count"):
        found, whole = await visit.queue.get_types(name), True
    else:
        newest = await visit.read(types.measure(name, None, None))
        found, whole = types.add_up([newest]), newest.next is None
    names = await queue_names(visit)
    return visit.page("types.html", types=found, whole=whole, read=types.STRETCH, names=names)
