-- The invariants that every other file keeps. One statement, so one snapshot and no locks.
-- It reads whole tables, which the settings of plans.sql would make quadratic.
-- Those of waits, debounce keys and quotas come first.
CREATE OR REPLACE FUNCTION _check_waits() RETURNS SETOF text LANGUAGE sql STABLE AS $$
    WITH counted AS (
        SELECT waiter_id AS job_id, name, count(*) AS jobs, count(*) FILTER (WHERE outcome = 'completed') AS completed,
               count(*) FILTER (WHERE outcome = 'dlq') AS dlq, count(*) FILTER (WHERE outcome = 'cancelled') AS cancelled
        FROM edge GROUP BY waiter_id, name
    ), unfinished AS (
        SELECT id FROM job EXCEPT SELECT id FROM ended
    ), noted AS (
        SELECT unnest(changed || linked) AS id FROM note
    ), to_look_at AS (
        SELECT unnest(waiters) AS id FROM note UNION SELECT job_id FROM sweep
        UNION SELECT waiter_id FROM edge JOIN noted ON noted.id = edge.job_id
    ), parked AS (
        SELECT id, due_at FROM scheduled WHERE awaiting
    )
    (SELECT format('Job %s has wrong counts of the jobs that it waits for.', w.job_id)
     FROM wait w JOIN unfinished ON id = w.job_id LEFT JOIN counted c ON (c.job_id, c.name) = (w.job_id, w.name)
     WHERE kind IN ('join', 'after') AND (w.jobs, w.completed, w.dlq, w.cancelled) <> (
         coalesce(c.jobs, 0), coalesce(c.completed, 0), coalesce(c.dlq, 0), coalesce(c.cancelled, 0)) LIMIT 20)
    UNION ALL
    (SELECT format('Job %s has ended, and nothing will tell job %s, which waits for it.', job_id, waiter_id)
     FROM edge JOIN unfinished waiter ON waiter.id = waiter_id
     WHERE outcome = 'open' AND NOT EXISTS (SELECT FROM unfinished WHERE id = job_id)
       AND NOT EXISTS (SELECT FROM noted WHERE id = job_id) LIMIT 20)
    UNION ALL
    (SELECT format('Job %s counts job %s as completed, which has not ended.', waiter_id, job_id)
     FROM edge JOIN unfinished ON id = job_id WHERE outcome = 'completed' LIMIT 20)
    UNION ALL
    (SELECT format('Job %s waits for a job that waits for it.', waiter_id)
     FROM (SELECT DISTINCT waiter_id FROM edge JOIN job ON job.id = edge.job_id JOIN unfinished ON unfinished.id = waiter_id
           WHERE name <> '' AND outcome = 'open' AND parent_id IS DISTINCT FROM waiter_id) sharers
     WHERE waiter_id IN (SELECT id FROM _waiters_above(waiter_id)) LIMIT 20)
    UNION ALL
    (SELECT format('Job %s is parked for good, but waits for nothing.', id) FROM parked
     WHERE due_at = _never() AND NOT EXISTS (SELECT FROM wait WHERE job_id = id AND awaited) LIMIT 20)
    UNION ALL
    (SELECT format('What job %s waits for has come, and nothing will wake it.', id) FROM parked
     WHERE due_at > clock_timestamp() AND EXISTS (SELECT FROM wait WHERE job_id = id AND awaited AND _has_come(wait))
       AND NOT EXISTS (SELECT FROM to_look_at WHERE to_look_at.id = parked.id) LIMIT 20)
    UNION ALL
    (SELECT format('Jobs %s run at once with one debounce key.', string_agg(id::text, ' and ' ORDER BY id))
     FROM running JOIN debounce d USING (id) GROUP BY d.queue, d.type, d.key HAVING count(*) > 1 LIMIT 20)
    UNION ALL
    (SELECT format('Job %s is in the line of the %s %L, where nothing will call it.', job_id, w.kind, w.name)
     FROM wait w JOIN unfinished ON id = job_id
     LEFT JOIN line_share s ON (s.kind, s.name, s.priority, s.queue, s.lane) = (w.kind, w.name, w.priority, w.queue, w.lane)
     LEFT JOIN line_state l ON (l.kind, l.name) = (w.kind, w.name)
     LEFT JOIN line_tier t ON (t.kind, t.name, t.priority) = (w.kind, w.name, w.priority)
     WHERE turn IN ('continuing', 'staying', 'waiting') AND (position > (floors -> turn)::bigint AND CASE
         WHEN s.arrival IS NULL THEN s.alarm_id IN (SELECT id FROM alarm)
         ELSE l.priority >= s.priority AND (s.tag, s.arrival) >= (t.clock, t.arrival) AND l.alarm_id IN (SELECT id FROM alarm)
     END) IS NOT TRUE LIMIT 20)
    UNION ALL
    (SELECT format('Quota %L counts %s %s in its window, but its grants add up to %s.',
                   last.quota, trim_scale(last.used), last.unit, trim_scale(coalesce(sum(d.amount), 0)))
     FROM (SELECT DISTINCT ON (quota, unit) * FROM draw ORDER BY quota, unit, id DESC) last
     LEFT JOIN draw d ON (d.quota, d.unit) = (last.quota, last.unit) AND d.at > last.left_by
     WHERE _draw_expiry(last.left_by, last.per) > clock_timestamp()
     GROUP BY last.quota, last.unit, last.used HAVING last.used <> coalesce(sum(d.amount), 0) LIMIT 20)
