"""Following, rerunning, erasing and resealing from the command line."""

import json

import pytest
from cryptography.fernet import Fernet

from towpath import Queue
from towpath.testing import drain


@pytest.fixture
async def done(queue):
    @queue.register("write")
    async def write(job):
        await job.step("words", job.emit, "\x1b[2Jhello")
        await job.emit({"n": 2})

    added = await queue.enqueue("write", dedup="order:7=a", queue="docs", headers={"customer": "7"})
    await drain(queue)
    return added.id


def test_a_job_is_shown_and_followed_by_its_key(cli, done):
    key = "write@docs=order:7=a"
    assert '2  {"n": 2}' in cli("job", key).output
    assert [it["number"] for it in cli.json("job", key)["output"]] == [1, 2]
    followed = cli("job", key, "--follow").output
    assert ("[words]" in followed, "\x1b" in followed) == (True, False)
    assert followed.endswith("ended: completed\n")
    lines = map(json.loads, cli("job", done, "-f", "--json").output.splitlines())
    assert [it["kind"] for it in lines] == ["output", "output", "ended"]
    assert "in the queue 'default'" in cli("cancel", "write=order:7=a", code=1).output


def test_rerun_and_erase(cli, done):
    assert 'It has "words"' in cli("rerun", done, "--from", "word", code=1).output
    again = cli.json("rerun", done, "--from", "words")["id"]
    assert "Nothing was added" in cli("rerun", done).output
    assert cli.json("job", again)["rerun_of"] == done

    assert "Give either" in cli("erase", code=2).output
    assert "add --yes" in cli("erase", "--header", "customer=7", code=1).output
    assert "a name and its value" in cli("erase", "--header", "7", code=1).output
    assert cli.json("count", "--header", "customer=7") == {"count": 2}
    assert "Erased 2 jobs" in cli("erase", done).output


def test_reseal_fails_while_a_key_is_missing(cli, url, towpath, write_app):
    key = Fernet.generate_key()
    with Queue(url, cipher=Fernet(key)) as queue:
        added = queue.sync.enqueue("t", "secret")
    assert cli.json("job", added.id)["payload"] == "sealed"
    assert "has no cipher" in cli("reseal", code=1).output
    for each, code, words in [(Fernet.generate_key(), 1, "1 could not"), (key, 0, "keys can go")]:
        source = (
            f"from cryptography.fernet import Fernet\nqueue = towpath.Queue(cipher=Fernet({each}))"
        )
        write_app(source, f"app{code}.py")
        process = towpath("reseal", "--app", f"app{code}:queue")
        assert (process.wait(), words in process.output()) == (code, True)


def test_jobs_from_a_file_are_sealed(url, sql, towpath, write_app, tmp_path):
    key = Fernet.generate_key()
    write_app(
        f"from cryptography.fernet import Fernet\nqueue = towpath.Queue(cipher=Fernet({key}))"
    )
    (tmp_path / "jobs.jsonl").write_text('"secret 1"\n"secret 2"\n')
    process = towpath("enqueue", "t", "--file", "jobs.jsonl", "--app", "app:queue")
    assert process.wait() == 0, process.output()
    assert sql("SELECT count(*) FROM towpath.job WHERE payload::text !~ 'secret'") == [(2,)]
    with Queue(url, cipher=Fernet(key)) as queue:
        assert [job.payload for job in queue.sync.get_jobs()] == ["secret 2", "secret 1"]


async def test_a_cancel_says_in_advance_and_afterwards_what_it_takes_along(cli, queue):
    first = await queue.enqueue("order")
    await queue.enqueue("mail", after=first)
    asked = cli("cancel", "--type", "order", code=1).output
    assert "This would cancel 2 jobs. That is the 1 picked, and 1 more" in asked
    assert "Cancelled 1 job. Also cancelled 1 job" in cli("cancel", "--type", "order", "-y").output
    assert "No job of the family" in cli("replay", first.id, "--family", code=1).output
