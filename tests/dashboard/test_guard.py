import pytest
from fastapi import FastAPI, HTTPException
from starlette.applications import Starlette
from starlette.responses import RedirectResponse
from starlette.routing import Mount

from towpath import InvalidInput, NewJob, Ordering, Queue, Quota, Rate
from towpath.dashboard import create_app
from towpath.dashboard.app import ACTIONS, FORMS

from tests.dashboard.site import PAGES, addresses, bury, client_of, part, words

CHANGES = [path.format(job_id=1) + "?queue=default" for path in ACTIONS]
FORM = {"confirmed": "yes", "cap": "1"}


def anyone(request):
    return True


def test_an_app_needs_an_authorize_callback_and_sound_arguments():
    with pytest.raises(TypeError, match="authorize"):
        create_app(Queue())
    for arguments, message in [
        ({"authorize": None}, "authorize"),
        ({"authorize": True}, "authorize"),
        ({"authorize": anyone, "read_only": "no"}, "read_only"),
        ({"authorize": anyone, "hosts": "example.com"}, "a list"),
        ({"authorize": anyone, "hosts": ["https://example.com"]}, "no scheme"),
    ]:
        with pytest.raises(InvalidInput, match=message):
            create_app(Queue(), **arguments)


async def test_only_true_from_authorize_lets_a_request_in(queue):
    async def no(request):
        return False

    async def yes(request):
        return True

    for authorize in (no, lambda r: no(r), lambda r: None, lambda r: "yes", lambda r: anyone):
        web = client_of(create_app(queue, authorize=authorize))
        refused = [await web.get(path) for path in [*PAGES, "/jobs/1", "/lane?lane=a"]]
        refused += [await web.post(path, data=FORM) for path in CHANGES]
        assert {response.status_code for response in refused} == {403}
    assert await queue.get_queues() == []
    assert (await client_of(create_app(queue, authorize=yes)).get("/")).status_code == 200


async def test_authorize_may_answer_for_itself_or_raise_its_sites_errors(queue):
    def authorize(request):
        assert request.app is site
        if "raise" in request.query_params:
            raise HTTPException(401, "Who are you?")
        return RedirectResponse("/login")

    site = FastAPI()
    site.mount("/queue", create_app(queue, authorize=authorize))
    assert (await client_of(site).get("/queue/")).headers["location"] == "/login"
    assert (await client_of(site).get("/queue/?raise")).json() == {"detail": "Who are you?"}


@pytest.mark.parametrize("framework", ["starlette", "fastapi"])
async def test_every_address_stays_under_the_prefix(queue, framework):
    [id] = await bury(queue, "x", ordering=Ordering("acme", on_dlq="pause"))
    dashboard = create_app(queue, authorize=anyone)
    if framework == "fastapi":
        site = FastAPI()
        site.mount("/my ops/jobs", dashboard)
    else:
        site = Starlette(routes=[Mount("/my ops", routes=[Mount("/jobs", dashboard)])])
    web, prefix = client_of(site), "/my%20ops/jobs"

    found = set()
    for path in ["", *PAGES, f"/jobs/{id}", "/lane?lane=acme"]:
        page = await web.get(prefix + path, follow_redirects=True)
        assert page.status_code == 200
        found |= {link for kind in ("href", "src", "action") for link in addresses(page, kind)}
    assert [link for link in found if not link.startswith(prefix + "/")] == []
    for link in found:
        if "/static/" in link:
            assert (await web.get(link)).status_code == 200
    replay = addresses(await web.get(f"{prefix}/jobs/{id}"), "action")[0]
    assert (await web.post(replay)).headers["location"] == f"{prefix}/jobs/{id}?done=changed"


