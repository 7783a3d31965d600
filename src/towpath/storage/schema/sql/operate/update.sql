-- Changing the payload, priority, queue or due time of jobs that wait, or that are in the DLQ.
-- In _changes, a key that is absent is left as it is.

-- Keeps workers from moving the locked jobs, and returns those that are neither running nor done.
-- A promotion holds its scheduled rows while it waits for their lanes, so waiting for such a row here
-- could deadlock. The call fails instead, and the client tries again.
CREATE OR REPLACE FUNCTION _hold_still(_ids bigint[]) RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    _lanes record;
    _held bigint[];
BEGIN
    FOR _lanes IN
        SELECT queue, array_agg(DISTINCT lane) AS keys FROM job WHERE id = ANY (_ids) AND lane IS NOT NULL
        GROUP BY queue ORDER BY queue
    LOOP
        PERFORM _lock_lanes(_lanes.queue, _lanes.keys);
    END LOOP;
    _held := ARRAY(SELECT id FROM scheduled WHERE id = ANY (_ids) FOR UPDATE SKIP LOCKED);
    _held := _held || ARRAY(SELECT id FROM waiting WHERE id = ANY (_ids) FOR UPDATE);
    _held := _held || ARRAY(SELECT id FROM ready WHERE id = ANY (_ids) FOR UPDATE);
    IF EXISTS (SELECT FROM (SELECT unnest(_ids) EXCEPT SELECT unnest(_held)) rest (job_id)
               WHERE (SELECT status IS NULL FROM _place WHERE id = job_id LIMIT 1)) THEN
        RAISE lock_not_available USING MESSAGE = 'a worker is moving a job that was to be updated';
    END IF;
    RETURN _held || ARRAY(SELECT id FROM unnest(_ids) AS given (id)
                          WHERE (SELECT status FROM ended WHERE id = given.id) = 'dlq');
END $$;

-- The dead job that pauses this job's lane, if moving _ids to another queue would part the lane. The jobs on
-- one side would then go on past the gap.
CREATE OR REPLACE FUNCTION _parted_blocker(_job job, _ids bigint[]) RETURNS bigint LANGUAGE plpgsql AS $$
BEGIN
    RETURN (
        SELECT min(job_id) FROM blocker WHERE (queue, lane) = (_job.queue, _job.lane)
        HAVING count(*) > 0 AND (bool_or(job_id <> ALL (_ids)) OR EXISTS (
            SELECT FROM waiting WHERE (queue, lane) = (_job.queue, _job.lane) AND id <> ALL (_ids)
            UNION ALL
            SELECT FROM scheduled WHERE (queue, lane) = (_job.queue, _job.lane) AND id <> ALL (_ids))));
END $$;

-- Why one of _ids cannot be given this due time or this queue. If it can, this returns null and has moved its
-- dedup key. Claims wait for the lanes that are locked by now, so it does not wait long for a producer.
CREATE OR REPLACE FUNCTION _update_refusal(_job job, _ids bigint[], _run_at timestamptz, _queue text) RETURNS text
LANGUAGE plpgsql SET lock_timeout = '20ms' AS $$
DECLARE
    _holder bigint;
BEGIN
    IF _run_at IS NOT NULL THEN
        IF EXISTS (SELECT FROM ended WHERE id = _job.id) THEN
            RETURN 'it is in the DLQ, where a job has no due time';
        ELSIF (SELECT awaiting FROM scheduled WHERE id = _job.id) THEN
            RETURN format('it waits for %s, and not for a due time', (SELECT waiting_for FROM jobs WHERE id = _job.id));
        END IF;
    END IF;
    IF _queue <> _job.queue THEN
        _holder := CASE WHEN _job.lane IS NOT NULL THEN _parted_blocker(_job, _ids) END;
        IF _holder IS NOT NULL THEN
            RETURN format('the dead job %s pauses its lane %L, which can move only whole. Replay or purge that job first',
                          _holder, _job.lane);
        ELSIF coalesce(_job.lane, '') !~ '^[^:]+:.' AND (SELECT require_ordering FROM queue WHERE name = _queue) THEN
            RETURN format('queue %L requires an ordering whose key starts with a domain', _queue);
        ELSIF _job.lane IS NOT NULL AND _have_waiters(ARRAY[_job.id]) THEN
            SELECT above.id INTO _holder FROM _waiters_above(_job.id) above
            WHERE by_join AND _is_unfinished(above.id)
              AND (SELECT strict AND (queue, lane) = (_queue, _job.lane) FROM job WHERE id = above.id)
              AND (SELECT position IS NULL FROM scheduled WHERE id = above.id) IS NOT TRUE
            LIMIT 1;
            IF FOUND THEN
                RETURN format('job %s keeps its slot in that queue''s lane %L while it waits for this one',
                              _holder, _job.lane);
            END IF;
        END IF;
        _holder := _move_dedup_key(_job, _queue);
        IF _holder IS NOT NULL THEN
            RETURN format('job %s has its dedup key in queue %L', _holder, _queue);
        END IF;
    END IF;
    RETURN NULL;
