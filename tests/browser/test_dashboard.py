import psycopg
import pytest
from playwright.async_api import expect
from psycopg.conninfo import conninfo_to_dict
from starlette.responses import HTMLResponse

from towpath import NewJob, Ordering
from towpath.dashboard.server import standalone_app

from tests.dashboard.site import PAGES, TOKEN, bury

CUT_OFF = """[...document.querySelectorAll(".top nav, .scroll, pre")]
    .filter((box) => box.scrollWidth > box.clientWidth).map((box) => box.className)"""


async def tab_to(page, control):
    for _ in range(60):
        await page.keyboard.press("Tab")
        if await control.evaluate("control => control === document.activeElement"):
            return
    raise AssertionError("Tab never reached the control")


async def test_the_overview_refreshes_without_losing_a_selection(queue, site, page):
    await queue.enqueue_many([NewJob("mail", queue="emails")] * 12)
    await page.goto(site)
    await page.mouse.move(1, 1)  # or it counts as a touch screen, where rows wait to be asked for
    cell = page.locator("#queue-emails [data-label=Pending]")
    await cell.select_text()

    await queue.enqueue_many([NewJob("mail", queue="emails"), NewJob("bill", queue="billing")])
    await expect(page.locator("#counts b").first).to_have_text("14")
    assert await page.evaluate("getSelection().toString()") == "12"
    await expect(page.locator("#holding")).to_contain_text("while text is selected")

    await page.evaluate("getSelection().removeAllRanges()")
    await expect(cell).to_have_text("13")
    await expect(page.locator("#queue-billing")).to_be_visible()


async def test_a_refresh_keeps_typed_text_a_choice_and_the_focus(queue, site, page):
    await queue.enqueue("mail", queue="emails")
    await page.goto(f"{site}/jobs")
    await page.locator("select[name=queue]").select_option("emails")
    await page.get_by_label("Type").fill("half-typ")

    added = await queue.enqueue("bill", queue="billing")
    await expect(page.locator(f"#job-{added.id}")).to_be_visible()
    await expect(page.locator("select[name=queue] option")).to_have_count(3)
    await expect(page.locator("select[name=queue]")).to_have_value("emails")
    await expect(page.get_by_label("Type")).to_have_value("half-typ")
    await expect(page.get_by_label("Type")).to_be_focused()


async def test_rows_stay_put_under_the_pointer(queue, site, page):
    [first] = await bury(queue, "a")
    await page.goto(f"{site}/dlq")
    button = page.get_by_role("button", name=f"Replay job {first}")
    await button.hover()
    place = await button.bounding_box()

    await bury(queue, "b", type="other")
    await expect(page.locator("h1")).to_contain_text("2 jobs")
    assert await button.bounding_box() == place
    await expect(page.locator("#holding")).to_contain_text("holding still")
    await page.mouse.move(0, 0)
    await expect(page.locator("#jobs tbody tr")).to_have_count(2)


async def test_a_group_is_purged_and_a_lane_capped_by_keyboard_alone(queue, site, page):
    await bury(queue, "a", "a")
    await queue.enqueue("sync", ordering=Ordering("acme"))

    async def press(role, name):
        await tab_to(page, page.get_by_role(role, name=name))
        async with page.expect_navigation():
            await page.keyboard.press("Enter")

    await page.goto(site)
    await page.keyboard.press("Tab")
    await expect(page.get_by_role("link", name="Skip to content")).to_be_focused()
    await page.goto(f"{site}/dlq")
    await press("button", "Purge group")
    await expect(page.get_by_role("link", name="Go back")).to_be_focused()
    await press("button", "Purge 2 jobs")
    await expect(page.get_by_role("status")).to_have_text("Purged 2 jobs.")
    await expect(page).to_have_url(f"{site}/dlq")
    assert await queue.get_dlq() == []

    await press("link", "Lanes")
    await press("link", "Limits of acme")
    await tab_to(page, page.get_by_label("Concurrency"))
    await page.keyboard.type("7")
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("status")).to_contain_text("is set: concurrency")
    assert (await queue.get_lanes())[0].concurrency == 7


async def test_long_markup_stays_text_and_no_page_is_wider_than_the_screen(queue, site, page):
    text = "<img src=x id=injected>" + "w" * 400
    [id] = await bury(queue, text, type=text, queue=text, ordering=Ordering(text, on_dlq="pause"))
    await queue.schedule(text, NewJob(text, queue=text), every=3600)
    lane = f"/lane?queue={text}&lane={text}"
    for width in (320, 768, 1024):
        await page.set_viewport_size({"width": width, "height": 700})
        for path in [*PAGES, f"/jobs/{id}", lane, f"/?queue={text}"]:
            assert (await page.goto(site + path)).ok
            assert await page.evaluate("document.documentElement.scrollWidth") == width, path
            assert await page.evaluate(CUT_OFF) == [], (width, path)
            assert await page.locator("#injected").count() == 0


async def test_it_follows_the_systems_light_or_dark_setting(site, page):
    await page.goto(site)
    brightness = "+getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]"
    assert await page.evaluate(brightness) > 200
    await page.emulate_media(color_scheme="dark")
    assert await page.evaluate(brightness) < 50


