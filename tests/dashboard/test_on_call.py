"""What someone on call looks for is there, and whatever a page prints can be typed back."""

from datetime import UTC, datetime, timedelta

import pytest
from cryptography.fernet import Fernet
from hypothesis import given, settings
from hypothesis import strategies as st

from towpath import NewJob, Ordering, Queue, Quota, Rate
from towpath.dashboard import create_app, formats
from towpath.model import filters, typed
from towpath.model import words as said
from towpath.testing import drain

from tests.dashboard.site import addresses, click, client_of, listed, notice, part, problem, words

HOURLY = Quota("llm", tokens=Rate(100, 3600))
NOW = datetime(2030, 1, 31, tzinfo=UTC)


@pytest.fixture
async def line(queue):
    """One job has used the quota up, and four in two lanes wait for it."""

    @queue.register("ask")
    async def ask(job):
        async with job.spend(HOURLY, tokens=job.payload):
            pass

    lanes = [Ordering("free", 1, strict=False)] * 3 + [Ordering("paid", 3, strict=False)]
    await queue.enqueue("ask", 100)
    await drain(queue)
    added = await queue.enqueue_many(NewJob("ask", 40, ordering=lane) for lane in lanes)
    await drain(queue)
    return [each.id for each in added]


async def test_a_quota_shows_its_line_the_shares_and_an_override_that_is_too_low(queue, web, line):
    assert "/quota?name=llm" in addresses(await web.get("/quotas"), "href")
    page = await web.get("/quota?name=llm")
    assert words(part(page, "tr", "share-default:free")).startswith("free default 3 1 25%")
    assert words(part(page, "tr", "share-default:paid")).startswith("paid default 1 3 75%")
    assert sorted(listed(page)) == line

    page = await click(web, page, "Set", **{"limits.tokens": "30 per hour"})
    assert "less than one request of 4 jobs" in notice(page)
    await drain(queue)
    page = await web.get("/quota?name=llm")
    assert "less than one request of 4 jobs" in words(part(page, "p", "why"))
    assert (await queue.stats()).pending == 4
    assert (await web.get("/quota?name=other")).status_code == 404


async def test_the_overview_links_to_what_is_paused_backed_up_or_starved(queue, web, line, sql):
    await queue.enqueue("mail", queue="emails")
    await queue.pause("emails")
    await queue.pause("sync", lane="stopped")
    await queue.enqueue_many([NewJob("sync", queue="sync", ordering=Ordering("flood"))] * 3)
    assert "backed up" not in words(part(await web.get("/"), "section", "attention"))
    sql("UPDATE towpath.waiting SET due_at = due_at - interval '5 min'")
    sql("UPDATE towpath.wait SET began_at = began_at - interval '5 min'")
    page = await web.get("/")
    for key, text, link in [
        ("paused:emails", "is paused, with 1 job pending", "/?queue=emails"),
        ("paused:sync:stopped", "is paused, with 0 jobs", "/lane?queue=sync&lane=stopped"),
        ("backlog:sync", "has waited 5 min", "/?queue=sync"),
        ("backlog:sync:flood", "with 3 jobs waiting", "/lane?queue=sync&lane=flood"),
        ("quota:llm", "has 4 jobs in line", "/quota?name=llm"),
    ]:
        item = part(page, "li", f"concern-{key}")
        assert (text in words(item), addresses(item, "href")) == (True, [link]), words(item)
    assert "emails" not in words(part(await web.get("/?queue=sync"), "section", "attention"))


async def test_types_count_failed_runs_and_quota_waits_and_can_be_sorted(queue, web, line, sql):
    queue.register("slow", lambda job: int("x"), max_attempts=1)
    await queue.enqueue("slow")
    await drain(queue, raise_errors=False)
    sql(
        "UPDATE towpath.run SET outcome = 'timed_out', started_at = ended_at - interval '40 s' "
        "WHERE error IS NOT NULL"
    )
    sql("UPDATE towpath.wait SET began_at = began_at - interval '10 min'")
    for _ in ("while they wait", "once they have been granted"):
        ask, slow = await queue.get_types()
        assert (slow.mean_run, slow.mean_failed_run, slow.mean_quota_wait) == (None, 40, None)
        assert 600 <= ask.longest_quota_wait < 700
        assert ask.mean_quota_wait == pytest.approx(ask.longest_quota_wait * 4 / 5, rel=0.05)
        await queue.set_quota("llm", tokens=Rate(1000, 3600))
        await drain(queue)
    assert (await queue.stats()).pending == 0
    page = (await web.get("/types?sort=failed-run")).text
    assert page.index("type-slow") < page.index("type-ask")
    assert "must be one of" in problem(await web.get("/types?sort=colour"))


