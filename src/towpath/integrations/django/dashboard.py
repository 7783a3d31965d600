"""The dashboard as a Django view, behind the admin's login. It works under WSGI and ASGI alike."""

import asyncio
from collections.abc import Callable
from typing import Any

from django.contrib import admin
from django.core.exceptions import PermissionDenied
from django.db import connections
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern, re_path, reverse_lazy
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from towpath.api.core import Core, core_of
from towpath.dashboard import create_app
from towpath.integrations.django.queues import get_queue
from towpath.model import checks
from towpath.runtime.blocking import result_of, run_blocking
from towpath.runtime.reactor import Reactor
from towpath.storage.transport import borrowed


def _is_superuser(request: HttpRequest) -> bool:
    return getattr(request.user, "is_superuser", False) is True


def dashboard_urls(
    *,
    authorize: Callable[[HttpRequest], bool] = _is_superuser,
    read_only: bool = False,
    site: admin.AdminSite = admin.site,
    backend: str | None = None,
) -> tuple[list[URLPattern], str, str]:
    """The dashboard, as in `path("admin/queue/", dashboard_urls())`. It reverses as
    "towpath:dashboard".

    Args:
        authorize: Says which of those who have signed in to `site` may come in. By default
            superusers, since the dashboard shows every payload. Every change is a POST.
        read_only: Hides every button and refuses every change.
        backend: As for `get_queue`.
    """
    if not callable(authorize):
        checks.refuse("authorize", "a function that says whether a request may come in", authorize)
    # Django has checked the host against ALLOWED_HOSTS, and the view asks who it is.
    queue = get_queue(backend)
    app = create_app(queue, authorize=_let_in, read_only=read_only, hosts=["*"])

    def dashboard(request: HttpRequest, rest: str = "") -> HttpResponse:
        if authorize(request) is not True:
            raise PermissionDenied
        return _serve(_in_test_transaction(app, core_of(queue)), request, rest)

    # The dashboard's forms carry no token: it refuses cross-site requests by their headers.
    vars(dashboard)["csrf_exempt"] = True
    view = site.admin_view(dashboard, cacheable=True)  # each response says how to cache it
    vars(view).update(
        login_url=reverse_lazy("admin:login", current_app=site.name),  # for LoginRequiredMiddleware
        _non_atomic_requests=set(connections),  # or ATOMIC_REQUESTS would idle in a transaction
    )
    patterns = [re_path(r"^$", view, name="dashboard"), re_path(r"^(?P<rest>.+)$", view)]
    return patterns, "towpath", f"towpath-{backend}" if backend else "towpath"


def _in_test_transaction(app: ASGIApp, core: Core) -> ASGIApp:
    """The app has a thread of its own, from which a TestCase's jobs could not be seen."""
    found = run_blocking(core.enclosing())
    if not (found and found.is_test):
        return app
    connection = borrowed.for_any_thread(found.connection)

    async def inside(scope: Scope, receive: Receive, send: Send) -> None:
        async with core.lending(connection):
            await app(scope, receive, send)

    return inside


async def _let_in(request: object) -> bool:
    return True


def _serve(app: ASGIApp, request: HttpRequest, rest: str) -> HttpResponse:
    headers = {name.lower(): value for name, value in request.headers.items()}
    headers["host"] = request.get_host()  # which may come from a proxy's header
    scope: Scope = {
        "type": "http",
        "method": request.method,
        "scheme": request.scheme,
        "path": request.path,
        "root_path": request.path.removesuffix(rest).removesuffix("/"),
        "query_string": request.META.get("QUERY_STRING", "").encode("latin-1", "replace"),
        "headers": [(_bytes(name), _bytes(value)) for name, value in headers.items()],
    }
    # Not async_to_sync. Under gevent its loop would run on the one thread that all requests share,
    # and Django would then refuse their queries as made from async code.
    reactor = Reactor()
    try:
        start, *parts = run_blocking(result_of(reactor.submit(_call(app, scope, request.body))))
    finally:
        reactor.stop()
    response = HttpResponse(
        b"".join(part.get("body", b"") for part in parts), status=start["status"]
    )
    for name, value in start["headers"]:
        response[name.decode("latin-1")] = value.decode("latin-1")
    return response


def _bytes(text: Any) -> bytes:
    return str(text).encode("latin-1", "replace")


async def _call(app: ASGIApp, scope: Scope, body: bytes) -> list[Message]:
    received: asyncio.Queue[Message] = asyncio.Queue()
    received.put_nowait({"type": "http.request", "body": body})
    sent: asyncio.Queue[Message] = asyncio.Queue()
    await app(scope, received.get, sent.put)
    return [sent.get_nowait() for _ in range(sent.qsize())]
