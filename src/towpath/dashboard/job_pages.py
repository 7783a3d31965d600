"""The pages that list jobs, and the page of one job."""

import contextlib
from asyncio import gather
from typing import Any

from starlette.responses import RedirectResponse, Response

from towpath.admin.jobs import TAKES
from towpath.admin.params import BadField, reading
from towpath.dashboard import filters, formats
from towpath.dashboard.pages import ROWS, queue_names
from towpath.dashboard.visit import Endpoint, Refusal, Visit
from towpath.errors import InvalidInput
from towpath.model.filters import why_none
from towpath.model.records import STATUSES, JobInfo, Page

DLQ_WINDOW = 10_000  # the newest jobs of the DLQ, which are all that is grouped
_OUTPUT = 50  # the latest values that a job has emitted


def _keeping_input(page: Endpoint) -> Endpoint:
    """A filter that is refused comes back in its form, with the cause."""

    async def show(visit: Visit) -> Response:
        try:
            return await page(visit)
        except InvalidInput as error:
            values = {"names": await queue_names(visit), "statuses": STATUSES, "problem": error}
            return visit.page("bad_filter.html", 400, only=filters.texts(visit), **values)

    return show


@_keeping_input
async def jobs(visit: Visit) -> Response:
    if wanted := (visit.get("id") or "").strip():
        return await _open(visit, wanted)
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
        if only and action != "erase"
        if status in statuses or (status is None and action in ("cancel", "update"))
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


@_keeping_input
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
        dead_ends=await visit.op.jobs.dead_ends([job.id for job in found]),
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


async def _open(visit: Visit, wanted: str) -> Response:
    """Leads to the job with this id, or to those with this dedup key."""
    id = None
    with contextlib.suppress(InvalidInput):
        id = filters.job_id("The id", wanted)
    if not (id and await visit.op.jobs.briefly([id])):
        with reading("id"):
            keyed = await visit.op.jobs.search({"dedup": wanted}, 2)
        if len(keyed) > 1:
            return RedirectResponse(visit.url("/jobs", dedup=wanted), 303)
        if not keyed:
            raise BadField("id", "No job has that id or that dedup key. Ended jobs are pruned.")
        id = keyed[0].id
    return RedirectResponse(visit.url(f"/jobs/{id}"), 303)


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
        given[name] = formats.instant(filters.read({name: given[name]}, now)[name])

    async def is_better_as(name: str) -> bool:
        with contextlib.suppress(InvalidInput):
            only = filters.read({name: given["search"]}, now)
            if name == "dedup":
                return await visit.op.jobs.has_any(only, dlq=False)
            return "=" in given["search"] and await finds_none("search")
        return False

    for name, what in (("dedup", "a dedup key"), ("payload", "fields of the payload")):
        if "search" in given and name not in given and await is_better_as(name):
            given[name] = given.pop("search")
            notice = f"This takes {given[name]!r} as {what}."
            return visit.done("searched", notice, to=visit.address(visit.path, given))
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
        output=await visit.op.jobs.latest_output(job_id, _OUTPUT),
        dead_end=(await visit.op.jobs.dead_ends([job_id])).get(job_id),
        is_sealed=await visit.op.is_sealed(),
        awaited=family.steps.awaited_events(),
        now=max(now, info.ended_at or now),
    )