async def test_the_search_takes_a_key_a_piece_of_json_and_fields(queue, web):
    wanted = {"tenant": "acme", "event": "order.paid", "items": [1, 2]}
    one = await queue.enqueue("hook", wanted, dedup="order:7")
    await queue.enqueue("hook", {"tenant": "acme2", "event": "order.paid"})
    for field, text in [
        ("search", '"tenant": "acme"'),
        ("search", formats.document(wanted)[0].replace("\n", "")),
        ("search", "tenant=acme event=order.paid"),
        ("search", " order:7 "),
        ("payload", "tenant=acme event=order.paid"),
        ("payload", '"tenant": "acme",'),
    ]:
        page = await web.get("/jobs", params={"typed": 1, field: text}, follow_redirects=True)
        assert listed(page) == [one.id], text
    for text in ("order:7", f"job {one.id}"):
        assert (await web.get("/jobs", params={"id": text})).headers[
            "location"
        ] == f"/jobs/{one.id}"


def test_pairs_are_split_only_outside_quotes():
    assert filters.read_fields(['note="a b=c" n=1 name=Ada']) == {
        "note": "a b=c",
        "n": 1,
        "name": "Ada",
    }
    assert filters.read_fields(["first name=Ada King"]) == {"first name": "Ada King"}


@pytest.mark.parametrize(
    ("path", "field", "text"),
    [
        ("/jobs", "since", "9999-12-31T23:59:59-12:00"),
        ("/jobs", "until", "0001-01-01T00:00:00+12:00"),
        ("/dlq", "payload", "just words"),
        ("/jobs", "worker", "seven"),
        ("/types", "since", "lately"),
    ],
)
async def test_bad_input_comes_back_in_its_form_with_the_cause(web, path, field, text):
    for extra in ({}, {"typed": 1}):
        page = await web.get(path, params={field: text, **extra}, follow_redirects=True)
        assert page.status_code == 400
        label = page.text.partition(f'name="{field}"')[2].partition("</label>")[0]
        assert (text in addresses(label, "value"), problem(page) in words(f"<{label}")) == (
            True,
            True,
        )


@settings(derandomize=True, database=None)
@given(
    st.integers(1, 2**31 - 1),
    st.sampled_from([0.25, 1, 5, 60, 90, 3600, 5400, 86400, 86400 * 2000]),
)
def test_printed_numbers_rates_and_times_are_read_back(count, seconds):
    assert typed.integer(said.number(count)) == count
    assert typed.duration(said.duration(seconds)) == seconds
    assert typed.rate(said.rate(Rate(count, seconds))) == Rate(count, seconds)
    for moment in (NOW + timedelta(seconds=round(seconds)) * sign for sign in (1, -1)):
        for text in (formats.relative(moment, NOW), formats.instant(moment)):
            assert typed.moment(text, NOW) == typed.moment(text, NOW, ahead=True) == moment


@pytest.mark.parametrize("text", ["1,5/s", "5/M", "5/month", "5 per", "1.5/s", "5/1 h x", "1/2/3"])
def test_a_rate_that_could_mean_two_things_or_none_is_refused(text):
    with pytest.raises(ValueError):  # noqa: PT011 - the front ends put it into words
        typed.rate(text)


async def test_sealed_content_says_so_and_is_shown_with_the_key(url, web):
    async with Queue(url, cipher=Fernet(Fernet.generate_key())) as queue:

        @queue.register("t")
        async def handler(job):
            await job.emit(await job.step("read", str, "step secret " * 20))
            raise ValueError

        id = (await queue.enqueue("t", "payload secret " * 20, max_attempts=1)).id
        await queue.enqueue("t", "later secret " * 20, delay=3600)
        await drain(queue, raise_errors=False)
        keyed = client_of(create_app(queue, authorize=lambda request: True))
        opened, pending = await keyed.get(f"/jobs/{id}"), await keyed.get("/jobs?status=pending")
    assert "later secret" in words(pending)
    assert "badge sealed" in (await web.get("/jobs?status=pending")).text
    for section in ("payload", "steps", "output"):
        assert "badge sealed" in part(await web.get(f"/jobs/{id}"), "section", section)
        assert "secret" in words(part(opened, "section", section))
    assert "textarea" not in (await web.get(f"/jobs/{id}/edit")).text
