"""The routes, and the steps that every request goes through."""

import asyncio
from collections.abc import Iterable
from functools import partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp

from towpath.admin import actions
from towpath.admin.jobs import HasGrown
from towpath.admin.operator import Operator
from towpath.admin.views import VIEWS
from towpath.api.queue import Queue
from towpath.dashboard import bulk, editing, generic, guard, job_actions, job_pages, pages
from towpath.dashboard.guard import Authorize
from towpath.dashboard.repeats import Repeats
from towpath.dashboard.visit import ASSETS, Endpoint, Refusal, Visit
from towpath.errors import DatabaseUnavailable, InvalidInput, JobNotFound, TowpathError, WrongStatus
from towpath.model import checks

# Someone who is watching a page should not sit out the queue's own, longer deadline.
PAGE_TIMEOUT = 10
_READING_ALL = 6  # times as long, for a page that reads every job

PAGES: dict[str, Endpoint] = {
    "/": pages.overview,
    "/lane": pages.lane,
    "/quota": pages.quota,
    "/jobs": job_pages.jobs,
    "/jobs/{job_id}": job_pages.job,
    "/dlq": job_pages.dlq,
    **{f"/{view.name}": partial(generic.show, view) for view in VIEWS},
}
_BULK = ("/jobs/cancel", "/jobs/update", "/dlq/replay", "/dlq/purge")
# The pages that lead to a change, which a read-only dashboard does not have.
FORMS: dict[str, Endpoint] = {
    "/jobs/{job_id}/edit": editing.edit,
    "/confirm/jobs/{job_id}/cancel": job_actions.ask_cancel,
    "/confirm/jobs/{job_id}/replay": job_actions.ask_replay,
    "/confirm/jobs/{job_id}/rerun": job_actions.ask_rerun,
    "/confirm/jobs/{job_id}/purge": job_actions.ask_purge,
    "/confirm/jobs/{job_id}/cancel-family": job_actions.ask_family,
    "/confirm/jobs/{job_id}/replay-family": job_actions.ask_family,
    **{f"/confirm{path}": bulk.ask for path in _BULK},
}
ACTIONS: dict[str, Endpoint] = {
    "/jobs/{job_id}/cancel": job_actions.cancel,
    "/jobs/{job_id}/run-now": job_actions.run_now,
    "/jobs/{job_id}/replay": job_actions.replay,
    "/jobs/{job_id}/rerun": job_actions.rerun,
    "/jobs/{job_id}/purge": job_actions.purge,
    "/jobs/{job_id}/update": editing.update,
    "/jobs/{job_id}/send-event": job_actions.send_event,
    "/jobs/{job_id}/cancel-family": job_actions.on_family,
    "/jobs/{job_id}/replay-family": job_actions.on_family,
    **dict.fromkeys(_BULK, bulk.change),
    **{f"/{action.name}": partial(generic.act, action) for action in actions.ACTIONS},
}
_FAILURES: list[tuple[type[TowpathError], int, str]] = [
    (DatabaseUnavailable, 503, "The database is not answering"),
    (InvalidInput, 400, "That was refused"),
    (JobNotFound, 404, "No such job"),
    (WrongStatus, 409, "That cannot be done now"),
    (TowpathError, 503, "The database cannot be used"),
]


def create_app(
    queue: Queue, *, authorize: Authorize, read_only: bool = False, hosts: Iterable[str] = ()
) -> ASGIApp:
    """The dashboard of `queue`, to mount under any prefix.

    Args:
        authorize: Is given each Starlette Request, and may be async. It returns True to let the
            request in, False to refuse it, or a Response to send instead, such as a redirect to a
            login page.
        read_only: Hides every button and refuses every change.
        hosts: The names that the site goes by, as "ops.example.com" or "*.example.com"; "*" leaves
            the check to your site. localhost and IP addresses always pass.
    """
    op = Operator(queue)
    if not callable(authorize):
        checks.refuse("authorize", "a function that says whether a request may come in", authorize)
    checks.flag("read_only", read_only)
    names, repeats = guard.host_names(hosts), Repeats()

    def route(path: str, view: Endpoint, methods: list[str], public: bool = False) -> Route:
        async def answer(visit: Visit) -> Response:
            guard.check_host(visit.request, names)
            if visit.is_change:
                guard.check_origin(visit.request)
            if not public and (instead := await guard.ask(authorize, visit.request)):
                return instead
            if read_only and (visit.is_change or path in FORMS):
                raise Refusal(403, "Read-only", "This dashboard is read-only. Nothing was changed.")
            if visit.is_change:
                return await _show(lambda visit: repeats.once(visit, lambda: view(visit)), visit)
            return await _show(view, visit)

        async def endpoint(request: Request) -> Response:
            visit = Visit(request, op, read_only)
            try:
                response = await answer(visit)
            except Refusal as refusal:
                response = visit.refused(refusal)
            for header, value in guard.HEADERS.items():
                response.headers.setdefault(header, value)
            return response

        return Route(path, endpoint, methods=methods)

    # A Router rather than an application, so that `authorize` sees the host site as request.app.
    return Router(
        [
            route("/static/{name}", _asset, ["GET"], public=True),  # a refusal has styles too
            *(route(path, view, ["GET"]) for path, view in (PAGES | FORMS).items()),
            *(route(path, view, ["POST"]) for path, view in ACTIONS.items()),
            route("/{rest:path}", _not_found, ["GET", "POST"]),
        ]
    )


async def _show(view: Endpoint, visit: Visit) -> Response:
    reads_all = visit.path.startswith("/confirm/") or visit.get("count")
    patience = PAGE_TIMEOUT * (_READING_ALL if reads_all else 1)
    try:
        async with asyncio.timeout(None if visit.is_change else patience):
            return await view(visit)
    except TimeoutError:
        late = f"No reply came within {patience} seconds."
        raise Refusal(503, "The database is not answering", late) from None
    except HasGrown:
        return visit.ask_again()
    except TowpathError as error:
        _, status, title = next(row for row in _FAILURES if isinstance(error, row[0]))
        raise Refusal(status, title, str(error)) from error


async def _asset(visit: Visit) -> Response:
    if asset := ASSETS.get(visit.request.path_params["name"]):
        # Its address holds a hash of its content.
        keep = {"Cache-Control": "max-age=31536000, immutable"}
        return Response(asset.content, media_type=asset.media_type, headers=keep)
    return await _not_found(visit)


async def _not_found(visit: Visit) -> Response:
    raise Refusal(404, "No such page", "The dashboard has nothing at this address.")
