"""One request: its parameters, the addresses under its prefix, and the page that answers it."""

import contextlib
import hashlib
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from datetime import datetime
from importlib.resources import files
from urllib.parse import parse_qsl, quote, unquote, urlencode

import jinja2
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from towpath.admin import cells, states, tables, views
from towpath.admin.actions import Outcome
from towpath.admin.jobs import Reach
from towpath.admin.operator import Operator
from towpath.dashboard import formats
from towpath.model import checks, typed

_FORM_BYTES = 16 * 1024
LARGE_FORM = 2 * 1024 * 1024  # one that holds a payload, or the ids of many jobs

# What a change has come to travels in a cookie, so that a link cannot put words on a page. It is
# shown by the page whose address says `done`, and not by another tab's refresh.
_NOTICE_COOKIE = "towpath-notice"
_NOTICE_BYTES = 1200
_UNTYPED = {"ids", "confirmed", "clear", "take_stock"}  # fields that no visitor fills in
_TRAIL = 20  # earlier pages that an address remembers


@dataclass(frozen=True, slots=True)
class Asset:
    content: bytes
    media_type: str
    version: str


def _load(name: str, media_type: str, *before: str) -> tuple[str, Asset]:
    """Files that go together are served as one, so that one hash covers them."""
    folder = files("towpath.dashboard") / "static"
    content = b"\n".join((folder / part).read_bytes() for part in (*before, name))
    return name, Asset(content, media_type, hashlib.sha256(content).hexdigest()[:12])


ASSETS = dict(
    [
        _load("dashboard.css", "text/css"),
        _load("dashboard.js", "text/javascript", "patch.js"),
        _load("icon.svg", "image/svg+xml"),
    ]
)

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("towpath.dashboard"),
    autoescape=True,
    auto_reload=False,
    finalize=formats.visible,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters.update(formats.FILTERS, kind=lambda value: type(value).__name__)
_templates.globals.update(cells=cells, states=states, tables=tables, views=views)


class Refusal(Exception):
    def __init__(self, status: int, title: str, message: str) -> None:
        super().__init__(message)
        self.status, self.title, self.message = status, title, message


