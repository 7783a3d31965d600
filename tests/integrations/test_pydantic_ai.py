import asyncio

import pytest
from pydantic_ai import Agent
from pydantic_ai.models.test import TestModel

from towpath.integrations.pydantic_ai import TowpathDurability

from tests.integrations.agent_app import make_queue
from tests.repair.test_output import clean, followed
from tests.support import PATIENCE, ended, reaches, until

ASKED = {"approve": "approve pay", "tool": "refund", "args": {"what": "order 1 and order 2"}}


async def test_a_killed_worker_repeats_only_the_request_that_it_was_in(url, processes, tmp_path):
    async with make_queue(url, tmp_path) as queue:
        added = await queue.enqueue("ask", "Where are my orders?")
        dying = processes.start("-m", "tests.integrations.agent_app", url, tmp_path)
        async with asyncio.timeout(PATIENCE):
            asked = await anext(queue.follow(added.id))
        await reaches(queue, added.id, "pending")  # it holds no worker while it waits
        await queue.send_event(added.id, asked.value["approve"], True)
        await until(dying.poll)
        await queue.start_worker(recovery_interval=0.1)

        job = await ended(queue, added)
        assert job.result == "It says: refunded order 1 and order 2"
        assert sorted((tmp_path / "ledger").read_text().splitlines()) == [
            *["look up 1", "look up 2", "model 0", "model 1", "model 2", "model 2", "refund"]
        ]
        texts = [{"text": "It says: "}, {"text": "refunded order 1 and order 2"}]
        assert clean(await followed(queue, added.id)) == [ASKED, *texts]
        # The estimate of the request that was cut off stands, and the others are settled.
        assert job.spent["llm"]["requests"] == 4
        assert 1000 < job.spent["llm"]["tokens"] < 2000


@pytest.mark.parametrize(
    ("answer", "words"), [("Too late.", "Too late."), (1, "denied"), (None, "in time")]
)
async def test_anything_but_true_denies_a_call(url, tmp_path, answer, words):
    async with make_queue(url, tmp_path, approval_timeout=0) as queue:
        added = await queue.enqueue("ask", "Refund them.")
        if answer:
            await queue.send_event(added.id, "approve pay", answer)
        await queue.start_worker()
        assert words in (await ended(queue, added)).result
        assert "refund" not in (tmp_path / "ledger").read_text()


async def test_runs_side_by_side_and_inside_a_tool_keep_their_own_answers(queue):
    calls = []
    inner = Agent(TestModel(), name="inner", capabilities=[TowpathDurability(stream=False)])
    outer = Agent(TestModel(), name="outer", capabilities=[TowpathDurability(stream=False)])

    @inner.tool
    async def echo(ctx) -> str:
        await asyncio.sleep(0.05 * (ctx.prompt == "slow"))
        calls.append(ctx.prompt)
        return ctx.prompt

    @outer.tool_plain
    async def delegate() -> str:
        return (await inner.run("nested")).output

    @queue.register("t")
    async def handler(job):
        nested = await outer.run("go")
        both = await asyncio.gather(inner.run("slow"), inner.run("quick"))
        await job.sleep("rest", 0.3)
        return [each.output for each in (nested, *both)]

    added = await queue.enqueue("t")
    await queue.start_worker()
    job = await ended(queue, added)
    assert "nested" in job.result[0]
    assert job.result[1:] == ['{"echo":"slow"}', '{"echo":"quick"}']
    assert sorted(calls) == ["nested", "quick", "slow"]
    assert (await inner.run("outside a job")).output == '{"echo":"outside a job"}'


async def test_an_approval_counts_for_one_call_though_the_model_repeats_its_ids(queue):
    calls = []
    agent = Agent(TestModel(), name="a", capabilities=[TowpathDurability(approval_timeout=0)])

    @agent.tool_plain(requires_approval=True)
    def pay() -> None:
        calls.append("pay")

    async def ask() -> str:
        return (await agent.run("go")).output

    @queue.register("t")
    async def handler(job):
        await job.step("one", ask)
        await job.sleep("rest", 0.3)
        await job.step("two", ask)

    added = await queue.enqueue("t")
    await queue.send_event(added.id, "one/approve pyd_ai_tool_call_id__pay", True)
    await queue.start_worker()
    assert ((await ended(queue, added)).status, calls) == ("completed", ["pay"])
