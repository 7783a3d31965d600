import asyncio
import re
import socket

import psycopg
from psycopg.conninfo import conninfo_to_dict

from towpath import NewJob, Ordering, Queue
from towpath.api.core import core_of
from towpath.dashboard import app, create_app
from towpath.storage.calls import work

from tests.dashboard.site import PAGES, addresses, bury, client_of, listed, notice, part, words
from tests.support import ended, reaches, until


async def test_an_empty_database_gets_an_empty_state_on_every_page(web):
    states = ["No queues", "No jobs", "DLQ is empty", "No queues", "No lanes", "No jobs"]
    states += ["No workers", "No schedules", "No quotas", "No lease"]
    for path, state in zip(PAGES, states, strict=True):
        response = await web.get(path)
        assert response.status_code == 200
        assert state in words(response)


async def test_the_overview_has_each_queues_counts_and_charts(queue, web):
    await bury(queue, "a", "b", queue="billing")
    await queue.enqueue_many([NewJob("mail", queue="emails", delay=600)] * 1200)

    page = await web.get("/")
    assert words(part(page, "tr", "queue-billing")).startswith("billing 0 0 0 2 0 0")
    assert words(part(page, "tr", "queue-emails")).startswith("emails 1,200 0 0 0 0 0")
    assert "2 failed runs" in words(part(page, "figure", "failures"))

    page = await web.get("/?queue=emails&span=day")
    assert "Pending 1,200 Runnable 0 Processing 0 Retrying 0 DLQ 0" in words(page)
    assert "None in the last day" in words(part(page, "figure", "failures"))


async def test_the_overview_has_the_doctors_findings(queue, web, sql):
    await queue.enqueue("mail")
    sql("UPDATE towpath.ready SET due_at = now() - interval '1 hour'")
    [finding] = await queue.doctor()
    assert finding.remedy in words(part(await web.get("/"), "section", "attention"))


async def test_a_lane_shows_its_running_deferred_and_waiting_jobs_and_its_head(queue, web):
    @queue.register("sync")
    async def sync(job):
        if job.payload == 0:
            job.move_to_delayed(3600)
        await job.progress({"page": 12})
        async with job.lease("provider", limit=2):
            await asyncio.Event().wait()

    lane = Ordering("acme", concurrency=3)
    added = await queue.enqueue_many(NewJob("sync", n, ordering=lane) for n in range(7))
    await queue.schedule("nightly", NewJob("sync"), cron="0 0 29 2 *", timezone="Europe/Paris")
    await queue.start_worker(concurrency=5)

    async def settled():
        return len(await queue.get_leases()) == 2 and (await queue.get_lanes())[0].deferred == 1

    await until(settled)
    for path in ("/lanes", "/lanes?order=backlog"):
        row = words(part(await web.get(path), "tr", "lane-default:acme"))
        assert row.startswith("acme default 3 of 3 2 1 4 ")
        assert row.endswith(f" {added[1].id} Limits Pause")
    assert f"At the head : Job {added[1].id}" in words(await web.get("/lane?lane=acme"))
    assert "idle" in words(await web.get("/lane?lane=acm"))
    assert '"page": 12' in words(await web.get(f"/jobs/{added[1].id}"))
    assert "was deferred" in words(part(await web.get(f"/jobs/{added[0].id}"), "p", "why"))
    page = await web.get("/workers")
    assert "online" in words(page)
    assert "2 of 5" in words(page)
    assert f"provider held {added[2].id}" in words(await web.get("/leases"))
    assert "nightly 0 0 29 2 * Europe/Paris sync" in words(await web.get("/schedules"))


async def test_jobs_are_filtered_and_paged(queue, web):
    [dead] = await bury(queue, "x")
    many = await queue.enqueue_many([NewJob("mail", queue="emails")] * 60)
    laned = await queue.enqueue("sync", ordering=Ordering("acme"))

    for query, ids in [
        ("status=dlq", [dead]),
        ("type=sync", [laned.id]),
        ("lane=acme", [laned.id]),
    ]:
        assert listed(await web.get(f"/jobs?queue=&{query}")) == ids
    first = await web.get("/jobs?queue=emails")
    [more] = {link for link in addresses(first, "href") if "after=" in link}
    assert listed(first) + listed(await web.get(more)) == [job.id for job in reversed(many)]
    assert (await web.get(f"/jobs?id=%23{dead}+")).headers["location"] == f"/jobs/{dead}"


