import asyncio

import pytest

from towpath import NewJob, Ordering, Quota, Rate
from towpath.dashboard import create_app
from towpath.testing import drain

from tests.dashboard.site import (
    addresses,
    bury,
    click,
    client_of,
    form_of,
    notice,
    part,
    problem,
    words,
)

YES = {"confirmed": "yes"}


async def press(web, address, data=None):
    return await web.post(address, data=data, follow_redirects=True)


async def in_dlq(queue):
    return sorted(job.id for job in await queue.get_dlq())


async def test_a_job_is_run_now_then_cancelled_and_purged_after_a_confirmation(queue, web):
    id = (await queue.enqueue("mail", delay=3600)).id
    page = await click(web, await web.get(f"/jobs/{id}"), "Run now")
    assert notice(page).startswith(f"Job {id} is due now")
    job = await queue.get_job(id)
    assert job.due_at < job.scheduled_for

    question = await click(web, page, "Cancel")
    assert (await queue.get_job(id)).status == "pending"
    page = await click(web, question, f"Cancel job {id}")
    assert (await queue.get_job(id)).status == "cancelled"

    question = await click(web, page, "Purge")
    page = await click(web, question, f"Purge job {id}")
    assert (page.url.path, await queue.get_job(id)) == ("/jobs", None)
    assert notice(page) == f"Job {id} is purged."


async def test_a_script_needs_no_page_and_is_told_by_the_status_when_it_is_too_late(queue, web):
    [id] = await bury(queue, "x")
    assert "is replayed" in words(await press(web, f"/jobs/{id}/replay"))
    again = await press(web, f"/jobs/{id}/replay")
    assert again.status_code == 409
    assert "Only a job in the DLQ" in words(again)
    await press(web, f"/jobs/{id}/purge", YES)
    assert await queue.get_job(id) is None


async def test_a_job_that_has_changed_since_it_was_shown_is_left_alone(queue, web):
    [id] = await bury(queue, "x")
    page = await web.get(f"/jobs/{id}")
    question = await click(web, page, "Purge")
    await queue.replay(id)
    assert "is pending now" in words(await click(web, page, "Purge"))
    assert "is pending now" in notice(await click(web, question, f"Purge job {id}"))

    await bury(queue)
    assert "back in the DLQ" in notice(await click(web, question, f"Purge job {id}"))
    assert "back in the DLQ" in notice(await click(web, page, "Replay"))
    assert (await queue.get_job(id)).status == "dlq"


async def test_a_purge_takes_only_the_jobs_that_it_counted(queue, web):
    first, again = await bury(queue, "x", "x")
    question = await click(web, await web.get("/dlq"), "Purge all")
    await queue.replay(again)
    later = await bury(queue, *["x"] * 25)
    page = await click(web, question, "Purge 2 jobs")
    assert notice(page) == "Purged 1 job. 1 job no longer matched by then."
    assert (await queue.get_job(first), await in_dlq(queue)) == (None, [again, *later])


async def test_a_change_that_is_sent_twice_is_made_once_and_says_so_both_times(queue, web):
    one, *_ = await bury(queue, "a", "b", "b")
    await queue.schedule("nightly", NewJob("report"), every=86400)
    dlq, schedules = await web.get("/dlq"), await web.get("/schedules")
    question = await click(web, dlq, "Purge group doomed, Fatal: b")
    for page, label, said in [
        (dlq, f"Replay job {one}", f"Job {one} is replayed."),
        (question, "Purge 2 jobs", "Purged 2 jobs."),
        (schedules, "Run now nightly", "Schedule 'nightly' has enqueued job"),
    ]:
        address, fields = form_of(page, label)
        first, second = await asyncio.gather(*(web.post(address, data=fields) for _ in "12"))
        assert first.headers["set-cookie"] == second.headers["set-cookie"]
        assert said in notice(await click(web, page, label))
    assert await queue.count_jobs(type="report") == 1

    other_process = client_of(create_app(queue, authorize=lambda request: True))
    assert "was replayed already" in notice(await click(other_process, dlq, f"Replay job {one}"))
    assert "done already" in notice(await click(other_process, question, "Purge 2 jobs"))


async def test_a_replay_that_a_dedup_key_blocks_says_so(queue, web):
    [dead] = await bury(queue, "x", dedup="k")
    newer = await queue.enqueue("doomed", dedup="k")
    dlq = await web.get("/dlq")
    reason = f"Job {dead} was not replayed, because job {newer.id} is unfinished and has its dedup"
    assert reason in notice(await click(web, dlq, f"Replay job {dead}"))
    assert reason in notice(await click(web, await click(web, dlq, "Replay all"), "Replay 1 job"))


