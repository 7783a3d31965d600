"""The listings behind the pages, where their search is bounded or sampled."""

from towpath import NewJob, Ordering
from towpath.api.core import core_of
from towpath.storage.calls import read

from tests.dashboard.site import bury


async def every_page(listing, **only):
    pages = [await listing(**only)]
    while pages[-1].next:
        pages.append(await listing(after=pages[-1].next, **only))
    return [[job.id for job in page] for page in pages]


async def test_a_flood_hides_neither_a_small_queue_nor_its_own_lane(queue):
    old = await queue.enqueue_many(
        NewJob("rare", queue="small", **options)
        for options in ({}, {"delay": 60}, {"ordering": Ordering("a")})
    )
    old = [job.id for job in reversed(old)]
    flood = await queue.enqueue_many([NewJob("common", ordering=Ordering("z"))] * 26_000)

    assert await every_page(queue.get_jobs, queue="small", status="pending") == [old]
    assert await every_page(queue.get_jobs, limit=2, queue="small", status="pending") == [
        old[:2],
        old[2:],
    ]
    assert await every_page(queue.get_jobs, type="rare") == [old]
    [newest] = await queue.get_jobs(1, queue="default", status="pending")
    assert newest.id == flood[-1].id

    assert await every_page(queue.get_jobs, type="rare", status="pending") == [old]

    for budget, counted in [(30_000, (26_000, False)), (5000, (5000, True))]:
        [longest] = await core_of(queue).call(read.longest_lanes(None, budget, 1))
        assert (longest.key, longest.waiting, longest.more) == ("z", *counted)
    lanes = await core_of(queue).call(read.get_lanes(None, None, 5000, 10, None))
    assert [(lane.waiting, lane.more) for lane in lanes] == [(5000, True), (1, False)]
    assert [lane.waiting for lane in await queue.get_lanes()] == [26_000, 1]


async def test_a_search_of_a_large_dlq_goes_on_where_it_stopped(queue, sql):
    await queue.enqueue_many([NewJob("common")] * 15_002)
    sql("""
        WITH dead AS (DELETE FROM towpath.ready RETURNING id)
        INSERT INTO towpath.ended (id, ended_at, status, cause)
        SELECT id, now(), 'dlq', CASE WHEN id <= 4 THEN 'Rare' ELSE 'Common' END FROM dead;
        INSERT INTO towpath.tally (queue, unfinished, dlq) VALUES ('default', -15002, 15002)
    """)
    assert await every_page(queue.get_dlq, error="Rare") == [[4, 3, 2, 1]]


async def test_a_group_of_the_dlq_is_exactly_what_its_filter_picks(queue, sql):
    await bury(queue, "503", "503", "404", type="few")
    await bury(queue, *(f"no order {n}" for n in range(6)), type="many")
    bare, _ = await bury(queue, "a", "b", type="bare")
    sql("UPDATE towpath.ended SET cause = 'Fatal' WHERE id = %s", bare)

    groups = await core_of(queue).call(read.dlq_groups(None, 100, 10))
    assert sorted((group.type, group.error, group.jobs) for group in groups) == [
        ("bare", "Fatal", 2),
        ("few", "Fatal: 404", 1),
        ("few", "Fatal: 503", 2),
        ("many", "Fatal", 6),
    ]
    for group in groups:
        assert len(await queue.get_dlq(type=group.type, error=group.error)) == group.jobs
