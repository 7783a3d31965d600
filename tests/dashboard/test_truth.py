"""An action does what it was offered for, and what a page says of it is true."""

import contextlib
from datetime import UTC, datetime

import pytest

from towpath import Fatal, NewJob, Ordering, Quota, Rate, Step
from towpath.admin.jobs import Jobs
from towpath.model.typed import rate as read_rate
from towpath.model.words import rate as in_words
from towpath.testing import drain

from tests.dashboard.site import addresses, bury, click, form_of, notice, part, problem, words

HOURLY = Quota("llm", tokens=Rate(100, 3600))


async def test_a_button_is_refused_once_its_thing_is_not_as_it_was_shown(queue, web):
    await queue.enqueue("sync", ordering=Ordering("acme"))
    await queue.schedule("nightly", NewJob("report"), every=86400)
    await queue.set_lane("acme", concurrency=2)
    async with queue.spend(HOURLY, tokens=1):
        await queue.set_quota("llm", tokens=Rate(50, 3600))
    paths = "/lane?lane=acme", "/?queue=default", "/quotas", "/schedules"
    lane, overview, quotas, schedules = [await web.get(path) for path in paths]
    await queue.set_lane("acme", concurrency=9)
    await queue.pause()
    await queue.set_quota("llm", tokens=Rate(70, 3600))
    ran = await queue.run_schedule("nightly")
    for page, label, typed, said in [
        (lane, "Clear cap", {}, "a cap of 9"),
        (overview, "Set cap", {"global_concurrency": "3"}, "It is paused now"),
        (quotas, "Clear", {}, "70 per hour for tokens"),
        (schedules, "Run now", {}, f"its last job is {ran.id}"),
    ]:
        told = notice(await click(web, page, label, **typed))
        assert said in told
        assert told.endswith("It was left as it is.")
    assert (await queue.get_lanes())[0].concurrency == 9
    assert (await queue.get_queues())[0].global_concurrency is None
    assert (await queue.get_quotas())[0].limits == {"tokens": Rate(70, 3600)}
    assert await queue.count_jobs(type="report") == 1


async def test_a_resume_does_not_end_a_pause_that_a_dead_job_has_begun_since(queue, web):
    lane = Ordering("acme", on_dlq="pause")
    await queue.pause(lane="acme")
    page = await web.get("/lane?lane=acme")
    await queue.resume(lane="acme")
    [dead] = await bury(queue, "x", ordering=lane)
    assert f"paused by job {dead}" in notice(await click(web, page, "Resume"))
    assert (await queue.get_lanes())[0].paused_by == dead


async def test_a_cancel_is_refused_once_the_status_has_changed(queue, web):
    queue.register("flaky", lambda job: int("x"), retry=3600)
    id = (await queue.enqueue("flaky")).id
    page = await web.get(f"/jobs/{id}")
    question = await click(web, page, "Cancel")
    await drain(queue, raise_errors=False)
    assert "is retrying now" in words(await click(web, page, "Cancel"))
    assert "is retrying now" in notice(await click(web, question, f"Cancel job {id}"))
    assert (await queue.get_job(id)).status == "retrying"


async def test_a_refused_save_keeps_what_was_typed_and_a_colleagues_other_changes(queue, web):
    id = (await queue.enqueue("mail", {"to": "ada"})).id
    form = await web.get(f"/jobs/{id}/edit")
    await queue.update(id, priority=5, queue="slow")
    refused = await click(web, form, "Save", payload="{bob}")
    assert "is not JSON" in problem(refused)
    await click(web, refused, "Save", payload='"bob"')
    job = await queue.get_job(id)
    assert (job.payload, job.priority, job.queue) == ("bob", 5, "slow")

    refused = await click(web, form, "Save", priority="7")
    assert "changed the priority meanwhile, to 5" in problem(refused)
    await click(web, refused, "Save")
    job = await queue.get_job(id)
    assert (job.payload, job.priority, job.queue) == ("bob", 7, "slow")