async def test_jobs_that_a_filter_finds_are_moved_and_cancelled(queue, web):
    await queue.enqueue_many(NewJob("promo", {"batch": n % 2}) for n in range(10))
    assert "all that match" not in words(await web.get("/jobs"))
    page = await web.get("/jobs?payload=batch%3D1")
    question = await click(web, page, "Update all that match")
    await click(web, question, "Update 5 jobs", priority="-5", queue=" slow ")
    assert {(job.priority, job.payload["batch"]) for job in await queue.get_jobs(queue="slow")} == {
        (-5, 1)
    }
    question = await click(web, page, "Cancel all that match")
    late = await queue.enqueue("promo", {"batch": 1})
    assert notice(await click(web, question, "Cancel 5 jobs")) == "Cancelled 5 jobs."
    assert (await queue.get_job(late.id)).status == "pending"
    assert (await press(web, "/jobs/cancel", YES)).status_code == 400


async def test_a_dead_jobs_payload_is_mended_and_replayed_and_no_typing_is_lost(queue, web):
    [id] = await bury(queue, "\x1b\u202e")
    form = await web.get(f"/jobs/{id}/edit")
    assert "no field was changed" in notice(await click(web, form, "Save"))
    refused = await click(web, form, "Save and replay", payload='{"to": ada}')
    assert "is not JSON" in words(refused)
    assert form_of(refused, "Save")[1]["payload"] == '{"to": ada}'

    await queue.update(id, payload="someone else's", priority=3)
    refused = await click(web, refused, "Save and replay", payload='{"to": "ada"}')
    assert "Someone else has changed" in words(refused)
    page = await click(web, refused, "Save and replay", priority="3")
    assert notice(page) == f"Job {id} has a new payload. Job {id} is replayed."
    job = await queue.get_job(id)
    assert (job.status, job.payload, job.priority) == ("pending", {"to": "ada"}, 3)


async def test_a_family_is_shown_sent_an_event_and_cancelled(queue, web):
    @queue.register("document")
    async def document(job):
        await job.step("split", lambda: 30)
        await job.wait_for("approval")
        await job.join("pages", [NewJob("page", queue="idle")] * 30)

    id = (await queue.enqueue("document")).id
    await drain(queue, queues=["default"])
    page = await web.get(f"/jobs/{id}")
    assert "split step stored" in words(part(page, "section", "steps"))
    assert "is not JSON" in problem(await click(web, page, "Send event", value="{"))
    assert "has been sent the event 'approval'" in notice(await click(web, page, "Send event"))

    await drain(queue, queues=["default"])
    page = await web.get(f"/jobs/{id}")
    assert "0 of 31 jobs completed" in words(page)
    assert "all 30 children" in words(page)
    [child] = await queue.get_jobs(1, parent=id)
    assert f"Parent {id}" in words(await web.get(f"/jobs/{child.id}"))
    await click(web, await click(web, page, "Cancel family"), "Cancel 31 jobs")
    assert (await queue.get_family(id)).cancelled == 31


async def test_a_schedule_is_paused_and_a_quota_overridden(queue, web):
    await queue.schedule("nightly", NewJob("report"), every=86400)
    page = await click(web, await web.get("/schedules"), "Pause nightly")
    assert (await queue.get_schedules())[0].paused
    await click(web, page, "Resume nightly")
    assert not (await queue.get_schedules())[0].paused

    async with queue.spend(Quota("llm", tokens=Rate(100, 3600)), tokens=40, cents=2):
        page = await web.get("/quotas")
    assert "tokens 40 of 100 100 per hour 40" in words(page)
    label = "Set the limit on tokens of llm"
    assert "500/min" in problem(await click(web, page, label, **{"limits.tokens": "lots"}))
    page = await click(web, page, label, **{"limits.tokens": " 900 / min"})
    assert (await queue.get_quotas())[0].limits == {"tokens": Rate(900, 60)}
    await click(web, page, "Clear")
    assert (await queue.get_quotas())[0].limits == {"tokens": Rate(100, 3600)}


