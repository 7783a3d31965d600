"""The overview, and the pages of one lane and of one quota."""

from asyncio import gather

from starlette.responses import Response

from towpath.admin import attention
from towpath.admin.actions import too_large_warning
from towpath.dashboard import charts
from towpath.dashboard.visit import Refusal, Visit
from towpath.model import checks

ROWS = 50
_QUEUES = 500  # in a filter's list


async def overview(visit: Visit) -> Response:
    span, name = visit.get("span") or "hour", visit.get("queue")
    checks.choice("span", span, charts.SPANS)
    stats, activity, queues = await gather(
        visit.op.queue.stats(name),
        visit.op.activity(name, charts.SPANS[span].seconds),
        visit.op.queue.get_queues(ROWS, visit.get("after")),
    )
    chosen = next((each for each in queues if each.name == name), None)
    if name and not chosen:
        chosen = await visit.op.find_queue(name)
    looked_at = [chosen] if chosen else [] if name else queues
    if not name and (queues.next or visit.get("after")):
        looked_at = await visit.op.queue.get_queues(_QUEUES)
    return visit.page(
        "overview.html",
        concerns=await attention.concerns(visit.op, looked_at, name),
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
    queue, info, holders, newest, now = await gather(
        visit.op.find_queue(name),
        visit.op.find_lane(name, key),
        visit.op.lane_holders(name, key, ROWS),
        visit.op.jobs.search({"queue": name, "lane": key}, 20),
        visit.op.now(),
    )
    why = await visit.op.jobs.explain(info.head) if info and info.head else None
    values = {"lane": info, "why": why, "holders": holders, "jobs": newest, "now": now}
    return visit.page("lane.html", name=name, key=key, queue=queue, **values)


async def quota(visit: Visit) -> Response:
    name = checks.name("The quota's name", visit.get("name"))
    info, now = await gather(visit.op.find_quota(name), visit.op.now())
    if info is None:
        raise Refusal(404, "No such quota", f"No quota named {name!r} has been used lately.")
    too_large = await visit.op.asking_for_more(name, info.limits)
    return visit.page(
        "quota.html",
        quota=info,
        waiters=await visit.op.jobs.briefly(info.waiters),
        warning=too_large and too_large_warning(too_large),
        now=now,
    )


async def queue_names(visit: Visit) -> list[str]:
    names = {info.name for info in await visit.op.queue.get_queues(_QUEUES)}
    return sorted(names | {name} if (name := visit.get("queue")) else names)