END $$;

-- Files jobs again once their own rows have changed, and returns signals for the lanes that they were in.
--
--   the job                                    | goes to   | its place
--   awaits something                           | scheduled | keeps its slot, unless it changed queue
--   has no lane                                | ready     | its turn, unless its queue or rank changed
--                                              | scheduled | if it is not due
--   was scheduled, and is in the same lane     | scheduled | keeps its slot
--   is not due, and its lane is not strict     | scheduled | none, as at an enqueue
--   any other                                  | waiting   | the same, or the back of another queue's lane
--
-- A new turn or position is a new tick, since one below a floor would never be found.
CREATE OR REPLACE FUNCTION _refile(_ids bigint[], _run_at timestamptz) RETURNS signal[] LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := clock_timestamp();
    _signals signal[];
BEGIN
    WITH from_scheduled AS (
        DELETE FROM scheduled WHERE id = ANY (_ids)
        RETURNING id, 'scheduled' AS state, queue, rank, due_at, position, NULL::bigint AS turn, unhandled, awaiting
    ), from_waiting AS (
        DELETE FROM waiting WHERE id = ANY (_ids)
        RETURNING id, 'waiting', queue, rank, due_at, position, NULL::bigint, NULL::text COLLATE "C", false
    ), from_ready AS (
        DELETE FROM ready WHERE id = ANY (_ids)
        RETURNING id, 'ready', queue, rank, due_at, _front(position), turn, NULL::text COLLATE "C", false
    ), taken AS MATERIALIZED (
        SELECT *, nextval('tick') AS tick FROM (
            SELECT * FROM (TABLE from_scheduled UNION ALL TABLE from_waiting UNION ALL TABLE from_ready) states
            ORDER BY id
        ) in_order
    ), placed AS MATERIALIZED (
        SELECT old.id, j.queue, j.lane, new.rank, new.due_at, old.awaiting, goes_to,
               CASE WHEN NOT moved AND _run_at IS NULL THEN old.unhandled END AS unhandled,
               CASE WHEN NOT moved AND new.rank = old.rank THEN coalesce(old.turn, tick) ELSE tick END AS turn,
               CASE WHEN goes_to = 'waiting' THEN CASE WHEN moved THEN tick ELSE old.position END
                    WHEN old.state = 'scheduled' AND NOT moved THEN old.position END AS position,
               old.queue AS old_queue, old.state = 'ready' AS was_ready,
               old.state = 'ready' OR (old.state = 'scheduled' AND moved AND old.position IS NOT NULL) AS frees_slot
        FROM taken old
        CROSS JOIN LATERAL (
            SELECT queue, lane, strict, priority, queue <> old.queue AS moved FROM job WHERE id = old.id LIMIT 1
        ) j
        CROSS JOIN LATERAL (
            -- A job that had no handler was due: its time was when to give up on it.
            SELECT _rank(priority, old.rank % 2 <> 0) AS rank, CASE
                WHEN _run_at IS NOT NULL THEN greatest(_run_at, _now)
                WHEN moved AND old.unhandled IS NOT NULL THEN _now
                ELSE old.due_at END AS due_at
        ) new
        CROSS JOIN LATERAL (
            SELECT CASE
                WHEN old.awaiting THEN 'scheduled'
                WHEN j.lane IS NULL THEN CASE WHEN new.due_at <= _now THEN 'ready' ELSE 'scheduled' END
                WHEN old.state = 'scheduled' AND NOT moved THEN 'scheduled'
                WHEN new.due_at > _now AND NOT strict THEN 'scheduled'
                ELSE 'waiting' END AS goes_to
        ) decided
    ), put_off AS (
        INSERT INTO scheduled (id, rank, due_at, position, queue, lane, unhandled, awaiting)
        SELECT id, rank, greatest(due_at, _now), position, queue, lane, unhandled, awaiting
        FROM placed WHERE goes_to = 'scheduled'
    ), lined_up AS (
        INSERT INTO waiting (id, rank, due_at, position, queue, lane)
        SELECT id, rank, due_at, position, queue, lane FROM placed WHERE goes_to = 'waiting'
    ), made_ready AS (
        INSERT INTO ready (id, rank, turn, due_at, queue)
        SELECT id, rank, turn, due_at, queue FROM placed WHERE goes_to = 'ready'
    )
    SELECT array_agg(_lane_signal(old_queue, lane, frees_slot::int, was_ready)) INTO _signals
    FROM placed WHERE lane IS NOT NULL;
    RETURN _signals;
END $$;

