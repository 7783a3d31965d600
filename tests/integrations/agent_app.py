"""An agent on one of the library's test models. It notes what it does in the file `ledger`."""

import asyncio
import os
import signal
import sys
from pathlib import Path

from pydantic_ai import Agent, RunContext
from pydantic_ai.models.function import DeltaToolCall, FunctionModel

from towpath import Queue, Quota, Rate
from towpath.integrations.pydantic_ai import TowpathDurability

LLM = Quota("llm", requests=Rate(100, 60), tokens=Rate(100_000, 60))


def make_queue(url, folder, dies=False, **options):
    def note(line):
        with Path(folder, "ledger").open("a") as ledger:
            print(line, file=ledger)

    async def reply(messages, info):
        note(f"model {(nth := len(messages) // 2)}")
        if nth == 0:
            yield {
                n: DeltaToolCall("look_up", f'{{"order": {n}}}', tool_call_id=f"look{n}")
                for n in (1, 2)
            }
        elif nth == 1:
            found = " and ".join(part.content for part in messages[-1].parts)
            yield {0: DeltaToolCall("refund", f'{{"what": "{found}"}}', tool_call_id="pay")}
        else:
            yield "It says: "
            if dies:
                await asyncio.sleep(0.3)
                os.kill(os.getpid(), signal.SIGKILL)
            yield messages[-1].parts[0].content

    durability = TowpathDurability(quota=LLM, **options)
    agent = Agent(FunctionModel(stream_function=reply), name="support", capabilities=[durability])
    both = asyncio.Barrier(2)

    @agent.tool
    async def look_up(ctx: RunContext, order: int) -> str:
        await both.wait()
        note(f"look up {order}")
        return f"order {order}"

    @agent.tool_plain(requires_approval=True)
    def refund(what: str) -> str:
        note("refund")
        return f"refunded {what}"

    queue = Queue(url)

    @queue.register("ask")
    async def ask(job):
        return (await agent.run(job.payload)).output

    return queue


if __name__ == "__main__":
    make_queue(*sys.argv[1:], dies=True).sync.run_worker(lease_duration=1)
