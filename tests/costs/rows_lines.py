"""What a turn in a line costs, however long the line is, and what many relatives cost a job."""

from towpath import Dedup, NewJob, Ordering, Quota, Rate
from towpath.storage.calls import maintenance, quotas, read

from tests.costs.rows_claims import held_snapshot, settle, work_off
from tests.costs.rows_waits import park_all
from tests.costs.table import row
from tests.proofs.driver import HOUR

QUOTA = Quota("llm", tokens=Rate(1, HOUR))
LANES = {"one lane": lambda n: None, "a lane each": lambda n: Ordering(f"k:{n}")}


def line_up(meter, count, lane, ask):
    meter.enqueue_many(NewJob("t", ordering=lane(n)) for n in range(count))
    while ids := meter.claim(500):
        meter.begin()
        assert not any(map(ask, ids))
        meter.commit()
        meter.exchange(outcomes=[meter.outcome(id, "parked") for id in ids])
    settle(meter)


def take_turns(meter, count, use):
    for turn in range(count):
        [id] = meter.claim(1)
        use(id)
        meter.finish(id)
        if turn % 10 == 0:
            meter.survey()


def under_an_old_snapshot(meter, size, use):
    with held_snapshot(meter):
        take_turns(meter, size, use)
        with meter.measure(jobs=20):
            take_turns(meter, 20, use)


def quota_line(meter, size, lane):
    def use(id):
        request, answer = meter.spend(QUOTA, id, tokens=1)
        meter.run(quotas.spend([quotas.Correction(request, answer.draw, {"tokens": -1})]))

    request, first = meter.spend(QUOTA, tokens=1)
    line_up(meter, size + 400, lane, lambda id: meter.spend(QUOTA, id, tokens=1)[1].draw)
    meter.run(quotas.spend([quotas.Correction(request, first.draw, {"tokens": -1})]))
    under_an_old_snapshot(meter, size, use)


@row(size=40)
def turns_for_a_quota_under_an_old_snapshot(meter, size):
    quota_line(meter, size, LANES["one lane"])


@row(size=40)
def turns_of_many_lanes_for_a_quota_under_an_old_snapshot(meter, size):
    quota_line(meter, size, LANES["a lane each"])


@row(size=40)
def turns_for_a_lease_under_an_old_snapshot(meter, size):
    [holder] = meter.add(1)
    meter.claim()
    token = meter.lease("gpu", holder)
    line_up(meter, size + 400, LANES["one lane"], lambda id: meter.lease("gpu", id))
    meter.release("gpu", token)
    under_an_old_snapshot(meter, size, lambda id: meter.release("gpu", meter.lease("gpu", id)))


@row(size=150)
def passing_over_a_paused_queue(meter, size):
    request, first = meter.spend(QUOTA, tokens=1)
    park_all(meter, size, lambda id: meter.spend(QUOTA, id, tokens=1))
    line_up(meter, 1, LANES["a lane each"], lambda id: meter.spend(QUOTA, id, tokens=1)[1].draw)
    meter.set_queue("idle", paused=True)
    meter.sql("VACUUM")
    with meter.measure():
        meter.run(quotas.spend([quotas.Correction(request, first.draw, {"tokens": -1})]))
        assert len(meter.claim()) == 1


def root_with_dependents(meter, size):
    [root] = meter.add(1)
    meter.claim()
    meter.add(size, after=root, queue="idle")
    settle(meter)
    return root


@row(size=2000)
def endings_beside_many_jobs_after_one_once_analysed(meter, size):
    root_with_dependents(meter, size)
    ids = meter.add(200)
    meter.add(1, after=ids, queue="idle")
    settle(meter)
    meter.sql("VACUUM ANALYZE")
    with meter.measure(jobs=200):
        work_off(meter, 200, want=100)


@row(size=1500)
def cancelling_a_job_that_many_come_after(meter, size):
    [root] = meter.add(1, delay=HOUR)
    meter.add(size, after=root)
    settle(meter)
    with meter.measure():
        meter.on_job("cancel", root)
    meter.follow_up()
    assert meter.run(read.stats(None)).cancelled == size + 1


@row(size=500)
def a_join_under_a_root_that_many_come_after(meter, size):
    root = root_with_dependents(meter, size)
    shared = NewJob("t", dedup="shared", delay=HOUR)
    meter.enqueue_many([shared])
    first = NewJob("t", ordering=Ordering("lane"))
    with meter.measure():
        meter.join(root, [first, NewJob("t", after=first), shared])


@row(size=100)
def an_idle_worker_beside_debounced_jobs_behind_parked_ones(meter, size):
    jobs = [NewJob("t", dedup=Dedup(str(n), "debounce", window=0.001)) for n in range(size)]
    unseen = """
        SELECT FROM towpath.job WHERE debouncing
        AND id NOT IN (SELECT id FROM towpath.scheduled WHERE due_at > now() + '0.1 s')
    """
    for parks in (True, False):
        meter.enqueue_many(jobs)
        while meter.sql(unseen):
            for id in meter.claim(1000):
                assert parks
                meter.ask(id, "event", "go")
                meter.park(id)
    with meter.measure() as counts:
        soon = "SELECT count(*) FROM towpath.scheduled WHERE due_at < now() + interval '1 minute'"
        counts["looks in the next minute"] = meter.sql(soon)[0][0] + 1


@row(size=5000)
def stats_after_single_enqueues_and_a_vacuum(meter, size):
    meter.add(1000)
    meter.sql("SELECT count(towpath._enqueue_v2('[{\"type\": \"t\"}]', n::text, false))"
              " FROM generate_series(1, %s) n", size)  # fmt: skip
    meter.sql("SELECT towpath._merge_enqueue_tallies('default')")
    meter.sql("VACUUM")
    with meter.measure():
        assert meter.run(read.stats(None)).pending == size + 1000


@row(size=20)
def what_finished_tenants_leave_behind(meter, size):
    for n in range(size):
        [id] = meter.add(1, queue=f"tenant:{n}")
        meter.claim(1, [f"tenant:{n}"])
        meter.spend(Quota(f"tenant:{n}", tokens=Rate(5, 1)), id, tokens=1)
        meter.finish(id)
    meter.run(maintenance.store_retention(None, 0, True))
    meter.run(maintenance.fold_tally(10_000))
    for table, column in {
        "total": "changed_at",
        "quota": "review_at",
        "quota_total": "stored_at",
        "draw": "expires_at",
    }.items():
        meter.sql(f"UPDATE towpath.{table} SET {column} = {column} - interval '2 days'")
    for step in (
        maintenance.drop_expired,
        maintenance.drop_unused_queues,
        maintenance.drop_unused_quotas,
    ):
        meter.run(step(1000))
    tables = ("queue_name", "total", "quota", "quota_limit", "quota_total")
    with meter.measure() as counts:
        counts["rows"] = sum(meter.sql(f"SELECT count(*) FROM towpath.{t}")[0][0] for t in tables)
    assert meter.run(read.stats(None)).completed == size