-- Takes the counts of jobs that are about to change queue along, and the pauses that the dead ones cause.
CREATE OR REPLACE FUNCTION _move_belongings(_ids bigint[], _queue text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    WITH moving AS MATERIALIZED (
        SELECT id, queue, lane, cap, rate_limit, rate_per, retrying,
               (SELECT true FROM ended WHERE ended.id = job.id) IS TRUE AS dead
        FROM job WHERE id = ANY (_ids) AND queue <> _queue
    ), counts AS (
        SELECT queue, count(*) FILTER (WHERE NOT dead) AS unfinished, count(*) FILTER (WHERE dead) AS dlq,
               count(*) FILTER (WHERE retrying AND NOT dead) AS retrying
        FROM moving GROUP BY queue
    ), tallied AS (
        INSERT INTO tally (queue, unfinished, retrying, dlq)
        SELECT queue, -unfinished, -retrying, -dlq FROM counts
        UNION ALL SELECT _queue, unfinished, retrying, dlq FROM counts
    ), pauses AS (
        UPDATE blocker SET queue = _queue WHERE ctid = ANY (ARRAY(
            SELECT (SELECT ctid FROM blocker WHERE (queue, lane, job_id) = (m.queue, m.lane, m.id))
            FROM moving m WHERE dead))
    ), named AS (
        INSERT INTO queue_name (name) SELECT _queue
        WHERE EXISTS (SELECT FROM moving) AND (SELECT name FROM queue_name WHERE name = _queue LIMIT 1) IS NULL
    )
    -- A job's own limits count only if its new lane has none from a later enqueue.
    INSERT INTO signal (id, queue, lane, reorder, set_by, cap, rate_limit, rate_per)
    SELECT nextval('tick'), * FROM (
        (SELECT DISTINCT ON (lane) _queue, lane, bool_or(dead) OVER (PARTITION BY lane), id, cap, rate_limit, rate_per
         FROM moving WHERE lane IS NOT NULL ORDER BY lane, id DESC)
        UNION ALL
        SELECT DISTINCT queue, lane, false, NULL::bigint, NULL::int, NULL::int, NULL::float8
        FROM moving WHERE lane IS NOT NULL AND dead
    ) lanes;
    PERFORM _notify('work', queue) FROM job WHERE id = ANY (_ids) GROUP BY queue;
END $$;

-- The caller has locked the jobs' own rows.
CREATE OR REPLACE FUNCTION _update_jobs(_ids bigint[], _changes jsonb, OUT done int, OUT refused json[])
LANGUAGE plpgsql AS $$
DECLARE
    _payload json := _changes ->> 'payload';
    _priority int := _changes ->> 'priority';
    _queue text := _changes ->> 'queue';
    _run_at timestamptz := _changes ->> 'run_at';
    _lanes record;
BEGIN
    _ids := _hold_still(_ids);
    refused := '{}';
    IF _queue IS NOT NULL OR _run_at IS NOT NULL THEN
        SELECT coalesce(array_agg(id) FILTER (WHERE reason IS NULL), '{}'),
               coalesce(array_agg(_refusal(id, reason)) FILTER (WHERE reason IS NOT NULL), '{}')
        INTO _ids, refused
        FROM (SELECT id, _update_refusal(job, _ids, _run_at, _queue) AS reason FROM job WHERE id = ANY (_ids) OFFSET 0) judged;
    END IF;
    done := cardinality(_ids);
    IF _queue IS NOT NULL THEN
        PERFORM _move_belongings(_ids, _queue);
    END IF;
    UPDATE job
    SET payload = coalesce(_payload, payload), priority = coalesce(_priority, priority),
        scheduled_for = coalesce(_run_at, scheduled_for), queue = coalesce(_queue, queue),
        unhandled_since = CASE WHEN _run_at IS NULL AND coalesce(_queue, queue) = queue THEN unhandled_since END
    WHERE id = ANY (_ids);
    IF _changes - 'payload' = '{}' THEN
        RETURN;
    END IF;
    PERFORM _wake_sleepers(ARRAY(SELECT unnest(id || sleepers) FROM job WHERE id = ANY (_ids) AND dedup_key IS NOT NULL));
    IF _priority IS NOT NULL OR _queue IS NOT NULL THEN
        -- A job in the line of a quota or a lease asks again, and so gets the place that is now its own.
        PERFORM _give_up_tickets(_ids);
        UPDATE scheduled SET due_at = clock_timestamp()
        WHERE id = ANY (ARRAY(SELECT job_id FROM wait WHERE job_id = ANY (_ids) AND turn IS NOT NULL)) AND awaiting;
    END IF;
    -- At once, or a job that is still ready could start ahead of one that was called back.
    FOR _lanes IN
        SELECT queue, array_agg(freed_lane) AS signals FROM unnest(_refile(_ids, _run_at)) freed_lane GROUP BY queue
    LOOP
        PERFORM _admit(_lanes.queue, _lanes.signals, 0);
    END LOOP;
    PERFORM _notify('work', queue) FROM job WHERE id = ANY (_ids) GROUP BY queue;
END $$;
