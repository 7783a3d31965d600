import socket

from playwright.async_api import expect

from tests.support import until


async def test_a_page_follows_through_a_reload_a_killed_worker_and_a_restarted_server(
    page, queue, url, processes
):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    async def serve():
        server = processes.start("-m", "tests.browser.stream_app", url, port)
        await until(lambda: "Uvicorn running" in server.output())
        return server

    added = await queue.enqueue("write", dedup="k")
    server, worker = await serve(), processes.start("-m", "tests.browser.stream_app", url)
    await page.goto(f"http://127.0.0.1:{port}/")
    text = page.locator("#text")
    await expect(text).to_have_text("one two lost")
    await page.reload()
    await expect(text).to_have_text("one two lost")

    worker.kill()
    processes.start("-m", "tests.browser.stream_app", url)
    await expect(text).to_have_text("one two")

    server.kill()
    server.wait()
    await queue.send_event(added.id, "last", "three")
    server = await serve()
    await expect(page.locator("#status")).to_have_text("completed")
    await expect(text).to_have_text("one two three")
    await page.wait_for_function("source.readyState === EventSource.CLOSED")
    await until(lambda: "204 No Content" in server.output())
