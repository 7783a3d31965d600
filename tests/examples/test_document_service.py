import importlib
import json
import sys

import pytest
from cryptography.fernet import Fernet
from fastapi.testclient import TestClient

from tests.repair.test_erase import tables_with
from tests.support import PATIENCE, until_sync


@pytest.fixture
def service(url, monkeypatch):
    monkeypatch.setenv("TOWPATH_TEST_DATABASE_URL", url)
    monkeypatch.setenv("DOCUMENTS_KEY", Fernet.generate_key().decode())
    module = importlib.import_module(name := "examples.document_service.app")
    module.queue.configure(url)
    with TestClient(module.app) as client:
        client.queue = module.queue.sync
        yield client
    del sys.modules[name]


def events(client, order):
    lines = client.get(f"{order}/events").text.splitlines()
    return [json.loads(line[6:])["value"] for line in lines if line.startswith("data: ")]


def test_an_order_is_streamed_approved_rerun_and_erased(service, sql, capsys):
    service.post("/acme/7", content="Secret one\r\n\r\nSecret two")
    assert service.post("/acme/7/approval", json=True).json() is True
    *shown, ending = events(service, "/acme/7")
    assert [each for each in shown if "pages" not in each] == ["Secret", "one", "Secret", "two"]
    assert ending == {"status": "completed", "result": ["Secret one", "Secret two"]}
    assert tables_with(sql, "Secret") == set()

    assert service.post("/acme/7/rerun?from_step=page 3").status_code == 409
    again = service.post("/acme/7/rerun?from_step=page 2").json()
    service.post("/acme/7/approval", json=True)
    assert events(service, "/acme/7")[-1] == ending
    assert service.queue.get_job(again).spent["budget:acme"]["pages"] == 1
    assert capsys.readouterr().out == "charged acme:7\n"

    assert service.get("/globex/7/events").status_code == 404
    assert service.delete("/acme").json() == 2


@pytest.mark.parametrize(("pages", "why"), [(1, "turned down"), (51, "budget is spent")])
def test_an_order_that_fails_is_refunded(service, capsys, pages, why):
    id = service.post("/globex/8", content="\n\n" * (pages - 1)).json()
    service.post("/globex/8/approval", json=False)
    assert why in service.queue.wait(id, PATIENCE).last_error
    until_sync(lambda: service.queue.count_jobs(type="refund", status="completed"))
    assert capsys.readouterr().out == "charged globex:8\nrefunded the receipt for globex:8\n"
