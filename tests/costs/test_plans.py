"""A plan is made once, perhaps while a table is empty, and is kept as the table grows."""


def test_the_tickets_of_a_job_are_not_sought_through_all_lines(sql):
    sql("SET enable_seqscan = off; SET enable_bitmapscan = off; ANALYZE towpath.wait")
    ids = list(range(100))
    tickets = f"towpath.wait WHERE job_id = ANY (ARRAY{ids}) AND turn IS NOT NULL"
    plan = sql(f"EXPLAIN SELECT FROM {tickets} LIMIT 1")
    assert any("Index Cond: (job_id = ANY" in line for (line,) in plan), plan
