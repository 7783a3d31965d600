"""One pass of a handler in which every call simply blocks. It never parks, retries or crashes.

It is told who won each race: the order in which the job's last run was answered. All that any run
did must then fit that one pass.
"""

import asyncio
import collections
import contextlib

from towpath import ChildFailed

from tests.rule.shapes import Declined, play

ERRORS = {kind.__name__: kind for kind in (Declined, ChildFailed, TimeoutError)}


class Blocking:
    """What `play` is given in the oracle."""

    is_over = False

    def __init__(self):
        self.pending, self.timers, self.begun = {}, {}, set()
        self.by_task = collections.defaultdict(list)

    def note_caught(self):
        pass

    def defer_once(self, number):
        pass

    async def _block(self, name, *_, **__):
        self.begun.add(name)
        self.pending[name] = asyncio.get_running_loop().create_future()
        await self.pending[name]
        self.by_task[asyncio.current_task()].append(name)
        return name

    step = wait_for = sleep = join = _block

    @contextlib.asynccontextmanager
    async def timeout(self, number, _):
        async with asyncio.timeout(None) as self.timers[number]:
            yield

    def is_in(self, name):
        return name in self.pending and not self.pending[name].done()


async def _settle():
    for _ in range(40):
        await asyncio.sleep(0)


async def faults_of(tree, job, lines):
    """`lines` are the ledger's for this job, with one for each start of a worker."""
    runs = [run for run, kind, *_ in lines if kind == "run"]
    effects = [fields[0] for _, kind, *fields in lines if kind == "effect"]
    faults = [*_repeats(lines)]
    faults += [f"{name} and its other branch" for name in effects
               if name.endswith("then") and name.replace("then", "else") in effects]  # fmt: skip
    if job.status == "dlq" and job.last_error.startswith("Refused"):
        return faults if "move_to_delayed was called" in job.last_error else [job.last_error]

    oracle = Blocking()
    root = asyncio.create_task(play(tree, oracle))
    for run, kind, *fields in lines:
        if run != runs[-1] or kind not in ("answer", "timeout"):
            continue
        await _settle()
        if kind == "timeout":
            # A timer can fire in the moment between the end of a race and the cancelling of its
            # loser. Here the loser is gone by then. Any step that it went on to is still a fault.
            with contextlib.suppress(RuntimeError):
                oracle.timers[fields[0]].reschedule(0)
        elif not oracle.is_in(fields[0]):
            return [*faults, f"{fields[0]} was answered, but the oracle is not in it"]
        elif fields[1] == "ok":
            oracle.pending[fields[0]].set_result(None)
        else:
            oracle.pending[fields[0]].set_exception(ERRORS[fields[1]]())
    await _settle()
    if not root.done():
        return [*faults, "the oracle has not finished"]
    result = "dlq" if root.cancelled() or root.exception() else root.result()
    if result != (job.result if job.status == "completed" else job.status):
        faults.append(f"the oracle returns {result}")
    answered = {name for names in oracle.by_task.values() for name in names}
    faults += [f"{name} had no effect" for name in answered - {*effects} if _is_step(name)]
    faults += _disorder(oracle, lines)
    faults += await _strays(oracle, tree, lines, set(effects))
    if job.status == "dlq" and not any(kind == "caught" for _, kind, *_ in lines):
        name = job.last_error.partition("\n")[0].removeprefix("Declined: ")
        if " flaky " in name and len(runs) == 1 + _kills(lines):
            faults.append(f"{name} was not retried")
    return faults


def _is_step(name):
    return not name.endswith(("event", "reply", "sleep", "join"))


def _kills(lines):
    return sum(kind == "worker" for _, kind, *_ in lines) - 1


def _repeats(lines):
    """Only a step that was running at a kill may take effect again."""
    done, unanswered = set(), set()
    for _, kind, *fields in lines:
        if kind == "worker":
            done -= unanswered
            unanswered = set()
        elif kind == "answer":
            unanswered.discard(fields[0])
        elif kind == "effect":
            if fields[0] in done:
                yield f"{fields[0]} took effect twice"
            done.add(fields[0])
            unanswered.add(fields[0])


def _disorder(oracle, lines):
    first = {}
    for place, (_, kind, *fields) in enumerate(lines):
        if kind == "effect" or (kind == "answer" and fields[1] == "ok"):
            first.setdefault(fields[0], place)
    return [f"{names} happened in another order" for names in oracle.by_task.values()
            if sorted(names, key=first.get) != names]  # fmt: skip


async def _strays(oracle, tree, lines, effects):
    """The steps that took effect, and that one pass would never begin."""
    # Tasks that the handler has left behind may have got further in an earlier run.
    went_on = effects | {f[0] for _, kind, *f in lines if kind == "answer" and f[1] == "ok"}
    while ready := [name for name in went_on if oracle.is_in(name)]:
        oracle.pending[ready[0]].set_result(None)
        await _settle()
    # A failure that was forgotten has let another task through a semaphore, which one pass cannot.
    if "semaphore" in str(tree) and any(kind == "declined" for _, kind, *_ in lines):
        return []
    return [
        f"{name} took effect, and the oracle never begins it" for name in effects - oracle.begun
    ]


def judge(tree, job, lines):
    loop = asyncio.new_event_loop()
    loop.set_exception_handler(lambda *_: None)  # tasks are left behind with their failures
    try:
        return loop.run_until_complete(faults_of(tree, job, lines))
    finally:
        while tasks := asyncio.all_tasks(loop):
            for task in tasks:
                task.cancel()
            loop.run_until_complete(_settle())
        loop.close()
