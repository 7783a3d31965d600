"""What the state machines share: four sessions on an emptied database, and a seeded search."""

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, run_state_machine_as_test

from tests.proofs.driver import Session

PICK = st.integers(0, 20)
WORKER = st.integers(0, 1)


class Machine(RuleBasedStateMachine):
    def __init__(self, operator, producer, workers):
        super().__init__()
        self.operator, self.producer, self.workers = operator, producer, workers
        operator.wipe()
        for worker in workers:
            worker.register()

    def teardown(self):
        self.producer.reset()
        breaches = self.operator.check()
        assert breaches == [], f"a waiter hangs, or: {breaches}"


def explore(url, examples, machine, **options):
    with Session(url) as operator, Session(url) as producer, Session(url) as a, Session(url) as b:
        run_state_machine_as_test(
            lambda: machine(operator, producer, [a, b]),
            settings=settings(
                max_examples=examples,
                stateful_step_count=50,
                derandomize=True,
                database=None,
                deadline=None,
                suppress_health_check=list(HealthCheck),
                **options,
            ),
        )
