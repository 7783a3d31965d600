"""The dashboard as a server of its own."""

import contextlib
import hashlib
import hmac
import ipaddress
import logging
import secrets
import socket
import sys

import uvicorn
from itsdangerous import TimestampSigner
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp

from towpath.admin.operator import Operator
from towpath.api.queue import Queue
from towpath.dashboard.app import create_app
from towpath.dashboard.visit import Visit
from towpath.errors import ConfigurationError, InvalidInput
from towpath.model import checks

SHORTEST_TOKEN = 16
SIGN_IN_LASTS = 12 * 3600
_MAKE_ONE = 'Make one with: python -c "import secrets; print(secrets.token_urlsafe())"'


def serve(
    queue: Queue,
    *,
    host: str = "127.0.0.1",
    port: int = 8765,
    token: str | None = None,
    read_only: bool = False,
) -> None:
    """Prints its address, and serves until SIGINT or SIGTERM. Port 0 takes any free port.

    Visitors sign in with the token. With none it makes one, which the printed address has, and
    listens only on loopback.
    """
    made = secrets.token_urlsafe(24)
    app = standalone_app(queue, token=made if token is None else token, read_only=read_only)
    with _listen(host, port, anywhere=token is not None) as listener:
        address, port = listener.getsockname()[:2]
        shown = f"[{address}]" if ":" in address else address
        query = f"?token={made}" if token is None else ""
        print(f"The dashboard is at http://{shown}:{port}/{query}", file=sys.stderr, flush=True)
        config = uvicorn.Config(
            app,
            lifespan="off",
            ws="none",
            log_config=None,
            log_level=logging.WARNING,
            server_header=False,
            timeout_graceful_shutdown=5,
        )
        with contextlib.suppress(KeyboardInterrupt):  # uvicorn raises it again once it has stopped
            uvicorn.Server(config).run([listener])


def _listen(host: str, port: int, anywhere: bool) -> socket.socket:
    checks.name("host", host)
    checks.integer("port", port, 0, 65535)
    try:
        # Judged by what the name resolves to, since that is what gets bound.
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not (anywhere or ipaddress.ip_address(address[0]).is_loopback):
            raise InvalidInput(
                f"Other machines could reach the dashboard on {host}, so it needs a token. "
                + _MAKE_ONE
            )
        return socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise ConfigurationError(
            f"The dashboard cannot listen on {checks.show(host)}, port {port}: {error}. Choose "
            "another host or port."
        ) from None


def standalone_app(queue: Queue, *, token: str, read_only: bool = False) -> ASGIApp:
    # Any name will do: a site that rebinds its own to this server has neither token nor cookie.
    return create_app(queue, authorize=_Gate(queue, token).admit, read_only=read_only, hosts=["*"])


class _Gate:
    """Lets in a bearer of the token, and a browser that has signed in with it."""

    def __init__(self, queue: Queue, token: str) -> None:
        if not isinstance(token, str) or len(token := token.strip()) < SHORTEST_TOKEN:
            raise InvalidInput(
                f"The dashboard's token needs at least {SHORTEST_TOKEN} characters. {_MAKE_ONE}"
            )
        self._op = Operator(queue)
        self._token = token
        self._signer = TimestampSigner(_bytes(token), "signed in", digest_method=hashlib.sha256)
        # Cookies ignore ports, so two dashboards on one host need two names.
        self._cookie = "towpath-" + hmac.new(_bytes(token), b"cookie", "sha256").hexdigest()[:4]

    async def admit(self, request: Request) -> bool | Response:
        visit = Visit(request, self._op, read_only=True)
        if visit.is_change and visit.path == "/sign-in":
            if not _same((await visit.form()).get("token", "").strip(), self._token):
                return self._ask(visit, wrong=True)
            return self._sign_in(request, visit.url(visit.back))
        if not visit.is_change and _same(visit.get("token") or "", self._token):
            return self._sign_in(request, visit.url("/"))  # which takes it out of the address
        if visit.is_change and visit.path == "/sign-out":
            signed_out = visit.done("left", "You are signed out.", to="/")
            signed_out.delete_cookie(self._cookie)
            return signed_out
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and _same(bearer, self._token):
            return True
        # The cookie is signed with a timestamp, so a stolen copy expires when the browser's does.
        cookie = _bytes(request.cookies.get(self._cookie, ""))
        is_signed_in = self._signer.validate(cookie, max_age=SIGN_IN_LASTS)
        request.scope["towpath.signed_in"] = is_signed_in
        return is_signed_in or self._ask(visit, False)

    def _sign_in(self, request: Request, to: str) -> Response:
        response = RedirectResponse(to, 303)
        response.set_cookie(
            self._cookie,
            self._signer.sign("pass").decode(),
            max_age=SIGN_IN_LASTS,
            httponly=True,
            secure=request.url.scheme == "https",
        )
        return response

    def _ask(self, visit: Visit, wrong: bool) -> Response:
        if visit.is_change and visit.is_browser:  # so that Back does not lead to a POST
            why = "That is not the token." if wrong else "Nothing was changed: sign in first."
            return visit.done("refused", why)
        response = visit.page("sign_in.html", 401, wrong=wrong)
        response.headers["WWW-Authenticate"] = "Bearer"
        return response


def _bytes(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def _same(given: str, secret: str) -> bool:
    return hmac.compare_digest(_bytes(given), _bytes(secret))
