"""Waiting in the line of a quota or a named lease; sql/lines is the other end."""

import asyncio
from collections.abc import Sequence

from towpath.errors import TowpathError
from towpath.handler import pledges
from towpath.handler.calls import Call, Scope
from towpath.handler.flow import Flow
from towpath.handler.port import Execute, Port
from towpath.handler.rest import call_first_in
from towpath.handler.verdict import PARKED, Closing
from towpath.runtime.clock import monotonic
from towpath.storage.calls import quotas

# How long a run that cannot park waits for a quota. It is a minute, with time for a window of a
# minute and its margin to pass.
LONGEST_STAY = 65.0


class Place:
    """One request's wait. Call `asking` before each time that it asks, and `wait` if refused."""

    # Defaults live on the class, since most requests never wait.
    _stays = False
    _pinned_since: float | None = None

    def __init__(self, flow: Flow, kind: str, others: Sequence[Port]) -> None:
        """`others` are the rest of its batch, which park when it does."""
        self._flow, self._kind, self._others = flow, kind, others

    def asking(self) -> quotas.Turn:
        with self._flow.lock:
            self._lines_left, self._turn = self._flow.lines_left, self._turn_of(Call(None))
        return self._turn

    def _turn_of(self, call: Call) -> quotas.Turn:
        if self._kind == "quota" and self._flow.would_pay_again(call):
            return "continuing"
        holds_lease = any(isinstance(each, Scope) and each.lease for each in call.around)
        stays = self._stays or call.step or (holds_lease and self._kind == "quota")
        return "staying" if stays else "waiting"

    async def wait(self, names: list[str]) -> None:
        """Blocks until the caller should ask again."""
        flow = self._flow
        flow.refusals += 1
        call = flow.new_call()
        call.lines = tuple((self._kind, name) for name in names)
        call.has_told = self._turn != "waiting"
        if flow.pledges and (what := await pledges.uncommitted(flow, call)):
            call.pin = f"the transaction of {what} is open"
        if call.task or call.step is None:
            flow.callers.add(call.task or call.thread)
        # A grant to another of its calls may have taken the run out of the line since.
        call.is_called = self._lines_left != flow.lines_left
        if call.blocks_loop and self._turn == "continuing":  # it can neither park nor stay
            flow.stop(Closing("failed", error=waited_too_long(names[0])))
        try:
            await flow.until(call, lambda: flow.is_called(call) or self._is_overdue(call))
        except asyncio.CancelledError:
            if not flow.is_over:  # the handler goes on without it
                runs = [port.fence for port in (flow.port, *self._others)]
                await flow.request(Execute(quotas.leave_lines(runs, self._kind, names), True))
                self.left(names)
            raise
        finally:
            for port in self._others if flow.port.closing is PARKED else ():
                port.close(PARKED)
        self._stays |= call.has_told
        if not call.is_called:
            flow.stop(Closing("failed", error=waited_too_long(names[0])))

    def _is_overdue(self, call: Call) -> bool:
        if self._kind != "quota" or not self._flow.would_pay_again(call):
            self._pinned_since = None
            return False
        self._pinned_since = self._pinned_since or monotonic()
        return monotonic() - self._pinned_since > LONGEST_STAY

    def left(self, names: list[str]) -> None:
        """The run has lost its place, so another of its calls in those lines must ask again."""
        flow = self._flow
        with flow.lock:
            flow.lines_left += 1
            if flow.waits:
                for name in names:
                    call_first_in(flow, (self._kind, name))
                flow.changed()


def waited_too_long(quota: str) -> TowpathError:
    return TowpathError(
        f"This run can wait no longer for the quota {quota!r}. It cannot park, since it would pay "
        "again for an earlier spend. Make each call a step: put job.step inside each spend."
    )
