"""Takes claimed runs from the reactor to the runner, on the handlers' loop."""

from collections.abc import Callable

from towpath.handler.run import Context, Run
from towpath.runtime import reporting
from towpath.runtime.reporting import log
from towpath.worker.heartbeat import Heartbeat
from towpath.worker.quarantine import Quarantine
from towpath.worker.runner import Runner
from towpath.worker.watchdog import Watchdog


class Dispatcher:
    """Lives on the reactor."""

    def __init__(
        self,
        context: Context,
        heartbeat: Heartbeat,
        runner: Runner,
        claim_in_flight: Callable[[], bool],
    ) -> None:
        self._context = context
        self._heartbeat = heartbeat
        self._runner = runner
        self._abandoned_tasks: list[object] = []
        self._awaits_reports = False
        self.quarantine = Quarantine(context, heartbeat, self._start, claim_in_flight)
        self.watchdog = Watchdog(context, self._loop_closed)
        self.cancel_heard = False  # while a claim was on its way, so perhaps for one of its jobs

    def may_claim(self) -> bool:
        if self._context.stopping.is_set() or not self._heartbeat.is_renewing:
            return False
        return not (self.quarantine.blocks_claims or self.watchdog.blocked or self._reports_lag())

    def _reports_lag(self) -> bool:
        """Jobs wait for a log that is merely slower than they are, so that no line is lost."""
        for reporter in (reporting.records, reporting.observations):
            if reporter.is_behind() and not reporter.is_stuck():
                if not self._awaits_reports:
                    self._awaits_reports = True
                    reporter.post(lambda: self._context.database.reactor.soon(self._caught_up))
                return True
        return False

    def _caught_up(self) -> None:
        self._awaits_reports = False
        self._context.wake.set()

    def accept(self, runs: list[Run]) -> None:
        if any(run.claimed.crashes for run in runs):
            self._dispatch(runs)  # which may rule out the next claim
        else:
            # After the next request is sent: busy handlers would keep this thread from the GIL.
            self._context.database.reactor.loop.call_soon(self._dispatch, runs)

    def _dispatch(self, runs: list[Run]) -> None:
        self._heartbeat.expect(runs)
        if self.cancel_heard:
            self.cancel_heard = False
            self._heartbeat.hurry()
        if self._context.stopping.is_set():
            for run in runs:
                run.interrupt("shutdown")
        self._start(self.quarantine.hold_back(runs))

    def _start(self, runs: list[Run]) -> None:
        if not self._context.on_loop(self._runner.start, runs):
            self._context.stop(0)
            for run in runs:
                self._abandon(run)

    def _loop_closed(self) -> None:
        log.warning("The event loop was closed under a running worker. Call stop_worker() first.")
        self._context.stop(0)
        for run in list(self._context.held):
            self._abandon(run)

    def _abandon(self, run: Run) -> None:
        """Its task will never go on, but its thread or its child may."""

        def give_up(_: object = None) -> None:
            if not run.outcome:
                self._runner.give_up(run)

        run.interrupt("shutdown")
        self._abandoned_tasks.append(run.task)  # collecting it would end the run a second time
        if run.thread:
            run.thread[0].add_done_callback(give_up)
        else:
            give_up()