async def test_clearing_an_override_says_what_is_left(queue, web):
    await queue.enqueue("sync", ordering=Ordering("acme", 2))
    await queue.set_lane("acme", concurrency=5, rate=Rate(3, 1))
    page = await click(web, await web.get("/lane?lane=acme"), "Clear cap")
    assert "cap of 2 (from its jobs) and a rate of 3 per second (an override)" in notice(page)
    assert "no rate" in notice(await click(web, page, "Clear rate"))

    await queue.start_worker(queues=["default"], global_concurrency=7)
    await queue.set_queue("default", global_concurrency=1)
    page = await click(web, await web.get("/?queue=default"), "Clear cap")
    assert "a cap of 7, which an online worker asks for" in notice(page)


async def test_a_group_is_replayed_or_purged_after_a_confirmation_and_no_other_is(queue, web):
    ids = await bury(queue, "a & b", "a & b", "a & b", "c", "c", "d")
    actions = addresses(part(await web.get("/dlq"), "section", "groups"), "action")
    replay_first, purge_second = actions[0], actions[3]

    assert "Replay 3 jobs?" in words(await press(web, replay_first))
    question = await press(web, purge_second)
    assert "Purge 2 jobs?" in words(question)
    assert await in_dlq(queue) == ids

    assert "Purged 2 jobs." in words(await press(web, addresses(question, "action")[0], YES))
    assert "Replayed 3 jobs." in words(await press(web, replay_first, YES))
    assert await in_dlq(queue) == ids[5:]
    assert (await queue.stats()).pending == 3


async def test_an_empty_or_misspelt_filter_does_not_widen_a_purge(queue, web):
    ids = await bury(queue, "a")
    for query in ("type=", "error=", "typ=other"):
        await press(web, f"/dlq/purge?{query}", YES)
    assert await in_dlq(queue) == ids
    assert "Purge 1 job?" in words(await press(web, "/dlq/purge"))
    await press(web, "/dlq/purge", YES)
    assert await in_dlq(queue) == []


async def test_a_lane_with_any_key_is_paused_resumed_and_capped(queue, web):
    key = "../a b/é?x=1&y#z%2F+\r\n"
    await queue.enqueue("sync", queue="q/1", ordering=Ordering(key, concurrency=2))
    [address] = {a for a in addresses(await web.get("/lanes"), "href") if a.endswith("%0A")}

    async def state():
        [lane] = await queue.get_lanes()
        return lane.paused, lane.concurrency, lane.rate

    page = await click(web, await web.get(address), "Pause")
    page = await click(web, page, "Set cap", concurrency="5")
    page = await click(web, page, "Set rate", rate="1,000 per hour")
    assert await state() == (True, 5, Rate(1000, 3600))
    for bad in ("", "0", "-1", "2.5", "2,5", "many", "9" * 12):
        assert (await click(web, page, "Set cap", concurrency=bad)).status_code == 400
    assert await state() == (True, 5, Rate(1000, 3600))

    for label in ("Resume", "Clear cap", "Clear rate"):
        page = await click(web, page, label)
    assert await state() == (False, 2, None)


async def test_a_queue_is_paused_resumed_and_capped(queue, web):
    await queue.enqueue("mail", queue="emails")
    page = await click(web, await web.get("/?queue=emails"), "Pause")
    page = await click(web, page, "Set cap", global_concurrency="4")
    page = await click(web, page, "Set rate", rate="100/day")
    [info] = await queue.get_queues()
    assert (info.paused, info.global_concurrency, info.rate) == (True, 4, Rate(100, 86400))

    await click(web, await click(web, page, "Resume"), "Clear cap")
    [info] = await queue.get_queues()
    assert (info.paused, info.global_concurrency) == (False, None)


@pytest.mark.parametrize(
    ("address", "form"),
    [
        ("/pause", {}),
        ("/pause?name=mail", {}),
        ("/pause?queue=mail&lnae=a", {}),
        ("/pause", {"queue": ""}),
        ("/pause?queue=mail", {"lane": ""}),
        ("/pause?queue=mail", {"clear": "queue"}),
    ],
)
async def test_an_empty_or_misspelt_field_pauses_nothing(queue, web, address, form):
    await queue.enqueue("t", queue="mail")
    assert (await press(web, address, form)).status_code == 400
    assert [(each.name, each.paused) for each in await queue.get_queues()] == [("mail", False)]


async def test_clearing_keeps_to_the_queue_that_the_form_names(queue, web):
    for name in ("default", "mail"):
        await queue.set_lane("a", queue=name, concurrency=5)
    assert (await press(web, "/set-lane?key=a", {"qeue": "x", "clear": "rate"})).status_code == 400
    await press(web, "/set-lane?key=a", {"queue": "mail", "clear": "concurrency"})
    assert [lane.queue for lane in await queue.get_lanes() if lane.overridden] == ["default"]