async def test_read_only_shows_no_button_and_refuses_every_change(queue):
    [id] = await bury(queue, "x", ordering=Ordering("acme", on_dlq="pause"))
    web = client_of(create_app(queue, authorize=anyone, read_only=True))
    for path in [*PAGES, f"/jobs/{id}", "/lane?lane=acme", "/?queue=default"]:
        page = await web.get(path)
        assert (page.status_code, 'method="post"' in page.text) == (200, False)
    for path in CHANGES:
        assert "is read-only" in words(await web.post(path, data=FORM))
    for path in FORMS:
        assert (await web.get(path.format(job_id=id))).status_code == 403
    assert (await queue.get_job(id)).status == "dlq"


async def test_a_change_must_be_a_post_from_the_dashboards_own_pages(queue, web):
    del web.headers["Origin"]
    for headers in [
        {},
        {"Origin": "null"},
        {"Origin": "http://other.example"},
        {"Origin": "http://localhost:3000"},
        {"Origin": "http://localhost", "Sec-Fetch-Site": "same-site"},
        {"Sec-Fetch-Site": "cross-site"},
    ]:
        for path in CHANGES:
            assert (await web.post(path, data=FORM, headers=headers)).status_code == 403
    for path in CHANGES:
        assert (await web.get(path, headers={"Origin": "http://localhost"})).status_code == 404
    assert await queue.get_queues() == []

    # A proxy in front has changed the Host header.
    proxied = {"Origin": "https://ops.example.com", "Sec-Fetch-Site": "same-origin"}
    assert (await web.post("/pause?queue=default", headers=proxied)).status_code == 303
    assert (
        await web.post("/set-queue?name=a", content=b"x" * 20000, headers=proxied)
    ).status_code == 413


async def test_only_known_host_names_are_answered(queue):
    web = client_of(create_app(queue, authorize=anyone, hosts=["Ops.example", "*.corp.example"]))
    good = ["localhost:8765", "127.0.0.1", "[::1]:80", "OPS.example.", "a.corp.example:443"]
    bad = ["", "other.example", "localhost.example", "127.0.0.1.example", "xcorp.example", "a b"]
    for host in good + bad:
        response = await web.get("/leases", headers={"Host": host})
        assert response.status_code == (200 if host in good else 400), host


async def test_a_link_cannot_put_words_on_a_page(web):
    assert words(part(await web.get("/?done=purged&jobs=5"), "p", "notice")) == ""


async def test_a_change_leads_back_only_into_the_dashboard(web):
    for back in (
        "//other.example",
        "https://other.example",
        "/\\other.example",
        "/../x",
        "x",
        "//",
    ):
        response = await web.post("/pause", params={"queue": "default", "back": back})
        assert response.headers["location"] in ("/?done=changed", "/?done=doubtful")


async def test_users_text_stays_text_under_a_strict_policy(queue, web):
    text = "\"'><b id=x>{{7*7}}\u202e\x1b"
    lane = Ordering(text, on_dlq="pause")
    [id] = await bury(queue, text, type=text, queue=text, ordering=lane, dedup=text)
    await queue.schedule(text, NewJob(text, queue=text), every=3600)
    query = {"queue": text, "lane": text, "type": text}
    async with queue.lease(text), queue.spend(Quota(text, **{text: Rate(5, 60)}), **{text: 1}):
        pages = [await web.get(path) for path in [*PAGES, f"/jobs/{id}"]]
    pages += [await web.get(path, params=query) for path in ("/", "/lane", "/jobs", "/dlq")]
    pages += [await web.post("/dlq/purge", params=query, follow_redirects=True)]
    pages += [await web.get(f"/jobs/{id}/edit")]
    pages += [await web.post("/pause", params={"queue": text}, follow_redirects=True)]
    for page in pages:
        assert page.status_code == 200
        assert "<b id=x>{{7*7}}\\u202e\\u001b" in words(page), page.url
        assert not any(raw in page.text for raw in ("<b id=x>", "\u202e", "\x1b")), page.url
    for page in [*pages, await web.get("/nowhere")]:
        policy = page.headers["content-security-policy"]
        assert "default-src 'none'" in policy
        assert "frame-ancestors 'none'" in policy
        assert "unsafe" not in policy
