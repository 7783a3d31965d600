"""Makes a Pydantic AI agent durable inside a job: each model request and tool call is a step."""

import weakref
from collections import Counter
from collections.abc import AsyncIterable, Awaitable, Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

from pydantic_ai import DeferredToolRequests, DeferredToolResults, RunContext, ToolDenied
from pydantic_ai.durable_exec import (
    JSON_CODEC,
    BaseDurabilityCapability,
    DurabilityEngineSpec,
    DurableOperationId,
    EventStreamHandlerId,
    JournalCallableOperationBackend,
    ModelRequestId,
    RoleBasedOperationConfig,
)
from pydantic_ai.messages import (
    AgentStreamEvent,
    PartDeltaEvent,
    PartStartEvent,
    TextPart,
    TextPartDelta,
)
from pydantic_ai.models import Model

from towpath.handler.calls import Call
from towpath.handler.job import Job, current_job, flow_of, running_job
from towpath.handler.steps import Step
from towpath.model.checks import Duration
from towpath.model.quota import Quota

__all__ = ["TowpathDurability"]

Deps = TypeVar("Deps")


class _Names:
    """Gives the steps of one run of a job the names that they had in its earlier runs."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._runs: dict[str | None, str] = {}

    def numbered(self, name: str) -> str:
        """A stored step is not called, so what is inside one is counted apart from the rest."""
        if around := Call(None).step:
            again = f" #{around.entry.occurrence}" if around.entry.occurrence > 1 else ""
            name = f"{around.entry.name}{again}/{name}"
        self._counts[name] += 1
        return name if self._counts[name] == 1 else f"{name} #{self._counts[name]}"

    def of_run(self, agent: str, run_id: str | None) -> str:
        if run_id not in self._runs:
            self._runs[run_id] = self.numbered(agent).rpartition("/")[2]
        return self._runs[run_id]


_names: "weakref.WeakKeyDictionary[Job, _Names]" = weakref.WeakKeyDictionary()


def _names_here() -> _Names:
    return _names.setdefault(current_job(), _Names())


class TowpathDurability(BaseDurabilityCapability[Deps]):
    """Give it to an Agent among its `capabilities`. Outside a job the agent runs as usual.

    Args:
        quota: Each model request spends `requests=1` and `tokens` from it.
        tokens: The estimate for one request, which is then settled at the true count.
        stream: Whether the model's text is emitted as it comes, as {"text": ...}.
        approval_timeout: How long a tool call waits for its approval before it is denied.
    """

    engine_spec: ClassVar[DurabilityEngineSpec] = DurabilityEngineSpec(
        engine_name="towpath",
        durable_unit_noun="step",
        durable_container_noun="job",
        codec=JSON_CODEC,
        unsupported_runtime_toolset_kinds=frozenset({"function", "mcp", "dynamic"}),
    )

    def __init__(
        self,
        *,
        quota: Quota | Sequence[Quota] | None = None,
        tokens: int = 1000,
        stream: bool = True,
        approval_timeout: Duration | None = None,
        models: Mapping[str, Model] | None = None,
        name: str | None = None,
    ) -> None:
        handler = _emit_text if stream else None
        super().__init__(models=models, event_stream_handler=handler, name=name)
        self._quota, self._tokens, self._approval_timeout = quota, tokens, approval_timeout

    @property
    def in_durable_context(self) -> bool:
        return running_job.get(None) is not None

    def get_durable_operation_backend(self) -> "_Steps":
        return _Steps(self.name, self.default_model_id, self._quota, self._tokens)

    async def before_run(self, ctx: RunContext[Deps]) -> None:
        if self.in_durable_context:
            _names_here().of_run(self.name, ctx.run_id)
        await super().before_run(ctx)

    async def durable_sleep(self, seconds: float) -> None:
        name = _names_here().numbered(f"{self.name} sleep")
        await _parking(current_job().sleep(name, max(seconds, 0)))

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Deps], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        """Emits what needs approval, and waits for an event for each. Only True approves."""
        if not (self.in_durable_context and requests.approvals):
            return None
        job, results = current_job(), DeferredToolResults()
        events = [_names_here().numbered(f"approve {it.tool_call_id}") for it in requests.approvals]
        for event, call in zip(events, requests.approvals, strict=True):
            await job.emit({"approve": event, "tool": call.tool_name, "args": call.args_as_dict()})
        for event, call in zip(events, requests.approvals, strict=True):
            try:
                answer = await _parking(job.wait_for(event, self._approval_timeout))
            except TimeoutError:
                answer = "Nobody approved this call in time."
            denial = ToolDenied(answer) if isinstance(answer, str) else ToolDenied()
            results.approvals[call.tool_call_id] = answer is True or denial
        return results


async def _parking(wait: Awaitable[Any]) -> Any:
    flow = flow_of(current_job())
    flow.waits_with_helpers += 1
    try:
        return await wait
    finally:
        flow.waits_with_helpers -= 1


async def _emit_text(_: RunContext[Any], events: AsyncIterable[AgentStreamEvent]) -> None:
    job = running_job.get(None)
    async for event in events:
        match event:
            case (
                PartStartEvent(part=TextPart(content=text))
                | PartDeltaEvent(delta=TextPartDelta(content_delta=text))
            ) if job and text:
                await job.emit({"text": text})


class _Steps(JournalCallableOperationBackend[None]):
    def __init__(
        self, agent: str, model_id: str | None, quota: Quota | Sequence[Quota] | None, tokens: int
    ) -> None:
        config = RoleBasedOperationConfig(model=None, event=None, capability=None, tool=None)
        super().__init__(agent_name=agent, default_model_id=model_id, config=config)
        self._agent, self._quota, self._tokens = agent, quota, tokens

    async def execute(
        self,
        *,
        operation_id: DurableOperationId,
        name: str,
        body: Callable[[], Awaitable[object]],
        cache_key: tuple[object, ...],
        config: None,
    ) -> object:
        if isinstance(operation_id, EventStreamHandlerId):  # which would be a step for each event
            return await body()
        job, step = current_job(), Step(self._step_name(name, cache_key), returns=Any)
        if self._quota is None or not isinstance(operation_id, ModelRequestId):
            return await job.step(step, body)

        async def request() -> object:
            reply: Any = await body()
            usage = reply.get("response", reply)["usage"]  # a streamed one has its events beside it
            if used := usage["input_tokens"] + usage["output_tokens"]:
                spending.settle(tokens=used)
            return reply

        async with job.spend(self._quota, requests=1, tokens=self._tokens) as spending:
            return await job.step(step, request)

    def _step_name(self, name: str, cache_key: tuple[object, ...]) -> str:
        """Tool calls run in parallel, so each goes by its id, which is in a stored reply."""
        names, what = _names_here(), name.removeprefix(f"{self._agent}__")
        if (ctx := next((it for it in cache_key if isinstance(it, RunContext)), None)) is None:
            return names.numbered(name)
        parts = names.of_run(self._agent, ctx.run_id), what, ctx.tool_call_id
        return names.numbered(" ".join(filter(None, parts)))