@pytest.fixture
async def orders(queue):
    """Two orders that are charged and wait for three parts each, and a mail after the first."""

    @queue.register("order")
    async def order(job):
        await job.step(Step("charge", undo="refund"), int)
        await job.join("parts", [NewJob("part", queue="idle")] * 3)

    added = await queue.enqueue_many([NewJob("order")] * 2)
    await queue.enqueue("mail", after=added[0])
    await queue.enqueue("report", after=added[0], allow_failures=True, queue="idle")
    await drain(queue, queues=["default"])
    return [each.id for each in added]


async def test_a_cancel_counts_all_that_it_takes_and_says_so_afterwards(queue, web, orders):
    question = await click(web, await web.get("/jobs?type=order"), "Cancel all that match")
    assert "That is the 2 picked, and 7 more" in words(question)
    assert "The steps of 2 jobs will be undone." in words(question)
    page = await click(web, question, "Cancel 9 jobs")
    assert notice(page).startswith("Cancelled 2 jobs. Also cancelled 7 jobs that descend")
    assert (await queue.stats()).cancelled == 9

    await queue.enqueue("order")
    assert "none to cancel" in notice(await web.get(question.url, follow_redirects=True))


async def test_one_job_and_a_family_are_counted_in_the_same_way(queue, web, orders):
    first, second = orders
    question = await click(web, await web.get(f"/jobs/{first}"), "Cancel")
    assert "Also cancelled 4 jobs" in notice(await click(web, question, "Cancel 5 jobs"))

    question = await click(web, await web.get(f"/jobs/{second}"), "Cancel family")
    page = await click(web, question, "Cancel 4 jobs")
    assert notice(page) == "Cancelled 4 jobs of that family."
    again = await web.post(f"/jobs/{second}/cancel-family", data={"confirmed": "yes"})
    assert (again.status_code, "No job of the family" in words(again)) == (409, True)
    steps = words(part(page, "section", "steps"))
    assert "parts join cancelled" in steps
    assert "charge step undone by job" in steps


async def test_a_replay_that_brings_others_back_asks_first(queue, web):
    @queue.register("order")
    async def order(job):
        await job.join("parts", [NewJob("part", max_attempts=1)] * 2)

    queue.register("part", lambda job: int("x"))
    id = (await queue.enqueue("order")).id
    await drain(queue, raise_errors=False)
    question = await click(web, await web.get(f"/jobs/{id}"), "Replay")
    assert (await queue.stats()).dlq == 3
    assert "Also replayed 2 jobs" in notice(await click(web, question, "Replay 3 jobs"))
    assert (await queue.stats()).dlq == 0


async def test_an_update_takes_dead_jobs_only_if_asked_and_keeps_a_refused_form(queue, web):
    [dead] = await bury(queue, "x")
    alive = await queue.enqueue("doomed")
    question = await click(web, await web.get("/jobs?type=doomed"), "Update all that match")
    assert "Jobs in the DLQ are left out" in words(question)
    refused = await click(web, question, "Update 1 job", priority="high", queue="slow")
    assert "'high'" in problem(refused)
    assert notice(await click(web, refused, "Try again", priority="1,000")) == "Updated 1 job."
    found = {job.id: (job.priority, job.queue) for job in await queue.get_jobs()}
    assert found == {dead: (0, "default"), alive.id: (1000, "slow")}


@pytest.mark.parametrize("verb", ["cancel", "update", "replay", "purge"])
async def test_taking_stock_says_how_far_a_change_got_and_offers_the_rest(queue, web, verb):
    ids = await bury(queue, *"abc")
    path, typed = "/dlq", {}
    if verb in ("cancel", "update"):
        await queue.replay_all()
        path, typed = (
            "/jobs?type=doomed",
            {"priority": "4", "run_at": "2h"} if verb == "update" else {},
        )
    label = f"{verb.capitalize()} all" + " that match" * (path != "/dlq")
    question = await click(web, await web.get(path), label)
    address, fields = form_of(question, f"{verb.capitalize()} 3 jobs")
    if verb == "update":
        await click(web, await web.get(f"/jobs/{ids[0]}/edit"), "Save", **typed)
    else:
        await getattr(queue, verb)(ids[0])
    stock = {"ids": fields["ids"], "take_stock": "yes", **typed}
    rest = await web.post(address, data=stock)
    assert "By now, 1 of the 3 jobs" in words(rest)
    assert " 2 jobs." in notice(await click(web, rest, f"{verb.capitalize()} 2 jobs"))
    assert "By now, 3 of the 3" in notice(
        await web.post(address, data=stock, follow_redirects=True)
    )


