"""Who may ask, by which name, and from where."""

import inspect
import ipaddress
import logging
import re
from collections.abc import Awaitable, Callable, Iterable

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response

from towpath.dashboard.visit import Refusal
from towpath.model import checks

Authorize = Callable[[Request], bool | Response | Awaitable[bool | Response]]

log = logging.getLogger("towpath.dashboard")

HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",  # under no-referrer, a form's Origin would be "null"
    "X-Content-Type-Options": "nosniff",
}
_HOST = re.compile(r"(?:\[(?P<address>[0-9a-f:.]+)\]|(?P<name>[\w.-]+?)\.?)(?::\d+)?", re.ASCII)
_PATTERN = re.compile(r"\*|(\*\.)?[\w.-]+", re.ASCII)


def host_names(hosts: Iterable[str]) -> list[str]:
    if isinstance(hosts, str) or not isinstance(hosts, Iterable):
        checks.refuse("hosts", 'a list of names, as in ["ops.example.com"]', hosts)
    names = ["localhost", "*.localhost"]
    for host in hosts:
        if not isinstance(host, str) or not _PATTERN.fullmatch(host):
            checks.refuse("Each of hosts", "a name with no scheme, port or path", host)
        names.append(host.lower())
    return names


def check_host(request: Request, names: list[str]) -> None:
    """Stops DNS rebinding, in which another site points its own name at this server.

    That takes a name, so a bare address is safe.
    """
    header = request.headers.get("host", "")
    if parts := _HOST.fullmatch(header.lower()):
        host = parts["address"] or parts["name"]
        if _is_address(host) or any(
            host.endswith(name[1:]) if name.startswith("*") else host == name for name in names
        ):
            return
    raise Refusal(
        400,
        "Unknown host",
        f"This dashboard does not answer to {checks.show(header)}. If the name is yours, list it "
        "in create_app's `hosts`.",
    )


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def check_origin(request: Request) -> None:
    """Stops cross-site requests by two headers that no page can set.

    Browsers send Sec-Fetch-Site only over HTTPS and to loopback, and Origin with every POST.
    """
    if site := request.headers.get("sec-fetch-site"):
        ours = site == "same-origin"
    else:
        host = request.headers["host"].lower()
        ours = request.headers.get("origin", "").lower() in (f"http://{host}", f"https://{host}")
    if not ours:
        raise Refusal(
            403,
            "Cross-site request",
            "Nothing was changed, because this request did not come from a page of the dashboard.",
        )


async def ask(authorize: Authorize, request: Request) -> Response | None:
    """None lets the request in."""
    # A plain function may well query a database, so it stays off the event loop.
    is_async = inspect.iscoroutinefunction(authorize)
    fate: object = authorize(request) if is_async else await run_in_threadpool(authorize, request)
    if inspect.isawaitable(fate):
        fate = await fate
    if fate is True:
        return None
    if isinstance(fate, Response):
        return fate
    if fate:  # such as a method that was never called
        log.error("authorize returned a %s. Only True lets a request in.", type(fate).__name__)
    raise Refusal(403, "Not allowed", "You are not allowed to use this dashboard.")