$$;

CREATE OR REPLACE FUNCTION _check() RETURNS text[] LANGUAGE sql STABLE
SET enable_seqscan = on SET enable_hashjoin = on SET enable_mergejoin = on SET enable_sort = on
SET enable_nestloop = off AS $$
    WITH places AS (
        SELECT id, count(*) FILTER (WHERE state = 'job') AS bodies,
               count(*) FILTER (WHERE state <> 'job') AS states
        FROM (SELECT id, state FROM _place UNION ALL SELECT id, 'job' FROM job) rows GROUP BY id
    ), lanes AS (
        SELECT queue, key, count(*) FILTER (WHERE part = 'state') AS states,
               coalesce(sum(n) FILTER (WHERE part = 'state'), 0) AS held,
               count(*) FILTER (WHERE part = 'holder') AS holders,
               coalesce(sum(n) FILTER (WHERE part = 'signal'), 0) AS freed,
               count(*) FILTER (WHERE part IN ('signal', 'asleep', 'paused')) AS excuses,
               count(*) FILTER (WHERE part = 'waiter') AS waiters,
               min(n) FILTER (WHERE part = 'waiter' AND n > 0) AS first_position,
               max(n) FILTER (WHERE part = 'floor') AS floor,
               coalesce(max(n) FILTER (WHERE part = 'override'), max(n) FILTER (WHERE part = 'cap')) AS cap
        FROM (
            SELECT queue, key, 'state' AS part, held::bigint AS n FROM lane_state
            UNION ALL SELECT queue, key, 'cap', cap FROM lane_state
            UNION ALL SELECT queue, key, 'floor', floor FROM lane_state
            UNION ALL SELECT queue, key, 'asleep', 0 FROM lane_state WHERE wake_at IS NOT NULL
            UNION ALL SELECT queue, key, 'override', cap FROM lane
            UNION ALL SELECT queue, key, 'paused', 0 FROM lane WHERE paused
            UNION ALL SELECT queue, lane, 'paused', 0 FROM blocker
            UNION ALL SELECT queue, lane, 'signal', freed FROM signal
            UNION ALL SELECT queue, lane, 'waiter', position FROM waiting
            UNION ALL SELECT queue, lane, 'holder', 0 FROM ready WHERE lane IS NOT NULL
            UNION ALL SELECT queue, lane, 'holder', 0 FROM running WHERE lane IS NOT NULL
            UNION ALL SELECT queue, lane, 'holder', 0 FROM scheduled WHERE position IS NOT NULL
        ) parts GROUP BY queue, key
    ), counts AS (
        SELECT queue, status, sum(counted) AS counted, sum(found) AS found FROM (
            SELECT queue, 'unfinished' AS status, unfinished AS counted, 0 AS found FROM total
            UNION ALL SELECT queue, 'unfinished', unfinished, 0 FROM tally
            UNION ALL SELECT queue, 'retrying', retrying, 0 FROM total
            UNION ALL SELECT queue, 'retrying', retrying, 0 FROM tally
            UNION ALL SELECT queue, 'dlq', dlq, 0 FROM total
            UNION ALL SELECT queue, 'dlq', dlq, 0 FROM tally
            UNION ALL SELECT queue, status, 0, 1 FROM jobs WHERE status IN ('retrying', 'dlq')
            UNION ALL SELECT queue, 'unfinished', 0, 1 FROM jobs WHERE ended_at IS NULL
        ) parts GROUP BY queue, status
    )
    SELECT ARRAY(
        SELECT _check_waits()
        UNION ALL
        (SELECT format('Job %s has %s bodies and is in %s states, not one of each.', id, bodies, states)
         FROM places WHERE (bodies, states) <> (1, 1) LIMIT 20)
        UNION ALL
        (SELECT format('Job %s is filed under another queue or lane than its own.', id)
         FROM (
             SELECT id, queue, lane FROM scheduled UNION ALL SELECT id, queue, lane FROM waiting
             UNION ALL SELECT id, queue, lane FROM ready UNION ALL SELECT id, queue, lane FROM running
         ) filed JOIN job USING (id)
         WHERE (filed.queue, filed.lane) IS DISTINCT FROM (job.queue, job.lane) LIMIT 20)
        UNION ALL
        (SELECT format('Lane %L of queue %L %s.', key, queue, problem)
         FROM (
             SELECT queue, key, CASE
                 WHEN states > 1 THEN format('has %s states', states)
                 WHEN held - freed <> holders
                     THEN format('counts %s held slots, but %s jobs hold one', held - freed, holders)
                 WHEN first_position <= floor THEN 'has a waiting job below its floor'
                 WHEN waiters > 0 AND excuses = 0 AND held < coalesce(cap, 1)
                     THEN format('has a free slot, and %s waiting jobs that nothing will admit', waiters)
             END AS problem FROM lanes
         ) judged WHERE problem IS NOT NULL LIMIT 20)
        UNION ALL
        (SELECT format('Lane %L of queue %L is paused by job %s, which is not in the DLQ.', lane, queue, job_id)
         FROM blocker WHERE NOT EXISTS (SELECT FROM ended WHERE id = job_id AND status = 'dlq') LIMIT 20)
        UNION ALL
        (SELECT format('Queue %L counts %s %s jobs, but has %s.', queue, counted, status, found)
         FROM counts WHERE counted <> found LIMIT 20));
$$;
CALL _entry_point('check_v1');
