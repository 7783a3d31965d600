"""A finger, a keyboard and a second operator, while refreshes arrive and things restart."""

import socket

import psycopg
import pytest
from playwright.async_api import expect

from towpath import NewJob, Ordering, Queue, Rate

from tests.dashboard.site import TOKEN, bury
from tests.faults.cluster import Cluster
from tests.support import until

PHONE = {"width": 390, "height": 800}


async def test_a_refresh_puts_no_other_lanes_button_under_a_finger(queue, site, page):
    await queue.enqueue_many(NewJob("sync", ordering=Ordering(key)) for key in ("b", "c"))
    await page.set_viewport_size(PHONE)
    await page.goto(f"{site}/lanes")
    await page.locator("h1").tap()
    box = await page.get_by_role("button", name="Pause b").bounding_box()
    await queue.enqueue("sync", ordering=Ordering("a"))
    await expect(page.locator("#holding")).to_contain_text("for your finger")
    await page.touchscreen.tap(box["x"] + 5, box["y"] + 5)
    await expect(page.get_by_role("status")).to_contain_text(
        "Lane 'b' of queue 'default' is paused"
    )

    await page.get_by_role("button", name="Show what has changed").tap()
    await expect(page.get_by_role("button", name="Pause a")).to_be_visible()
    assert [lane.key for lane in await queue.get_lanes() if lane.paused] == ["b"]


async def test_a_press_on_a_button_that_has_just_changed_does_nothing_and_says_so(
    queue, site, page
):
    await queue.enqueue("sync", ordering=Ordering("a"))
    await page.goto(f"{site}/lanes")
    # In the page itself, so that no delay of the test's can outlast the button's rest.
    await page.evaluate("""() => new MutationObserver((_, observer) => {
        const button = document.querySelector("[aria-label='Resume a']");
        if (!button) return;
        observer.disconnect();
        const press = { bubbles: true, cancelable: true, detail: 1 };
        button.dispatchEvent(new MouseEvent("click", press));
    }).observe(document.body, { subtree: true, attributes: true })""")
    await queue.pause(lane="a")
    await expect(page.get_by_role("status")).to_contain_text("had just moved or changed")
    assert (await queue.get_lanes())[0].paused


async def test_a_second_or_a_held_enter_presses_nothing_else(queue, site, page):
    await queue.set_lane("acme", concurrency=5, rate=Rate(3, 1))
    await page.goto(f"{site}/lane?lane=acme")
    await page.get_by_role("button", name="Clear cap").press("Enter")
    await expect(page.get_by_role("status")).to_contain_text("concurrency cleared")
    await expect(page.locator("#cap")).to_be_focused()

    await queue.schedule("nightly", NewJob("report"), every=86400)
    await page.goto(f"{site}/schedules")
    posts = []
    page.on("request", lambda request: request.method == "POST" and posts.append(request.url))
    await page.get_by_role("button", name="Run now nightly").focus()
    await page.keyboard.down("Enter")
    await expect(page.get_by_role("status")).to_contain_text("has enqueued job")
    for _ in range(10):
        await page.keyboard.down("Enter")
    await page.keyboard.up("Enter")
    await queue.pause_schedule("nightly")
    await expect(page.get_by_role("button", name="Resume nightly")).to_be_visible()
    assert (len(posts), await queue.count_jobs(type="report")) == (1, 1)


async def test_the_keyboard_keeps_its_row_and_is_near_the_next_page(queue, site, page):
    added = await queue.enqueue_many([NewJob("mail")] * 60)
    await page.goto(f"{site}/jobs?status=pending")
    await page.get_by_role("button", name="Update all that match").focus()
    await page.keyboard.press("Tab")
    await expect(page.locator(":focus")).to_have_text("Next page")

    link = page.locator(f"#job-{added[30].id} a").first
    await link.focus()
    top = (await link.bounding_box())["y"]
    await queue.cancel(added[30].id)
    *_, newest = await queue.enqueue_many([NewJob("mail")] * 5)
    await expect(page.locator(f"#job-{newest.id}")).to_be_attached()
    await expect(page.locator(f"#job-{added[30].id}")).to_have_class("gone")
    await expect(link).to_be_focused()
    assert (await link.bounding_box())["y"] == pytest.approx(top, abs=2)
    await page.keyboard.press("Tab")
    await expect(page.locator(f"#job-{added[29].id} a").first).to_be_focused()
    await expect(page.locator(f"#job-{added[30].id}")).to_have_count(0)