async def test_a_job_that_died_of_a_stored_timeout_is_offered_a_rerun_from_there(queue, web):
    calls = []

    @queue.register("order")
    async def order(job):
        await job.step("reserve", calls.append, 1)
        await job.wait_for("approval", timeout=60)

    id = (await queue.enqueue("order")).id
    await drain(queue, skip_timeouts=True, raise_errors=False)
    page = await web.get(f"/jobs/{id}")
    assert "The timeout of its wait for 'approval' is stored" in words(page)
    for listing in (page, await web.get("/dlq")):
        assert not [it for it in addresses(listing, "action") if f"/jobs/{id}/replay" in it]

    again = await click(web, await click(web, page, "Rerun"), f"Rerun job {id}")
    new = (await queue.get_job(id)).rerun_as
    assert (again.url.path, notice(again)) == (f"/jobs/{new}", f"Job {id} is rerun as job {new}.")
    await queue.send_event(new, "approval")
    await drain(queue)
    assert ((await queue.get_job(new)).status, calls) == ("completed", [1])
    # A second operator, whose page is from before that.
    assert f"has been rerun as job {new}" in words(
        await click(web, page, "Rerun from here reserve")
    )


async def test_an_event_that_nothing_waits_for_is_no_plain_success(queue, web):
    id = (await queue.enqueue("order", delay=3600)).id
    page = await click(web, await web.get(f"/jobs/{id}"), "Send event", name="aproval")
    assert "Check the spelling" in notice(page)
    assert 'class="notice warn"' in page.text


async def test_a_lane_counts_the_slots_of_jobs_that_its_queues_cap_holds_back(queue, web, sql):
    await queue.set_queue("default", global_concurrency=1)
    await queue.enqueue_many([NewJob("sync", ordering=Ordering("acme", 3))] * 5)
    sql("SELECT towpath._advance_alone_v1('default')")
    assert " 3 of 3 " in words(part(await web.get("/lanes"), "tr", "lane-default:acme"))
    said = words(await web.get("/lane?lane=acme"))
    assert "Its queue, default , allows 1 at once" in said
    assert "3 jobs with a slot that cannot start" in said


async def test_a_job_shows_how_long_each_step_took_its_failures_and_its_output(queue, web, sql):
    def decline():
        raise Fatal('card "7" declined\n' + "x" * 500)

    @queue.register("order")
    async def order(job):
        with contextlib.suppress(Fatal):
            await job.step("charge", decline)
        await job.step("charge", int)
        await job.emit({"stage": "<b>charged</b>"})
        await job.sleep("rest", 3600)

    id = (await queue.enqueue("order")).id
    await drain(queue)
    assert sql("SELECT count(took) FROM towpath.journal") == [(2,)]
    sql("UPDATE towpath.journal SET took = 90 WHERE occurrence = 1")
    page = await web.get(f"/jobs/{id}")
    assert '1 min 30 s Fatal: card "7" declined' in words(part(page, "tr", "step-step:charge:1"))
    assert "stored" in words(part(page, "tr", "step-step:charge:2"))
    assert "sleeping until in" in words(part(page, "tr", "step-sleep:rest:1"))
    assert '"stage": "<b>charged</b>"' in words(part(page, "section", "output"))


@pytest.mark.parametrize("status", ["pending", "dlq"])
async def test_every_change_that_a_list_offers_exists(queue, web, status):
    await bury(queue, "x")
    await queue.enqueue("mail")
    page = await web.get(f"/jobs?status={status}")
    for address in addresses(part(page, "section", "bulk"), "action"):
        assert (await web.post(address, follow_redirects=True)).status_code == 200, address


def with_parts(queue, parts, **options):
    @queue.register("order")
    async def order(job):
        await job.join("parts", parts, **options)


