"""Random steps under rates and a quota. Time passes by moving the stored times back."""

import collections
from decimal import Decimal

from hypothesis import strategies as st
from hypothesis.stateful import initialize, invariant, precondition, rule

from towpath import Ordering, Quota, Rate
from towpath.storage.calls import quotas

from tests.proofs.driver import HOUR
from tests.proofs.exploring import PICK, WORKER, Machine
from tests.proofs.machine import CAPS

KEYS = st.sampled_from(["x", "y"])
LIMITS = st.integers(1, 4)
QUEUE = ""  # as a key, beside the lanes'
QUOTA = Quota("llm", tokens=Rate(10, HOUR))

# Forty minutes, so that a window of an hour holds what came since the last step but one.
_PASS_TIME = "; ".join(
    f"UPDATE towpath.{table} SET " + ", ".join(f"{at} = {at} - interval '40 min'" for at in times)
    for table, times in {
        "rated_start": ["started_at", "expires_at"],
        "lane_state": ["wake_at"],
        "draw": ["at", "expires_at", "left_by"],
    }.items()
)


class Limits(Machine):
    def __init__(self, *sessions):
        super().__init__(*sessions)
        self.now = 0
        self.lanes, self.waiting, self.running = {}, set(), {}
        self.caps, self.asked, self.overrides = {}, {}, {}
        self.starts = collections.defaultdict(list)
        self.grants, self.most_tokens = [], 10

    def room(self, key):
        limit = self.overrides.get(key) or self.asked.get(key)
        return limit - sum(at >= self.now - 1 for at in self.starts[key]) if limit else None

    def busy(self, key):
        return sum(self.lanes[id] == key for id in self.running)

    @initialize()
    def begin_at_work(self):
        self.enqueue("x", 3, 2, 4)
        self.spend(4)

    @rule(key=KEYS, cap=CAPS, limit=LIMITS, count=st.integers(1, 4))
    def enqueue(self, key, cap, limit, count):
        lane = Ordering(key, cap, rate=Rate(limit, HOUR))
        ids = self.operator.add(count, ordering=lane, max_attempts=1000)
        self.lanes |= dict.fromkeys(ids, key)
        self.waiting.update(ids)
        self.caps[key], self.asked[key] = cap, limit

    @rule(key=st.sampled_from(["x", "y", QUEUE]), limit=st.none() | LIMITS)
    def override(self, key, limit):
        change = {"rate_limit": limit, "rate_per": limit and HOUR}
        self.operator.set_lane(key, **change) if key else self.operator.set_queue(**change)
        self.overrides[key] = limit

    @rule(nth=WORKER, want=st.integers(1, 5))
    def claim(self, nth, want):
        claimed = self.workers[nth].claim(want)
        for id in claimed:
            key = self.lanes[id]
            assert self.busy(key) < self.caps[key], "a cap was passed"
            for counted in (key, QUEUE):
                if (room := self.room(counted)) is not None:
                    assert room > 0, "a rate was passed"
                    self.starts[counted].append(self.now)
            self.waiting.remove(id)
            self.running[id] = self.workers[nth]
        if len(claimed) < want and (self.room(QUEUE) is None or self.room(QUEUE) > 0):
            for key in {self.lanes[id] for id in self.waiting}:
                assert self.busy(key) >= self.caps[key] or self.room(key) <= 0, "room was left"

    @precondition(lambda self: self.running)
    @rule(nth=PICK, kind=st.sampled_from(["completed", "failed", "released"]))
    def finish(self, nth, kind):
        id = sorted(self.running)[nth % len(self.running)]
        self.running.pop(id).finish(id, kind, error="Error")
        if kind != "completed":
            self.waiting.add(id)

    @precondition(lambda self: self.waiting)
    @rule(nth=PICK)
    def cancel(self, nth):
        self.waiting.remove(id := sorted(self.waiting)[nth % len(self.waiting)])
        self.operator.on_job("cancel", id)

    @rule()
    def let_time_pass(self):
        self.operator.sql(_PASS_TIME)
        self.now += 1

    def used(self):
        return sum(grant["tokens"] for grant in self.grants if grant["at"] >= self.now - 1)

    @rule(tokens=st.integers(0, 8))
    def spend(self, tokens):
        request, answer = self.operator.spend(QUOTA, tokens=tokens)
        fits = self.used() + tokens <= self.most_tokens
        assert fits or not answer.draw, "the quota was passed"
        assert answer.draw or not fits, "room was left"
        if fits:
            grant = {"tokens": tokens, "at": self.now, "request": request, "draw": answer.draw}
            self.grants.append(grant)

    @precondition(lambda self: self.grants)
    @rule(nth=PICK, tokens=st.integers(0, 8))
    def settle(self, nth, tokens):
        grant = self.grants[nth % len(self.grants)]
        change = {"tokens": Decimal(tokens - grant["tokens"])}
        self.operator.run(
            quotas.spend([quotas.Correction(grant["request"], grant["draw"], change)])
        )
        grant["tokens"] = tokens

    @rule(limit=st.none() | st.integers(5, 15))
    def set_quota(self, limit):
        self.operator.run(quotas.set_quota(QUOTA.name, {"tokens": limit and Rate(limit, HOUR)}))
        self.most_tokens = limit or 10

    @invariant()
    def the_quotas_figures_agree(self):
        [shown] = self.operator.run(quotas.get_quotas(10, None))
        assert shown.used == {"tokens": self.used()}
        assert shown.spent == {"tokens": sum(grant["tokens"] for grant in self.grants)}
