"""The pages that list jobs, and the page of one job."""

from asyncio import gather
from typing import Any

from starlette.responses import RedirectResponse, Response

from towpath.admin.jobs import TAKES
from towpath.dashboard import filters, formats
from towpath.dashboard.pages import ROWS, queue_names
from towpath.dashboard.visit import Refusal, Visit
from towpath.model.filters import why_none
from towpath.model.records import STATUSES, JobInfo, Page

DLQ_WINDOW = 10_000  # the newest jobs of the DLQ, which are all that is grouped


async def jobs(visit: Visit) -> Response:
    if wanted := visit.get("id"):
        return RedirectResponse(visit.url(f"/jobs/{filters.job_id('The id', wanted)}"), 303)
    if visit.get("typed"):
        return await _tidy(visit, dlq=False)
    given, now = filters.texts(visit), await visit.op.now()
    only = filters.read(given, now)
    search = visit.op.jobs.search(only, ROWS, visit.get("after"))
    found, names = await gather(search, queue_names(visit))
    status = "dlq" if "error" in only else only.get("status")
    offered = [
        action
        for action, statuses in TAKES.items()
        if only and (status in statuses or (status is None and action in ("cancel", "update")))
    ]
    return visit.page(
        "jobs.html",
        jobs=found,
        only=given,
        count=await _count(visit, only, found),
        offered=offered,
        advice=why_none(only, search="Search"),
        names=names,
        statuses=STATUSES,
        now=now,
    )


async def dlq(visit: Visit) -> Response:
    if visit.get("typed"):
        return await _tidy(visit, dlq=True)
    given, now = filters.texts(visit), await visit.op.now()
    given.pop("status", None)
    only = filters.read(given, now)
    grouped = not (only.keys() - {"queue"} or visit.get("after"))
    found, stats, names, groups = await gather(
        visit.op.jobs.search(only, 20 if grouped else ROWS, visit.get("after"), dlq=True),
        visit.op.queue.stats(),
        queue_names(visit),
        visit.op.dlq_groups(only.get("queue"), DLQ_WINDOW if grouped else 0, ROWS),
    )
    return visit.page(
        "dlq.html",
        jobs=found,
        groups=groups,
        only=given,
        count=await _count(visit, only | {"status": "dlq"}, found),
        total=stats.dlq,
        advice=why_none(only, search="Search"),
        window=DLQ_WINDOW,
        names=names,
        # A job may have died since the clock was read, and its buttons must still work.
        now=max([now, *(job.ended_at or now for job in found)]),
    )


async def _tidy(visit: Visit, *, dlq: bool) -> Response:
    """Leads from what was typed into the form to the address of what was meant."""
    given, now = filters.texts(visit), await visit.op.now()

    async def finds_none(*names: str) -> bool:
        only = filters.read({name: given[name] for name in names}, now)
        return not await visit.op.jobs.has_any(only, dlq=dlq)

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


async def _count(visit: Visit, given: dict[str, Any], shown: Page[JobInfo]) -> tuple[int, bool]:
    """How many jobs match, and whether that is all of them."""
    if not (shown.next or visit.get("after")):
        return len(shown), True
    count, is_all = await visit.op.jobs.count(given, quick=not visit.get("count"))
    return max(count, len(shown)), is_all


async def job(visit: Visit) -> Response:
    job_id = visit.job_id
    now = await visit.op.now()  # first: a job that ends after this has changed since it was shown
    runs, info, why, family = await gather(
        visit.op.queue.history(job_id),
        visit.op.queue.get_job(job_id),
        visit.op.jobs.explain(job_id),
        visit.op.jobs.relatives(job_id),
    )
    if info is None:
        raise Refusal(404, "No such job", f"Job {job_id} has just been purged or pruned.")
    return visit.page(
        "job.html",
        job=info,
        runs=runs,
        why=why,
        relatives=family,
        awaited=family.steps.awaited_events(),
        now=max(now, info.ended_at or now),
    )
