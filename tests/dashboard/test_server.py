import re
import signal
import socket
import time

import httpx
import pytest

from towpath import ConfigurationError, InvalidInput, Queue
from towpath.dashboard.server import serve, standalone_app

from tests.dashboard.site import TOKEN, addresses, client_of, words
from tests.support import PATIENCE, until_sync

PROGRAM = """
import sys, towpath, towpath.dashboard.server
towpath.dashboard.server.serve(towpath.Queue(sys.argv[1]), port=0)
"""


def test_it_serves_on_loopback_until_interrupted(url, processes):
    process = processes.start("-c", PROGRAM, url)
    address = until_sync(lambda: re.search(r"http://127\.0\.0\.1:\d+/\S+", process.output()))[0]
    with httpx.Client(trust_env=False, timeout=PATIENCE, follow_redirects=True) as web:
        for without in (address.partition("?")[0], address[:-1]):
            assert web.get(without).status_code == 401
        page = web.get(address)
        assert ("No queues yet" in page.text, page.url.query) == (True, b"")
    process.send_signal(signal.SIGINT)
    assert process.wait(PATIENCE) == 0
    assert "Traceback" not in process.output()


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "0"])
def test_another_address_is_refused_without_a_token(host):
    with pytest.raises(InvalidInput, match="needs a token"):
        serve(Queue(), host=host, port=0)


@pytest.mark.parametrize("token", ["", "hunter2", " " * 20])
def test_a_short_token_is_refused_and_not_shown(token):
    with pytest.raises(InvalidInput, match="at least 16") as refusal:
        serve(Queue(), port=0, token=token)
    assert "hunter2" not in str(refusal.value)


def test_a_port_that_is_taken_gets_a_plain_error():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(ConfigurationError, match=f"port {port}"):
            serve(Queue(), port=port)


async def test_a_visitor_signs_in_with_the_token_and_lands_where_they_were_going(queue):
    web = client_of(standalone_app(queue, token=TOKEN, read_only=True), "https://ops.example")
    page = await web.get("/jobs?status=dlq")
    assert page.status_code == 401
    [sign_in] = addresses(page, "action")

    page = await web.post(sign_in, data={"token": "é" * 20})
    assert "not the token" in words(page)
    assert addresses(page, "action") == [sign_in]
    assert (await web.get("/")).status_code == 401

    response = await web.post(sign_in, data={"token": TOKEN + "\n"})
    assert response.headers["location"] == "/jobs?status=dlq"
    cookie = response.headers["set-cookie"]
    assert TOKEN not in cookie
    assert {"HttpOnly", "Secure", "SameSite=lax"} <= set(cookie.split("; "))
    assert (await web.get("/")).status_code == 200


async def test_a_bearer_of_the_token_is_let_in(queue):
    web = client_of(standalone_app(queue, token=TOKEN))
    for given, status in [(f"Bearer {TOKEN}", 200), (f"Bearer {TOKEN[:-1]}", 401), ("Bearer", 401)]:
        assert (await web.get("/", headers={"Authorization": given})).status_code == status
    assert (await web.post("/pause?queue=default")).status_code == 401
    assert await queue.get_queues() == []


async def test_a_copy_of_the_cookie_expires_too(queue, monkeypatch):
    app = standalone_app(queue, token=TOKEN)
    signed_in = await client_of(app).post("/sign-in", data={"token": TOKEN})
    cookie, _, rest = signed_in.headers["set-cookie"].partition(";")
    assert "Max-Age=43200" in rest
    assert (await client_of(app).get("/", headers={"Cookie": cookie})).status_code == 200
    later = time.time() + 43201
    monkeypatch.setattr(time, "time", lambda: later)
    for each in (cookie, cookie.replace("=", "=9", 1)):
        assert (await client_of(app).get("/", headers={"Cookie": each})).status_code == 401