async def test_an_outage_is_announced_and_the_page_recovers(queue, url, server_url, site, page):
    name = conninfo_to_dict(url)["dbname"]
    await queue.enqueue("mail", queue="emails")
    await page.goto(site)
    with psycopg.connect(server_url, autocommit=True) as admin:
        admin.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
        admin.execute(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = %s", [name]
        )
        await expect(page.get_by_role("alert")).to_contain_text("The database is not answering")
        await expect(page.locator("#queue-emails")).to_be_visible()
        await page.reload()
        await expect(page.locator("h1")).to_have_text("The database is not answering")
        admin.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS true")
    await expect(page.locator("#queue-emails")).to_be_visible()
    await expect(page.get_by_role("alert")).to_be_hidden()


async def test_a_form_on_another_origin_changes_nothing(queue, host, site, page):
    form = f'<form method="post" action="{site}/pause?queue=default"><button>Go</button></form>'
    await page.goto(await host(HTMLResponse(form)))
    await page.get_by_role("button").click()
    await expect(page.locator("h1")).to_have_text("Cross-site request")
    assert await queue.get_queues() == []


async def test_a_visitor_signs_in_goes_back_and_signs_out(queue, host, page):
    await page.goto(await host(standalone_app(queue, token=TOKEN)) + "/workers")
    for token, then in [("wrong", "Sign in"), (TOKEN, "Workers")]:
        await page.get_by_label("token").fill(token)
        async with page.expect_navigation():
            await page.keyboard.press("Enter")
        await expect(page.locator("h1")).to_have_text(then)
    await page.get_by_role("link", name="Leases").click()
    await page.go_back()
    await expect(page.locator("h1")).to_have_text("Workers")
    await page.get_by_role("button", name="Sign out").click()
    await expect(page.locator("h1")).to_have_text("Sign in")


async def test_back_leads_to_pages_that_agree_with_their_addresses(queue, site, page):
    await bury(queue, "a", "b")
    await page.goto(f"{site}/jobs")
    await page.locator("select[name=status]").select_option("completed")
    await page.get_by_role("button", name="Filter").click()
    await expect(page.locator("h1")).to_have_text("Jobs 0 jobs")
    await page.go_back()
    await expect(page.locator("h1")).to_have_text("Jobs 2 jobs")
    await expect(page.locator("select[name=status]")).to_have_value("")

    await page.goto(f"{site}/dlq")
    await page.get_by_role("button", name="Purge all").click()
    await page.get_by_role("button", name="Purge 2 jobs").dblclick()
    await expect(page.get_by_role("status")).to_have_text("Purged 2 jobs.")
    await page.go_back()
    await expect(page.locator("h1")).to_have_text("Dead letter queue")


async def test_a_small_change_keeps_the_place_and_the_focus_and_is_made_once(queue, site, page):
    ids = await bury(queue, *"ab")
    await queue.enqueue_many(NewJob("sync", ordering=Ordering(f"k{n:02}")) for n in range(40))
    await page.goto(f"{site}/lanes")
    await page.get_by_role("button", name="Pause k39").dblclick()
    await expect(page.get_by_role("status")).to_contain_text(
        "Lane 'k39' of queue 'default' is paused"
    )
    await expect(page.locator("[id='lane-default:k39']")).to_be_focused()
    await expect(page.get_by_role("status")).to_be_in_viewport()
    assert await page.evaluate("scrollY") > 500
    assert (await queue.get_lanes(prefix="k39"))[0].paused

    await page.goto(f"{site}/dlq")
    await page.get_by_role("button", name=f"Replay job {ids[1]}").dblclick()
    await expect(page.get_by_role("status")).to_have_text(f"Job {ids[1]} is replayed.")
    await page.mouse.move(0, 0)
    await expect(page.locator("#jobs tbody tr")).to_have_count(1)
    await expect(page.locator(f"#job-{ids[0]}")).to_be_focused()
    assert [job.id for job in await queue.get_dlq()] == ids[:1]


@pytest.mark.parametrize("use", ["hover", "focus", "tap"])
async def test_a_table_in_use_stays_true(queue, site, page, use):
    first, second = await queue.enqueue_many([NewJob("mail")] * 2)
    await page.goto(f"{site}/jobs?status=pending" if use == "hover" else f"{site}/jobs")
    row = page.locator(f"#job-{first.id}")
    await getattr(row.locator("a" if use == "focus" else "[data-label=Type]").first, use)()
    await queue.cancel(second.id)
    third = await queue.enqueue("mail")
    await expect(page.locator(f"#job-{second.id}").get_by_text("pending")).to_have_count(0)
    await expect(page.locator(f"#job-{third.id}")).to_be_visible()
    if use == "focus":
        await expect(row.locator("a").first).to_be_focused()


async def test_a_dead_jobs_page_and_an_untouched_cap_follow_the_database(queue, site, page):
    [id] = await bury(queue, "x", ordering=Ordering("acme"))
    await page.goto(f"{site}/jobs/{id}")
    await queue.replay(id)
    await expect(page.locator("h1 .badge")).to_have_text("pending")
    await page.goto(f"{site}/lane?lane=acme")
    await queue.set_lane("acme", concurrency=9)
    await expect(page.get_by_label("Concurrency")).to_have_value("9")