async def test_a_job_shows_its_payload_result_and_runs_with_tracebacks(queue, web):
    @queue.register("flaky")
    def flaky(job):
        if job.attempt == 1:
            raise KeyError("no such customer")
        return {"receipt": 7}

    added = await queue.enqueue("flaky", {"name": "Zoë"})
    await queue.start_worker()
    await ended(queue, added)

    page = await web.get(f"/jobs/{added.id}")
    assert '"name": "Zoë"' in words(part(page, "section", "payload"))
    assert '"receipt": 7' in words(part(page, "section", "result"))
    assert "Run 2 completed" in words(part(page, "li", "run-2"))
    assert 'in flaky raise KeyError("no such customer")' in words(part(page, "li", "run-1"))


async def test_large_payloads_and_errors_are_cut_and_say_so(queue, web):
    [id] = await bury(queue, "x" * 3_000_000)
    page = await web.get(f"/jobs/{id}")
    assert "Cut after 20,000 characters" in words(page)
    assert "characters cut" in words(part(page, "li", "run-1"))
    for path in (f"/jobs/{id}", "/jobs", "/dlq"):
        assert len((await web.get(path)).content) < 60_000


async def test_a_bad_address_gets_a_page_that_says_what_is_wrong(web):
    for path, status, message in [
        ("/nowhere", 404, "No such page"),
        ("/static/nothing.js", 404, "No such page"),
        ("/jobs/7", 404, "job 7"),
        ("/jobs/seven", 404, "is a number"),
        ("/jobs/" + "9" * 5000, 404, "is a number"),
        ("/jobs?id=seven", 400, "that id or that dedup key"),
        ("/jobs?status=lost", 400, "'lost'"),
        ("/jobs?type=%00", 400, "NUL"),
        ("/jobs?after=junk", 400, "earlier page"),
        ("/dlq?after=WyJ4Il0", 400, "refused"),
        ("/?span=week", 400, "'week'"),
        ("/lane", 400, "lane must be"),
        ("/lanes?prefix=" + "k" * 600, 400, "512 bytes"),
    ]:
        response = await web.get(path)
        assert (response.status_code, message in words(response)) == (status, True), path


async def test_a_database_that_is_down_gets_a_plain_message_with_no_password(tmp_path):
    async with Queue(f"host={tmp_path} user=app password=hunter2") as queue:
        web = client_of(create_app(queue, authorize=lambda request: True))
        responses = [await web.get(path) for path in [*PAGES, "/jobs/1"]]
        for response in [*responses, await web.post("/jobs/1/replay")]:
            assert response.status_code == 503
            assert "The database is not answering" in words(response)
            assert "hunter2" not in response.text