@pytest.mark.parametrize("page", ["/jobs/{}", "/jobs?type=order"])
async def test_a_cancel_asks_again_if_the_family_has_grown(queue, web, page):
    with_parts(queue, [NewJob("part", queue="idle")] * 24)
    id = (await queue.enqueue("order")).id
    first, second = ("Cancel", f"Cancel job {id}")
    if "?" in page:
        first, second = "Cancel all that match", "Cancel 1 job"
    question = await click(web, await web.get(page.format(id)), first)
    await drain(queue, queues=["default"])
    again = await click(web, question, second)
    assert (await queue.stats()).cancelled == 0
    await click(web, again, "Cancel 25 jobs")
    assert (await queue.get_job(id)).status == "cancelled"


async def test_cancelling_a_child_warns_of_the_join_that_waits_for_it(queue, web):
    with_parts(queue, [NewJob("part", queue="idle")] * 4, fail_fast=True)
    parent = await queue.enqueue("order")
    await drain(queue, queues=["default"])
    child = (await queue.get_jobs(type="part"))[0]
    for id, warns in (child.id, True), (parent.id, False):
        question = await click(web, await web.get(f"/jobs/{id}"), "Cancel")
        assert ("The join of 1 other job will see a failure" in words(question)) is warns


async def test_a_purge_says_what_it_cancels(queue):
    with_parts(queue, [NewJob("part", queue="idle")] * 2)
    order = await queue.enqueue("order")
    await queue.enqueue("mail", after=order)
    await drain(queue, queues=["default"])
    jobs = Jobs(queue)
    assert "That cancels 3 jobs" in (await jobs.rehearse("purge", order.id, family=False)).sentence
    assert "3" in (await jobs.purge(order.id)).sentence.partition("is purged")[2]
    await drain(queue, queues=["default"])
    assert [job.status for job in await queue.get_jobs()] == ["cancelled"] * 3


async def dead_family(queue):
    with_parts(queue, [NewJob("part", max_attempts=1)] * 2)
    queue.register("part", lambda job: int("x"))
    added = await queue.enqueue("order")
    await drain(queue, raise_errors=False)
    return added.id


async def test_save_and_replay_asks_if_other_jobs_would_come_back(queue, web):
    id = await dead_family(queue)
    question = await click(web, await web.get(f"/jobs/{id}/edit"), "Save and replay", priority="3")
    assert ((await queue.get_job(id)).priority, (await queue.stats()).dlq) == (3, 3)
    assert "Also replayed 2 jobs" in notice(await click(web, question, "Replay 3 jobs"))


async def test_a_family_that_has_died_again_is_not_replayed_by_an_old_question(queue, web):
    id = await dead_family(queue)
    question = await click(web, await web.get(f"/jobs/{id}"), "Replay family")
    await queue.replay(id)
    await drain(queue, raise_errors=False)
    assert "has died meanwhile" in notice(await click(web, question, "Replay 3 jobs"))
    assert (await queue.stats()).dlq == 3


async def test_run_now_does_not_skip_a_backoff_that_its_page_did_not_show(queue, web):
    queue.register("flaky", lambda job: int("x"), retry=3600)
    added = await queue.enqueue("flaky", delay=3600)
    page = await web.get(f"/jobs/{added.id}")
    await queue.run_now(added.id)
    await drain(queue, raise_errors=False)
    assert "has run meanwhile" in notice(await click(web, page, "Run now"))
    assert await drain(queue) == []


async def test_a_form_does_not_replace_a_colleagues_new_due_time(queue, web):
    added = await queue.enqueue("mail", delay=3600)
    form = await web.get(f"/jobs/{added.id}/edit")
    await queue.update(added.id, run_at=datetime(2100, 1, 1, tzinfo=UTC))
    assert "Someone else" in words(await click(web, form, "Save", run_at="now"))
    assert (await queue.get_job(added.id)).due_at.year == 2100


@pytest.mark.parametrize("per", [0.0015, 1.25, 90, 5000, 30 * 86400 + 1])
def test_a_printed_rate_is_the_same_when_it_is_typed_back(per):
    assert read_rate(in_words(Rate(5, per))).per == pytest.approx(per, rel=1e-12)
