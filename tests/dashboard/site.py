"""Talking to a dashboard over HTTP, and reading its pages."""

import html
import re

import httpx

from towpath import Fatal, NewJob
from towpath.admin.views import VIEWS
from towpath.api.core import core_of

from tests.support import idle

PAGES = ["/", "/jobs", "/dlq", *(f"/{view.name}" for view in VIEWS)]
TOKEN = "a-token-that-is-long-enough"


def client_of(app, base="http://localhost"):
    """Sends what a browser on one of the app's own pages does."""
    transport = httpx.ASGITransport(app)
    return httpx.AsyncClient(transport=transport, base_url=base, headers={"Origin": base})


def words(markup):
    markup = getattr(markup, "text", markup)
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", markup)).split())


def part(response, element, id):
    """The markup of an element that holds no other of its kind."""
    found = re.search(rf'<{element} id="{re.escape(id)}".*?</{element}>', response.text, re.DOTALL)
    assert found, f"no {element} {id} in: {words(response)}"
    return found[0]


def listed(response):
    return [int(id) for id in re.findall(r'<tr id="job-(\d+)"', response.text)]


def addresses(markup, attribute):
    markup = getattr(markup, "text", markup)
    return [html.unescape(found) for found in re.findall(rf' {attribute}="([^"#][^"]*)"', markup)]


def form_of(page, label):
    """The address and the fields of the form whose button has this label, as a browser sends it."""
    for form in re.findall(r"<form .*?</form>", getattr(page, "text", page), re.DOTALL):
        for attributes, text in re.findall(r"<button([^>]*)>(.*?)</button>", form):
            if label in (html.unescape(text), *addresses(attributes, "aria-label")):
                named = r'name="([\w.]+)"[^>]*? value="([^"]*)"'
                fields = re.findall(f"<input [^>]*?{named}", form) + re.findall(named, attributes)
                fields += re.findall(
                    r'<textarea name="(\w+)"[^>]*>(.*?)</textarea>', form, re.DOTALL
                )
                return addresses(form, "action")[0], {k: html.unescape(v) for k, v in fields}
    raise AssertionError(f"no button {label!r} in: {words(page)}")


async def click(web, page, label, **typed):
    address, fields = form_of(page, label)
    headers = {"Accept": "text/html"}
    return await web.post(address, data=fields | typed, headers=headers, follow_redirects=True)


def notice(page):
    return words(part(page, "p", "notice"))


def problem(page):
    """The cause that a refused form shows."""
    [found] = re.findall(r'<span class="problem".*?</span>', page.text, re.DOTALL)
    return words(found)


def _fail(job):
    raise Fatal(job.payload)


async def bury(queue, /, *errors, type="doomed", **options):
    """Runs a job into the DLQ for each error, and returns their ids. No worker is left."""

    if type not in core_of(queue).registry.handlers:
        queue.register(type, _fail)
    added = await queue.enqueue_many(NewJob(type, error, **options) for error in errors)
    await queue.start_worker()
    await idle(queue, options.get("queue", "default"))
    await queue.stop_worker()
    return [job.id for job in added]
