"""Finding jobs, changing many, and being told the truth about it."""

import pytest

from towpath import Fatal, NewJob, Ordering, Quota, Rate
from towpath.testing import drain


@pytest.fixture
def dead(queue):
    def fail(job):
        raise Fatal("Card expired")

    queue.register("pay", fail)
    job = queue.sync.enqueue("pay", {"order_id": 1234}, ordering=Ordering("tenant:acme"), dedup="k")
    drain.sync(queue, raise_errors=False)
    return job.id


def test_a_job_is_found_counted_mended_and_replayed(cli, queue, dead):
    queue.sync.enqueue("other", {"order_id": "77"})
    for flags in (["--payload", "order_id=1234"], ["--search", "ACME "], ["--status", "dlq"]):
        assert [job["id"] for job in cli.json("jobs", *flags, "--since", "1h")["items"]] == [dead]
    assert cli("count", "--search", "card expired").stdout == "1\n"
    assert 'write order_id="77"' in cli("jobs", "--payload", "order_id=77").stderr
    assert cli.json("types")["items"][1]["dlq"] == 1

    assert "until `towpath replay" in cli("update", dead, "--set-payload", '{"order_id": 1}').stderr
    cli("replay", dead)
    assert queue.sync.get_job(dead).payload == {"order_id": 1}


def test_many_are_changed_only_after_a_yes_and_never_in_a_dry_run(cli, queue):
    queue.sync.enqueue_many([NewJob("promo")] * 30)
    assert "This would cancel 30 jobs." in cli("cancel", "--type", "promo", "--dry-run").stdout
    assert "add --yes" in cli("cancel", "--type", "promo", code=1).stderr
    assert "or a filter" in cli("cancel", "--yes", code=2).stderr
    assert (
        "Updated 30 jobs." in cli("update", "--type", "promo", "--set-queue", "slow", "-y").stdout
    )
    assert "only in the DLQ" in cli("purge", "--type", "promo", "--yes").stderr
    assert cli.json("cancel", "--queue", "slow", "--yes") == {"count": 30}


def test_a_replay_that_a_dedup_key_blocks_gives_the_reason(cli, queue, dead):
    newer = queue.sync.enqueue("pay", dedup="k")
    said = cli("replay", "--all", "--yes").stdout
    assert f"job {newer.id} is unfinished and has its dedup key" in said


def test_a_lane_is_paused_in_the_queue_that_has_it(cli, queue):
    queue.sync.enqueue("t", queue="mail", ordering=Ordering("acme"))
    assert "of queue 'mail' is paused" in cli("pause", "--lane", "acme").stdout
    assert [(lane.queue, lane.paused) for lane in queue.sync.get_lanes()] == [("mail", True)]
    queue.sync.enqueue("t", queue="sms", ordering=Ordering("acme"))
    assert "Name the one you mean" in cli("resume", "--lane", "acme", code=1).stderr
    assert "Check the spelling" in cli("pause", "--lane", "acne").stderr


def test_a_family_is_shown_sent_an_event_and_cancelled(cli, queue):
    @queue.register("document")
    async def document(job):
        await job.join("pages", [NewJob("page")] * 3)
        await job.wait_for("approval")

    queue.register("page", lambda job: None)
    id = queue.sync.enqueue("document").id
    drain.sync(queue)
    shown = cli("job", id).stdout
    assert "3 of 4 jobs completed" in shown
    assert "waits for the event 'approval'" in shown
    assert "Check the spelling" in cli("send-event", id, "aproval").stderr
    assert cli.json("send-event", id, "approval", '{"ok": true}')["first"]

    later = cli.json("enqueue", "page", "--after", id, "--on-failure", "alert", "--expires", "1h")
    cli("cancel", id, "--family")
    assert queue.sync.get_job(later["id"]).status == "cancelled"
    assert queue.sync.count_jobs(type="alert") == 1


def test_schedules_quotas_and_retention_are_steered(cli, queue):
    queue.sync.schedule("nightly", NewJob("report"), every=86400)
    assert "is paused" in cli("pause-schedule", "nightly").stdout
    assert "paused" in cli("schedules").stdout
    assert cli.json("run-schedule", "nightly")["created"]
    assert cli.json("resume-schedule", "nightly")["changed"]
    assert "nightli" in cli("run-schedule", "nightli", code=1).stderr

    with queue.sync.spend(Quota("llm", tokens=Rate(100, 3600)), tokens=40):
        assert "tokens 40 of 100 100 per hour" in " ".join(cli("quotas").stdout.split())
    assert (
        "900 per minute for tokens (an override)"
        in cli("set-quota", "llm", "tokens=900/min").stdout
    )
    assert "Check the spelling" in cli("set-quota", "llm", "token=none").stderr
    assert "tokens=500/min" in cli("set-quota", "llm", "tokens", code=2).stderr

    cli("set-queue", "default", "--retention", "30d")
    assert queue.sync.get_queues()[0].retention == 30 * 86400
