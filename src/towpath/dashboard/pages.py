"""The overview, and the page of one lane."""

from asyncio import gather

from starlette.responses import Response

from towpath.dashboard import charts
from towpath.dashboard.visit import Visit
from towpath.model import checks

ROWS = 50
_QUEUES = 500  # in a filter's list


async def overview(visit: Visit) -> Response:
    span, name = visit.get("span") or "hour", visit.get("queue")
    checks.choice("span", span, charts.SPANS)
    findings, stats, activity, queues = await gather(
        visit.op.queue.doctor(),
        visit.op.queue.stats(name),
        visit.op.activity(name, charts.SPANS[span].seconds),
        visit.op.queue.get_queues(ROWS, visit.get("after")),
    )
    chosen = next((each for each in queues if each.name == name), None)
    if name and not chosen:
        chosen = await visit.op.find_queue(name)
    return visit.page(
        "overview.html",
        findings=findings,
        stats=stats,
        queues=queues,
        name=name,
        chosen=chosen,
        span=span,
        spans=charts.SPANS,
        charts=charts.draw(activity, charts.SPANS[span]),
    )


async def lane(visit: Visit) -> Response:
    name, key = visit.get("queue") or "default", checks.name("lane", visit.get("lane"))
    info, holders, newest, now = await gather(
        visit.op.find_lane(name, key),
        visit.op.lane_holders(name, key, ROWS),
        visit.op.jobs.search({"queue": name, "lane": key}, 20),
        visit.op.now(),
    )
    why = await visit.op.jobs.explain(info.head) if info and info.head else None
    values = {"lane": info, "why": why, "holders": holders, "jobs": newest, "now": now}
    return visit.page("lane.html", name=name, key=key, **values)


async def queue_names(visit: Visit) -> list[str]:
    names = {info.name for info in await visit.op.queue.get_queues(_QUEUES)}
    return sorted(names | {name} if (name := visit.get("queue")) else names)
