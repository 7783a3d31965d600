"""Random handlers, as trees that one function interprets for the worker and for the oracle alike.

A step's name says how it behaves, as in "7 flaky 0.02": it fails once, and takes 20 ms.
"""

import asyncio
import contextlib
import itertools
import random
import sys

from towpath import ChildFailed


class Declined(Exception):
    """What a step raises."""


class Shapes:
    """Draws one tree. Each node is [kind, number, *arguments]; `events` are those to send to it."""

    LEAVES = (*["step"] * 5, "event", "event", "timed event", "sleep", "join", "tries", "reminders",
              "step in timeout", "step in timeout", "event in timeout", "nested")  # fmt: skip
    AROUND_ONE = ("fallback", "undo", "undo always", "defer", "beside ticker", "reply", "block")
    AROUND_TWO = (*["then"] * 3, "finally", "gather", "gather all", "group", "race", "open race",
                  "semaphore", "started early")  # fmt: skip

    def __init__(self, seed):
        self._random = random.Random(seed)
        self._numbers = itertools.count()
        self.events = {}  # by name: after how many seconds
        self.tree = self._draw(self._random.choice([2, 3, 3, 4]))

    def _draw(self, depth):
        choose, number = self._random.choice, next(self._numbers)
        if depth and self._random.random() > 0.15:
            kind = choose(self.AROUND_ONE + self.AROUND_TWO)
            parts = 1 if kind in self.AROUND_ONE else 2
            return [kind, number, *(self._draw(depth - 1) for _ in range(parts))]
        kind = choose(self.LEAVES)
        temper = choose(["sound"] * 7 + ["flaky"] * 4 + ["broken"])
        may_time_out = kind in ("timed event", "event in timeout", "reminders")
        if kind in ("event", "nested") or (may_time_out and choose([False, True])):
            self.events[f"{number} event"] = choose([0, 0.1, 0.4, 0.8, 1.2])
        step = f"{number} {temper} {choose([0, 0.005, 0.02, 0.06])}"
        return [kind, number, step, choose([0.01, 0.03, 0.2])]


async def play(node, job):
    """The steps "N then" and "N else" lie on paths that exclude each other."""
    kind, number, *rest = node
    then, otherwise = f"{number} then", f"{number} else"
    if kind in Shapes.LEAVES:
        return await _leaf(kind, number, *rest, job)

    def part(place):
        return play(rest[place], job)

    match kind:
        case "then":
            return [await part(0), await part(1)]
        case "fallback" | "undo" | "undo always":
            caught = BaseException if kind == "undo always" else Exception
            try:
                value = await part(0)
            except caught:
                job.note_caught()
                await job.step(otherwise)
                if kind != "fallback":
                    raise
                return "fell back"
            await job.step(then)
            return value
        case "defer":
            try:
                return await part(0)
            except Exception:
                job.defer_once(number)
                raise
        case "finally":
            try:
                return await part(0)
            finally:
                if sys.exception():
                    job.note_caught()
                await part(1)
        case "block":
            async with _opened_and_closed(job, number):
                return await part(0)
        case "gather":
            return await asyncio.gather(part(0), part(1))
        case "gather all":
            job.note_caught()
            values = await asyncio.gather(part(0), part(1), return_exceptions=True)
            return ["failed" if isinstance(each, BaseException) else each for each in values]
        case "group":
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(part(place)) for place in (0, 1)]
            return [task.result() for task in tasks]
        case "race" | "open race":
            job.note_caught()
            tasks = [asyncio.create_task(part(place)) for place in (0, 1)]
            done, losers = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for loser in losers if kind == "race" else ():
                loser.cancel()
            winner = 0 if tasks[0] in done else 1
            value = tasks[winner].result()
            await job.step((then, otherwise)[winner])
            return [winner, value]
        case "semaphore":
            semaphore = asyncio.Semaphore()

            async def alone(place):
                async with semaphore:
                    return await part(place)

            return await asyncio.gather(alone(0), alone(1))
        case "started early":
            early = asyncio.create_task(part(0))
            return [await part(1), await early]
        case "reply":
            reply = asyncio.create_task(job.wait_for(f"{number} reply"))
            value = await part(0)
            await job.step(f"{number} sends")
            await reply
            return value
        case "beside ticker":
            ticker = asyncio.create_task(_tick(job))
            try:
                return await part(0)
            finally:
                ticker.cancel()
    raise AssertionError(kind)


async def _leaf(kind, number, step, seconds, job):
    then, otherwise, event = f"{number} then", f"{number} else", f"{number} event"
    match kind:
        case "step":
            return await job.step(step)
        case "event":
            return await job.wait_for(event)
        case "sleep":
            return await job.sleep(f"{number} sleep", seconds)
        case "nested":
            return await job.step(f"{number} waits", inside=event)
        case "join":
            try:
                return await job.join(f"{number} join", "broken" in step, seconds)
            except ChildFailed:
                job.note_caught()
                return await job.step(otherwise)
        case "tries" | "reminders":
            for _ in range(3):
                with contextlib.suppress(Declined, TimeoutError):
                    await (job.step(step) if kind == "tries" else job.wait_for(event, seconds))
                    return await job.step(then)
                job.note_caught()
            return await job.step(otherwise)
    try:
        if kind == "timed event":
            await job.wait_for(event, seconds)
        else:
            async with job.timeout(number, seconds):
                await (job.step(step) if kind == "step in timeout" else job.wait_for(event))
    except TimeoutError:
        job.note_caught()
        return await job.step(otherwise)
    return await job.step(then)


@contextlib.asynccontextmanager
async def _opened_and_closed(job, number):
    await job.step(f"{number} opens")
    try:
        yield
    finally:
        if sys.exception():
            job.note_caught()
        await job.step(f"{number} closes")


async def _tick(job):
    while not job.is_over:
        await asyncio.sleep(0.05)
