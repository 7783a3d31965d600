"""What a claim costs, however many queues there are."""

from towpath import NewJob
from towpath.storage.calls import work
from towpath.worker.fetching.selector import QueueSelector

from tests.costs.rows_claims import work_off
from tests.costs.table import row
from tests.proofs.driver import HOUR


def name_queues(meter, count):
    meter.sql("INSERT INTO towpath.queue_name SELECT 'q' || generate_series(1, %s)", count)


def claim_by_selector(meter, trips):
    """As a worker does once it has heard that the queues are many."""
    selector = QueueSelector(HOUR)
    with selector.polling() as heads:
        heads += meter.run(work.poll(meter.worker_id, None, None))
    with meter.measure(jobs=trips):
        for _ in range(trips):
            visit = selector.choose([])
            asked = {"want": 1, "lease": HOUR, "by_selector": True, "cutoff": visit.cutoff}
            asked |= {"completed": [], "others": []}
            reply = meter.run(work.exchange(meter.worker_id, visit.queues, **asked))
            assert len(reply.jobs) == 1
            selector.update(visit, reply)


@row(size=500)
def claims_beside_empty_queues(meter, size):
    name_queues(meter, size)
    meter.add(100)
    claim_by_selector(meter, 20)


@row(size=500)
def claims_of_an_older_worker_beside_empty_queues(meter, size):
    name_queues(meter, size)
    meter.add(100)
    with meter.measure(jobs=20):
        work_off(meter, 20, want=1)


@row(size=400)
def claims_among_queues_that_all_have_work(meter, size):
    meter.enqueue_many(NewJob("t", queue=f"q{n % size}") for n in range(2 * size))
    claim_by_selector(meter, 20)
