"""What claims, joins and grants cost, however many jobs wait or however full a window is."""

from towpath import NewJob, Quota, Rate

from tests.costs.rows_claims import settle, work_off
from tests.costs.table import row
from tests.proofs.driver import HOUR

QUOTA = Quota("llm", tokens=Rate(10**6, HOUR))


def park_all(meter, count, ask):
    meter.add(count, queue="idle")
    ids = meter.claim(count, ["idle"])
    meter.begin()
    for id in ids:
        ask(id)
    meter.commit()
    meter.exchange(outcomes=[meter.outcome(id, "parked") for id in ids])
    settle(meter)
    return ids


@row(size=400)
def claims_and_events_beside_jobs_that_wait_for_events(meter, size):
    waiters = park_all(meter, size, lambda id: meter.ask(id, "event", "go"))
    meter.add(100)
    meter.sql("VACUUM")
    with meter.measure("claims", jobs=50):
        work_off(meter, 50)
    with meter.measure("events", jobs=10):
        for id in waiters[:10]:
            meter.send_event(id)
            assert meter.claim(1, ["idle"]) == [id]


@row(size=1000)
def children_of_a_large_family(meter, size):
    [parent] = meter.add(1)
    meter.claim()
    meter.join(parent, [NewJob("t")] * size)
    meter.park(parent)
    settle(meter)
    with meter.measure(jobs=200):
        work_off(meter, 200)


@row(size=500)
def grants_in_a_full_window(meter, size):
    meter.spend(QUOTA, tokens=1)
    meter.sql(
        "INSERT INTO towpath.draw (id, at, expires_at, per, left_by, amount, used, quota, unit)"
        " SELECT nextval('towpath.tick'), at, expires_at, per, left_by, 1, 1 + n, quota, unit"
        " FROM towpath.draw, generate_series(1, %s) AS n",
        size,
    )
    with meter.measure(jobs=20):
        for _ in range(20):
            assert meter.spend(QUOTA, tokens=1)[1].draw


@row(size=100)
def requests_behind_a_long_line_for_a_quota(meter, size):
    meter.spend(QUOTA, tokens=10**6)
    park_all(meter, size, lambda id: meter.spend(QUOTA, id, tokens=1000))
    meter.add(20)
    ids = meter.claim(20, ["default"])
    meter.sql("VACUUM")
    with meter.measure(jobs=20):
        for id in ids:
            assert meter.spend(QUOTA, id, tokens=1000)[1].short