async def test_a_database_that_says_nothing_gets_the_same_message(monkeypatch):
    monkeypatch.setattr(app, "PAGE_TIMEOUT", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        async with Queue(f"host=127.0.0.1 port={silent.getsockname()[1]}") as queue:
            web = client_of(create_app(queue, authorize=lambda request: True))
            assert "No reply came within" in words(await web.get("/"))
            silent.close()


async def test_pages_come_back_with_the_database(web, url, server_url):
    name = conninfo_to_dict(url)["dbname"]
    with psycopg.connect(server_url, autocommit=True) as admin:
        admin.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
        assert (await web.get("/")).status_code == 503
        admin.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS true")
    assert (await web.get("/")).status_code == 200


async def test_what_is_typed_finds_a_job_by_part_of_its_lane_error_or_payload(queue, web):
    [dead] = await bury(queue, "Card expired on 1 May", ordering=Ordering("tenant:acme"))
    await queue.enqueue("doomed", {"order": {"id": 7}}, ordering=Ordering("other"))
    for path, typed in [
        ("/jobs", {"lane": "acme"}),
        ("/jobs", {"lane": "tenant:acme "}),
        ("/jobs", {"search": " card EXPIRED "}),
        ("/jobs", {"type": "doomed ", "status": "dlq", "since": "1h"}),
        ("/dlq", {"error": "card expired"}),
    ]:
        page = await web.get(path, params={"typed": 1, "queue": ""} | typed, follow_redirects=True)
        assert listed(page) == [dead], typed
    assert "so this is a search for 'card expired'" in notice(page)
    assert len(listed(await web.get("/jobs", params={"payload": "order.id=7"}))) == 1
    assert 'write order="7"' in words(await web.get("/jobs", params={"payload": "order=7"}))
    await queue.enqueue("sync", ordering=Ordering("tenant:acme"))
    assert "tenant:acme" in words(part(await web.get("/lanes?search=ACME+"), "section", "lanes"))


async def test_a_list_has_a_count_and_a_way_back(queue, web):
    await queue.enqueue_many([NewJob("mail")] * 160)
    pages = [await web.get("/jobs?type=mail")]
    assert "Jobs 160 jobs" in words(pages[0])

    async def follow(relation):
        [link] = addresses(re.search(f'<a [^>]*rel="{relation}".*?>', pages[-1].text)[0], "href")
        pages.append(await web.get(link))

    for relation in ("next", "next", "next", "prev", "prev", "prev"):
        await follow(relation)
    assert [listed(page) for page in pages] == [listed(page) for page in reversed(pages)]
    assert "Page 4" in words(pages[3])


async def test_online_workers_come_first_with_their_jobs_and_a_lane_names_every_holder(queue, web):
    queue.register("slow", forever)
    added = await queue.enqueue_many([NewJob("slow", ordering=Ordering("k", 3))] * 4)
    await queue.start_worker(concurrency=5)
    await reaches(queue, added[2].id, "processing")
    core = core_of(queue)
    for _ in range(55):
        spec = core.worker._context.spec()
        await core.call(work.stop_worker(await core.call(work.register_worker(None, spec))))
    first = words(part(await web.get("/workers"), "tr", "worker-1"))
    assert " ".join(str(job.id) for job in added[:3]) in first

    await queue.pause()
    holders = part(await web.get("/lane?lane=k"), "section", "holders")
    assert re.findall(r'id="holder-(\d+)"', holders) == [str(job.id) for job in added[:3]]
    assert "queue paused" in words(await web.get("/lanes"))


async def forever(job):
    await asyncio.Event().wait()


async def test_the_longest_backlog_may_be_one_that_its_queues_cap_holds(queue, web):
    queue.register("slow", forever)
    await queue.enqueue_many([NewJob("slow", ordering=Ordering("wide", 100))] * 40)
    await queue.enqueue_many([NewJob("slow", ordering=Ordering("narrow"))] * 5)
    await queue.start_worker(queues=["default"], global_concurrency=1)
    await until(lambda: queue.count_jobs(status="processing"))
    page = await web.get("/lanes?order=backlog")
    assert re.findall(r'id="lane-default:(\w+)"', page.text) == ["wide", "narrow"]


async def test_rare_messages_do_not_hide_the_common_one(queue, web):
    await bury(queue, *["card expired"] * 8, *(f"no order {n}" for n in range(5)))
    assert "8 of those Fatal: card expired" in words(
        part(await web.get("/dlq"), "section", "groups")
    )


async def test_the_doctor_links_a_lane_that_a_dead_job_pauses(queue, web):
    lane = Ordering("acme", on_dlq="pause")
    [dead] = await bury(queue, "x", ordering=lane)
    await queue.enqueue("doomed", ordering=lane)
    links = addresses(part(await web.get("/"), "section", "attention"), "href")
    assert links[:2] == ["/lane?queue=default&lane=acme", f"/jobs/{dead}"]


async def test_a_job_with_no_handler_is_not_said_to_be_due_later(queue, web):
    added = await queue.enqueue("unknown")
    await queue.start_worker()

    async def passed_on():
        return (await queue.get_job(added.id)).waiting_for

    assert await until(passed_on) == "a worker that has its handler"
    for path in ("/jobs", f"/jobs/{added.id}"):
        assert "in 59 min" not in words(await web.get(path))
