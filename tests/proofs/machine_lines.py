"""Random steps in the lines of a quota and a lease. Time passes by moving the stored times back.

The due times of parked jobs are left as they are, so only a call can wake one.
"""

from hypothesis import strategies as st
from hypothesis.stateful import initialize, invariant, precondition, rule

from towpath import Ordering, Quota, Rate
from towpath.storage.calls import maintenance, manage

from tests.proofs.driver import HOUR
from tests.proofs.exploring import PICK, WORKER, Machine

QUOTA = Quota("llm", tokens=Rate(10, HOUR))
HOLDERS = 2
QUEUES = st.sampled_from(["default", "other"])
LANES = {
    None: None,
    "strict": Ordering("strict", 2),
    "loose": Ordering("loose", 3, strict=False),
    "rated": Ordering("rated", 2, strict=False, rate=Rate(2, HOUR)),
}
KEYS = st.sampled_from(list(LANES))

_PASS_TIME = "; ".join(
    f"UPDATE towpath.{table} SET " + ", ".join(f"{at} = {at} - interval '61 min'" for at in times)
    for table, times in {
        "rated_start": ["started_at", "expires_at"],
        "lane_state": ["wake_at", "stored_at"],
        "draw": ["at", "expires_at", "left_by"],
        "alarm": ["ring_at"],
        "wait": ["promised_until"],
        "job": ["expires_at"],
        "expiry": ["expires_at"],
        **{table: ["idle_since"] for table in ("line_state", "line_tier", "line_share")},
    }.items()
)


class Lines(Machine):
    def __init__(self, *sessions):
        super().__init__(*sessions)
        self.wants = {}  # of each job that has yet to be served: its tokens, or None for the lease
        self.expiring = set()
        self.holding = {}  # of each that is served and runs: its worker, and its lease's token
        self.used = 0

    @initialize()
    def begin_with_two_lines(self):
        self.enqueue("default", None, 0, 7, 3, False)
        self.enqueue("default", "loose", 0, None, 3, False)
        self.claim(0, 10)

    @rule(
        queue=QUEUES,
        key=KEYS,
        priority=st.integers(0, 1),
        tokens=st.none() | st.integers(1, 10),
        count=st.integers(1, 4),
        expires=st.booleans(),
    )
    def enqueue(self, queue, key, priority, tokens, count, expires):
        options = {"queue": queue, "ordering": LANES[key], "priority": priority}
        ids = self.operator.add(count, expires=HOUR if expires else None, **options)
        self.wants |= dict.fromkeys(ids, tokens)
        self.expiring.update(ids if expires else ())

    @rule(nth=WORKER, want=st.integers(1, 6))
    def claim(self, nth, want):
        self.start(nth, want)

    def start(self, nth, want):
        worker = self.workers[nth]
        claimed = worker.claim(want)
        for id in claimed:
            tokens, token = self.wants[id], None
            if tokens is None:
                is_served = token = worker.lease("gpu", id, HOLDERS)
            else:
                is_served = worker.spend(QUOTA, id, tokens=tokens)[1].draw
            if is_served:
                self.used += self.wants.pop(id) or 0
                self.holding[id] = worker, token
            else:
                worker.park(id)
        return claimed

    @rule(nth=WORKER, kind=st.sampled_from(["completed", "fatal", "released"]))
    def start_and_do_not_ask(self, nth, kind):
        for id in self.workers[nth].claim(1):
            self.workers[nth].finish(id, kind, error="Error")
            self.expiring.discard(id)  # it has started
            if kind != "released":
                del self.wants[id]

    @precondition(lambda self: self.holding)
    @rule(nth=PICK)
    def finish(self, nth):
        worker, token = self.holding.pop(id := sorted(self.holding)[nth % len(self.holding)])
        if token:
            worker.release("gpu", token)
        worker.finish(id)

    @rule(queue=QUEUES, key=KEYS, paused=st.booleans())
    def pause(self, queue, key, paused):
        if key:
            self.operator.set_lane(key, queue, paused=paused)
        else:
            self.operator.set_queue(queue, paused=paused)

    @precondition(lambda self: self.wants)
    @rule(nth=PICK, action=st.sampled_from(["cancel", "purge"]))
    def end(self, nth, action):
        del self.wants[id := sorted(self.wants)[nth % len(self.wants)]]
        self.operator.on_job(action, id)

    @precondition(lambda self: self.wants)
    @rule(nth=PICK, change=st.sampled_from([{"priority": 1}, {"priority": 0}, {"queue": "other"}]))
    def update(self, nth, change):
        id = sorted(self.wants)[nth % len(self.wants)]
        self.operator.run(manage.change_jobs("update", [id], {}, change))

    @rule()
    def let_time_pass(self):
        self.operator.sql(_PASS_TIME)
        self.used = 0
        for step in (maintenance.expire(1000), maintenance.drop_expired(1000)):
            self.operator.run(step)
        for id in self.expiring & self.wants.keys():
            assert self.operator.job(id).status == "cancelled", "a job outlived its expiry"
            del self.wants[id]

    @invariant()
    def the_limits_hold_and_every_ticket_can_be_reached(self):
        assert self.used <= 10, "the quota was passed"
        assert sum(bool(token) for _, token in self.holding.values()) <= HOLDERS
        assert self.operator.check() == []

    def teardown(self):
        """Nobody starves, though each window brings more new lanes than it has room for."""
        for queue in ("default", "other"):
            for key in LANES:
                self.pause(queue, key, False)
        left = set(self.wants)
        for window in range(4 * len(left) + 10):
            if not left & self.wants.keys():
                break
            for tokens in (6, None) if window < 12 or window % 3 == 0 else ():
                for nth in range(2):
                    [id] = self.operator.add(1, ordering=Ordering(f"new:{window}:{nth}:{tokens}"))
                    self.wants[id] = tokens
            self.let_time_pass()
            while self.holding or self.start(0, 100) or self.start(1, 100):
                while self.holding:
                    self.finish(0)
        assert not left & self.wants.keys(), "a job starved"
        super().teardown()
