"""Server-sent events. tests/browser has them in a real browser."""

import httpx
import pytest
from starlette.applications import Starlette
from starlette.routing import Route

from towpath import JobKey, Queue
from towpath.integrations import sse
from towpath.integrations.starlette import follow_response
from towpath.testing import drain

KEY = JobKey("t", "k")


@pytest.fixture
async def done(queue):
    @queue.register("t")
    async def handler(job):
        await job.emit("a\n\ndata: b")
        await job.step("s", job.emit, job.payload)
        return 3

    added = await queue.enqueue("t", "mine", dedup="k")
    await drain(queue)
    return added.id


def expected(id, after=0):
    events = [
        f'id: {id}:1\nevent: output\ndata: {{"value":"a\\n\\ndata: b","step":null}}',
        f'id: {id}:2\nevent: output\ndata: {{"value":"mine","step":"s"}}',
        f"id: {id}:end\nevent: ended\ndata: "
        '{"value":{"status":"completed","result":3},"step":null}',
    ]
    return "".join(f"{each}\n\n" for each in ["retry: 1000", *events[after:]])


async def get(queue, job, last=None):
    async def events(request):
        return await follow_response(request, queue, job)

    transport = httpx.ASGITransport(Starlette(routes=[Route("/", events)]))
    async with httpx.AsyncClient(transport=transport, base_url="http://test") as client:
        return await client.get("/", headers={"Last-Event-ID": last} if last else {})


async def test_it_goes_on_from_the_last_event_and_says_when_all_is_sent(queue, done):
    response = await get(queue, done)
    assert response.headers["content-type"].startswith("text/event-stream")
    assert response.text == expected(done)
    assert (await get(queue, done, f"{done}:1")).text == expected(done, 1)
    assert (await get(queue, done, f"{done}:end")).status_code == 204
    assert (await get(queue, 404)).status_code == 404


async def test_the_header_keeps_a_key_on_its_job_and_opens_no_other(queue, done):
    other = await queue.enqueue("t", "theirs", dedup="other")
    await drain(queue)
    for last in (f"{other.id}:0", "9" * 30 + ":1", "nonsense"):
        for job in (done, KEY):
            assert (await get(queue, job, last)).text == expected(done)
    await queue.rerun(done)
    assert (await get(queue, KEY, f"{done}:1")).text == expected(done, 1)


async def test_a_quiet_stream_is_kept_alive(queue, monkeypatch):
    monkeypatch.setattr(sse, "KEEP_ALIVE", 0.01)
    chunks = (await sse.open_stream(queue, (await queue.enqueue("t")).id, None)).chunks()
    assert [await anext(chunks) for _ in range(3)][1:] == [b":\n\n"] * 2
    await chunks.aclose()


async def test_in_an_outage_the_browser_is_told_to_come_back(url, outage):
    async with Queue(url, database_timeout=0.2) as queue:
        with outage():
            response = await get(queue, 1)
    assert (response.status_code, response.text) == (200, "retry: 1000\n\n")
