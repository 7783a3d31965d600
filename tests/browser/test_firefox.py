"""What browsers do differently: Back, a double click and a touch. Playwright cannot drive a stock
Firefox, so this goes through Marionette, from a thread.
"""

import asyncio
import shutil

import pytest
from marionette_driver.marionette import Marionette

from towpath import NewJob

from tests.dashboard.site import bury
from tests.support import PATIENCE, until, until_sync

# Nothing but loopback can be reached: any other address goes to a proxy that is not there.
PREFERENCES = """
user_pref("marionette.port", 0);
user_pref("network.proxy.type", 1);
user_pref("network.proxy.socks", "file:///nonexistent");
user_pref("network.proxy.socks_remote_dns", true);
user_pref("network.proxy.failover_direct", false);
user_pref("network.dns.disabled", true);
"""


class Browser:
    def __init__(self, port):
        self.driver = Marionette("127.0.0.1", port=port, startup_timeout=PATIENCE)
        self.driver.start_session()

    def value(self, selector, attribute="textContent"):
        script = "return document.querySelector(arguments[0])?.[arguments[1]]"
        return self.driver.execute_script(script, [selector, attribute])

    def shows(self, selector, text):
        until_sync(lambda: text in (self.value(selector) or ""))

    def press(self, selector, times=1, pointer="mouse"):
        element = self.driver.find_element("css selector", selector)
        self.driver.execute_script("arguments[0].scrollIntoView({block: 'center'})", [element])
        chain = self.driver.actions.sequence("pointer", pointer, {"pointerType": pointer})
        chain.pointer_move(0, 0, origin=element)
        for _ in range(times):
            chain.pointer_down().pointer_up()
        chain.perform()


@pytest.fixture
def firefox(processes, tmp_path):
    executable = shutil.which("firefox-esr") or shutil.which("firefox")
    assert executable, "Install Firefox."
    (profile := tmp_path / "profile").mkdir()
    (profile / "user.js").write_text(PREFERENCES)
    flags = "--marionette", "--no-remote", "--profile", profile
    processes.start("--headless", *flags, python=executable, env={"HOME": str(tmp_path)})
    port = profile / "MarionetteActivePort"
    browser = Browser(int(until_sync(lambda: port.exists() and port.read_text())))
    yield browser
    browser.driver.delete_session()


async def test_back_a_double_click_and_a_touch(queue, site, firefox):
    first, second, third = await bury(queue, *"abc")

    def filter_and_go_back():
        firefox.driver.navigate(f"{site}/jobs")
        firefox.driver.find_element("css selector", "option[value=completed]").click()
        firefox.press("#filters > button")
        firefox.shows("h1", "0 jobs")
        firefox.driver.go_back()
        firefox.shows("h1", "3 jobs")
        until_sync(lambda: firefox.value("select[name=status]", "value") == "")

    def replay_one_and_purge_the_rest():
        firefox.driver.navigate(f"{site}/dlq")
        firefox.press(f"[aria-label='Replay job {third}']", times=2)
        firefox.shows("#notice", f"Job {third} is replayed.")
        firefox.press("#heading button.danger")
        firefox.shows("h1", "Purge 2 jobs?")
        firefox.press("button.danger", times=2)
        firefox.shows("#notice", "Purged 2 jobs.")
        firefox.driver.go_back()
        firefox.shows("section#jobs", "The DLQ is empty")

    def touch_a_row():
        firefox.driver.navigate(f"{site}/jobs")
        firefox.press(f"#job-{third} [data-label=Type]", pointer="touch")

    for steps in (filter_and_go_back, replay_one_and_purge_the_rest, touch_a_row):
        await asyncio.to_thread(steps)
    assert [await queue.get_job(id) for id in (first, second)] == [None, None]
    await queue.cancel(third)
    [new] = await queue.enqueue_many([NewJob("mail")])
    await until(lambda: asyncio.to_thread(firefox.value, f"#job-{new.id}"))
    assert "cancelled" in firefox.value(f"#job-{third}")