@dataclass(frozen=True, slots=True)
class Visit:
    request: Request
    op: Operator
    read_only: bool

    @property
    def is_change(self) -> bool:
        return self.request.method == "POST"

    def get(self, name: str) -> str | None:
        """A query parameter. A form sends an empty one for "any"."""
        return self.request.query_params.get(name) or None

    @property
    def is_browser(self) -> bool:
        return "text/html" in self.request.headers.get("accept", "")

    @property
    def wants_exact_times(self) -> bool:
        return self.request.cookies.get("towpath-times") == "exact"

    @property
    def shown_at(self) -> datetime | None:
        """When the page that asked for this change was read. A script gives none."""
        if (text := self.get("as_of")) is None:
            return None
        with contextlib.suppress(ValueError):
            return typed.instant(text)
        return checks.refuse("as_of", "a time with its zone", text)

    @property
    def others(self) -> int | None:
        """How many related jobs the page that asked for this change counted."""
        return formats.whole_number(self.get("others") or "")

    @property
    def job_id(self) -> int:
        text = self.request.path_params["job_id"]
        if (number := formats.whole_number(text)) is None:
            raise Refusal(404, "No such job", f"A job's id is a number, not {text[:40]!r}.")
        return number

    async def form(self, most: int = _FORM_BYTES, *, keep_empty: bool = False) -> dict[str, str]:
        if "towpath.form" not in (scope := self.request.scope):
            body = bytearray()
            async for chunk in self.request.stream():
                body += chunk
                if len(body) > most:
                    raise Refusal(413, "That was refused", "This form cannot be that large.")
            scope["towpath.form"] = dict(parse_qsl(body.decode(errors="replace"), True))
        form: dict[str, str] = scope["towpath.form"]
        return {name: text for name, text in form.items() if text or keep_empty}

    # Addresses. Users' names go in the query, where a slash, a dot or a line break survives.

    def url(self, path: str, /, **query: object) -> str:
        prefix = self.request.scope.get("root_path", "").strip("/")
        return (f"/{quote(prefix)}" if prefix else "") + _with_query(path, query)

    @staticmethod
    def address(path: str, query: Mapping[str, object]) -> str:
        """Without the prefix."""
        return _with_query(path, query)

    def asset(self, name: str) -> str:
        return self.url(f"/static/{name}", v=ASSETS[name].version)

    @property
    def path(self) -> str:
        """Without the prefix."""
        path: str = self.request.scope["path"]
        return "/" + path.removeprefix(self.request.scope.get("root_path", "")).lstrip("/")

    def here(self, /, **changes: object) -> str:
        """This page's address without the prefix, with some parameters changed."""
        query = {**self.request.query_params, "done": None, "jobs": None, **changes}
        return _with_query(quote(self.path), query)

    @property
    def trail(self) -> list[str]:
        """Where the pages before this one began. The first page's place is "0"."""
        return (self.get("trail") or "").split(".")[-_TRAIL:] if self.get("trail") else []

    @property
    def page_number(self) -> int | None:
        return formats.whole_number(self.get("page") or "") if self.get("after") else 1

    def next_page(self, after: str) -> str:
        trail = ".".join([*self.trail, self.get("after") or "0"])
        return self.here(after=after, trail=trail, page=self.page_number and self.page_number + 1)

    def previous_page(self) -> str:
        *earlier, last = self.trail
        if last == "0":
            return self.first_page()
        number = self.page_number and self.page_number - 1
        return self.here(after=last, trail=".".join(earlier) or None, page=number)

    def first_page(self, /, **changes: object) -> str:
        return self.here(after=None, trail=None, page=None, **changes)

    @property
    def back(self) -> str:
        """The page that a change was asked from. Never one outside the dashboard."""
        path, _, query = (self.get("back") or "").partition("?")
        if not all(part.isascii() and part.isalnum() for part in path.split("/")[1:]):
            path = "/"
        return _with_query(path if path.startswith("/") else "/", dict(parse_qsl(query)))

    # Answers

    def page(
        self, template: str | list[str | jinja2.Template], status: int = 200, /, **values: object
    ) -> Response:
        notice = unquote(self.request.cookies.get(_NOTICE_COOKIE, "")) if self.get("done") else ""
        page = _templates.get_or_select_template(template)
        shown = {"visit": self, "url": self.url, "notice": notice, "problem": None, **values}
        response = HTMLResponse(page.render(shown), status)
        # The script that sends a long change reads its page first, and then goes there.
        if notice and "towpath-peek" not in self.request.headers:
            response.delete_cookie(_NOTICE_COOKIE, self.url("") or "/")
        return response

    def refused(self, refusal: Refusal) -> Response:
        if self.is_change and self.is_browser and refusal.status in (400, 404, 409):
            form = self.request.scope.get("towpath.form", {})
            if refusal.status == 400 and form.keys() - _UNTYPED:
                cause = refusal.__cause__ or refusal
                return self.page("retry.html", 400, form=form, hidden=_UNTYPED, problem=cause)
            # A browser cannot go Back to the answer of a POST, so it is led to a page that it can.
            return self.done("refused", refusal.message)
        return self.page("refusal.html", refusal.status, refusal=refusal)

    def done(
        self, fate: str, notice: str, jobs: int | None = None, to: str | None = None
    ) -> Response:
        target = to or self.back
        query = _with_query("", {"done": fate, "jobs": jobs})
        target += "&" + query[1:] if "?" in target else query
        response = RedirectResponse(self.url(target), 303)
        text = quote(notice.encode(errors="backslashreplace")[:_NOTICE_BYTES], safe="")
        response.set_cookie(_NOTICE_COOKIE, text, 60, path=self.url("") or "/", httponly=True)
        return response

    def report(self, outcome: Outcome, to: str | None = None) -> Response:
        notice = f"{outcome.sentence} {outcome.doubt}" if outcome.doubt else outcome.sentence
        fate = "refused" if outcome.refused else "doubtful" if outcome.doubt else "changed"
        return self.done(fate, notice, to=to)

    def ask_first(self, /, **changes: object) -> Response:
        """Leads to the page that confirms this change."""
        return RedirectResponse(self.url("/confirm" + self.here(**changes)), 303)

    def ask_again(self) -> Response:
        """After a change was refused because it would take more jobs than were counted."""
        return self.ask_first(others=None, grown="yes")

    def counted(self, reached: Reach) -> tuple[str, int | None]:
        """The details for a confirmation, and the count that its change may not pass.

        A second one has no such count, or a family that keeps growing could not be stopped.
        """
        if self.get("grown"):
            grown = "This asks again, because there were more related jobs than first counted."
            return f"{grown} {reached.details()} It also takes any that are added next.", None
        return reached.details(), len(reached.others)

    async def is_confirmed(self) -> bool:
        return (await self.form(LARGE_FORM)).get("confirmed") == "yes"

    def confirm(self, action: str, warning: str, /, *, danger: bool, **more: object) -> Response:
        """`more` may have the `facts` to show, and parameters to add to the change's address."""
        facts, ids, form = more.pop("facts", {}), more.pop("ids", None), more.pop("form", {})
        target = self.here(**more).removeprefix("/confirm")
        values = {"action": action, "warning": warning, "danger": danger, "target": target}
        return self.page("confirm.html", facts=facts, ids=ids, form=form, **values)


Endpoint = Callable[[Visit], Awaitable[Response]]


def _with_query(path: str, query: Mapping[str, object]) -> str:
    given = {name: value for name, value in query.items() if value is not None}
    return f"{path}?{urlencode(given)}" if given else path