async def test_of_two_people_who_act_on_one_job_the_second_is_told(queue, site, page):
    [id] = await bury(queue, "x")
    other = await page.context.browser.new_page()
    for each in (page, other):
        await each.goto(f"{site}/jobs/{id}")
    await other.get_by_role("button", name="Purge").click()
    await page.get_by_role("button", name="Replay").click()
    await expect(page.get_by_role("status")).to_have_text(f"Job {id} is replayed.")
    await other.get_by_role("button", name=f"Purge job {id}").click()
    await expect(other.get_by_role("status")).to_contain_text("is pending now")
    assert (await queue.get_job(id)).status == "pending"


async def test_a_press_during_a_slow_change_is_not_dropped_in_silence(queue, url, site, page):
    await queue.enqueue_many(NewJob("t", queue=name) for name in "ab")
    await queue.set_queue("a", require_ordering=False)
    await page.goto(f"{site}/queues")
    with psycopg.connect(url) as holder:
        holder.execute("SELECT FROM towpath.queue WHERE name = 'a' FOR UPDATE")
        await page.get_by_role("button", name="Pause a").click()
        await page.get_by_role("button", name="Pause b").click()
        await expect(page.get_by_role("status")).to_contain_text("this one was not sent")
    await expect(page.get_by_role("status")).to_contain_text("Queue 'a' is paused")
    await expect(page.get_by_role("status")).to_contain_text("meanwhile was not sent")
    assert [each.paused for each in await queue.get_queues()] == [True, False]


async def test_bad_input_stays_in_its_form_and_a_success_does_not_stay(queue, site, page):
    await queue.enqueue("mail")
    await page.clock.install()
    await page.goto(f"{site}/?queue=default")
    rate = page.get_by_label("Rate")
    await rate.fill("lots")
    await rate.press("Enter")
    await expect(page.locator("#rate .problem")).to_contain_text("'lots'")
    await expect(rate).to_have_value("lots")
    await rate.fill("40,000 per minute")
    await rate.press("Enter")
    await expect(page.get_by_role("status")).to_contain_text("a rate of 40,000 per minute")
    await expect(page.locator(".problem")).to_have_count(0)
    await page.clock.fast_forward(11_000)
    await expect(page.locator("#notice")).to_be_empty()


async def test_exact_times_are_a_press_away(queue, site, page):
    await queue.enqueue("mail")
    await page.goto(f"{site}/jobs")
    await page.get_by_role("button", name="Exact times").click()
    await expect(page.locator("time").first).to_contain_text("UTC")
    await page.reload()
    await expect(page.locator("time").first).to_contain_text("UTC")


@pytest.mark.parametrize("restarted", ["dashboard", "database"])
async def test_a_restart_in_a_bulk_change_leaves_a_true_count(page, processes, restarted):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    async def serve():
        variables = {"TOWPATH_DATABASE_URL": cluster.url, "TOWPATH_DASHBOARD_TOKEN": TOKEN}
        server = processes.start("-m", "towpath", "dashboard", "--port", port, env=variables)
        await until(lambda: f":{port}" in server.output())
        return server

    async def has_cancelled(count):
        return (await queue.stats()).cancelled == count

    with Cluster() as cluster:
        async with Queue(cluster.url) as queue:
            await queue.enqueue_many([NewJob("promo")] * 4500)
            server = await serve()
            await page.set_extra_http_headers({"Authorization": f"Bearer {TOKEN}"})
            await page.goto(f"http://127.0.0.1:{port}/jobs?type=promo")
            await page.get_by_role("button", name="Cancel all that match").click()
            # The change passes over these, and then waits for them.
            holder = psycopg.connect(cluster.url)
            holder.execute("SELECT FROM towpath.job ORDER BY id LIMIT 700 FOR UPDATE")
            await page.get_by_role("button", name="Cancel 4,500 jobs").click()
            await until(lambda: has_cancelled(3800))
            if restarted == "dashboard":
                server.kill()
                server.wait()
            else:
                cluster.crash()
            await expect(page.get_by_role("status")).to_contain_text("No answer came")
            holder.close()
            if restarted == "dashboard":
                await serve()
            else:
                cluster.start()
            await expect(page.locator("form p").first).to_contain_text(
                "By now, 3,800 of the 4,500 jobs are cancelled."
            )
            await page.get_by_role("button", name="Cancel 700 jobs").click()
            await expect(page.get_by_role("status")).to_have_text("Cancelled 700 jobs.")
            assert await has_cancelled(4500)
