-- Folding notes: counting the jobs that have ended, and waking those that waited for them.
--
-- Every change that could end a wait leaves a note, and so does parking. Whichever commits last
-- therefore causes a fresh look. Nothing here waits for a lock: what is busy goes into a new note.

-- Whether an ending may have begun before the job got its newest edge, and not have committed yet. An
-- ending that begins after this has said no will see that edge.
CREATE OR REPLACE FUNCTION _ending_in_flight(_id bigint) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM job WHERE id = _id AND (SELECT id FROM job WHERE id = _id FOR SHARE SKIP LOCKED) IS NULL
    ) OR EXISTS (
        SELECT FROM running
        WHERE id = _id AND (SELECT id FROM running WHERE id = _id FOR KEY SHARE SKIP LOCKED) IS NULL);
END $$;

-- What an edge to this job should say. One that was purged counts as cancelled.
CREATE OR REPLACE FUNCTION _outcome_of(_id bigint) RETURNS TABLE (outcome text) LANGUAGE sql STABLE AS $$
    SELECT coalesce((SELECT status FROM ended WHERE id = _id), (SELECT 'open' FROM job WHERE id = _id),
                    (SELECT 'completed' FROM dedup WHERE job_id = _id AND completed LIMIT 1), 'cancelled')
    OFFSET 0
$$;

CREATE OR REPLACE FUNCTION _is_counting(_waiter bigint, _name text) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM wait WHERE (job_id, kind, name) = (_waiter, _kind_of(_name), _name) AND answered_at IS NULL);
END $$;

-- Gives edges, whose waiters are locked, their new outcomes, and keeps the waits' counts in step.
-- An edge that has been updated since it was read has a new ctid, and so is left alone.
CREATE OR REPLACE FUNCTION _set_outcomes(_rows tid[], _outcomes text[]) RETURNS int LANGUAGE plpgsql AS $$
DECLARE
    _count int;
    _reopened bigint[];
BEGIN
    WITH changed AS (
        UPDATE edge SET outcome = new.outcome
        FROM (
            SELECT edge_row, given.outcome, old.outcome AS was FROM (SELECT unnest(_rows) AS edge_row, unnest(_outcomes) AS outcome) given
            CROSS JOIN LATERAL (SELECT waiter_id, name, outcome FROM edge WHERE ctid = edge_row LIMIT 1) old
            -- A wait that has an open edge cannot have been answered meanwhile.
            WHERE CASE WHEN old.outcome = 'open' THEN true ELSE _is_counting(old.waiter_id, old.name) END OFFSET 0
        ) new
        WHERE edge.ctid = edge_row RETURNING waiter_id, name, job_id, was, edge.outcome
    ), counted AS (
        UPDATE wait
        SET completed = wait.completed + sums.completed, dlq = wait.dlq + sums.dlq,
            cancelled = wait.cancelled + sums.cancelled, counted_at = clock_timestamp()
        FROM (
            SELECT (SELECT ctid FROM wait
                    WHERE (job_id, kind, name) = (waiter_id, _kind_of(changed.name), changed.name)) AS wait_row,
                   count(*) FILTER (WHERE outcome = 'completed') AS completed,
                   count(*) FILTER (WHERE outcome = 'dlq') - count(*) FILTER (WHERE was = 'dlq') AS dlq,
                   count(*) FILTER (WHERE outcome = 'cancelled') - count(*) FILTER (WHERE was = 'cancelled') AS cancelled
            FROM changed GROUP BY waiter_id, name OFFSET 0
        ) sums WHERE wait.ctid = wait_row
    )
    SELECT count(*), array_agg(job_id) FILTER (WHERE outcome = 'open') INTO _count, _reopened FROM changed;
    -- Such a job may end again before this commits, and its note would find nothing to change.
    IF _reopened IS NOT NULL THEN
        INSERT INTO note (id, linked) VALUES (nextval('tick'), _reopened);
    END IF;
    RETURN _count;
END $$;

-- Wakes those of the locked jobs whose wait is over. One whose dependency did not complete ends here.
-- Returns the queues in which it has made jobs due, for the caller to take those jobs or to tell the workers.
CREATE OR REPLACE FUNCTION _wake(_ids bigint[]) RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    _tick bigint := nextval('tick');  -- the floor on due times counts on this coming before the clock is read
    _now timestamptz := clock_timestamp();
    _endings ending[];
    _queues text[];
    _any_delayed boolean;
    _any_running boolean;
BEGIN
    WITH woken AS MATERIALIZED (
        SELECT given.id, parked.*, over.wait_row, over.kind, CASE
                   WHEN kind <> 'after' OR allow_failures THEN NULL
                   WHEN dlq > 0 THEN 'dlq' WHEN cancelled > 0 THEN 'cancelled' END AS status,
               CASE WHEN kind = 'after' AND dlq + cancelled > 0 THEN _name_failures(whole) END AS error
        FROM (SELECT unnest(_ids) AS id) given
        CROSS JOIN LATERAL (
            SELECT ctid AS wait_row, wait AS whole, kind, allow_failures, dlq, cancelled FROM wait
            WHERE job_id = given.id AND awaited AND _has_come(wait) LIMIT 1
        ) over
        CROSS JOIN LATERAL (
            -- A row that is locked has come due, and is being promoted already.
            SELECT ctid AS parked_row, queue, lane FROM scheduled
            WHERE id = given.id AND awaiting AND wait_row IS NOT NULL FOR UPDATE SKIP LOCKED
        ) parked
    ), answered AS (
        UPDATE wait SET answered_at = _now, awaited = false, error = woken.error
        FROM woken WHERE wait.ctid = wait_row AND woken.kind = 'after'
    ), made_due AS (
        -- A job that has never started does not overtake others in its lane.
        UPDATE scheduled SET awaiting = false, due_at = new.due_at, rank = coalesce(new.rank, scheduled.rank)
        FROM (
            SELECT parked_row, CASE WHEN kind = 'after' THEN greatest(scheduled_for, _now) ELSE _now END AS due_at,
                   CASE WHEN woken.lane IS NULL THEN _rank(priority, true) END AS rank
            FROM woken CROSS JOIN LATERAL (SELECT priority, scheduled_for FROM job WHERE id = woken.id LIMIT 1) job
            WHERE status IS NULL OFFSET 0
        ) new WHERE scheduled.ctid = parked_row RETURNING scheduled.due_at
    )
    SELECT array_agg(_ending(id, queue, status, reason => 'DependencyFailed: ' || error))
               FILTER (WHERE status IS NOT NULL), array_agg(DISTINCT queue),
           EXISTS (SELECT FROM made_due WHERE due_at > _now), count(*) < cardinality(_ids)
    INTO _endings, _queues, _any_delayed, _any_running FROM woken;
    IF _endings IS NOT NULL THEN
        WITH removed AS (
            DELETE FROM scheduled WHERE id = ANY (ARRAY(SELECT id FROM unnest(_endings))) RETURNING queue, lane
        )
        INSERT INTO signal (id, queue, lane) SELECT nextval('tick'), queue, lane FROM removed WHERE lane IS NOT NULL;
        PERFORM _end_jobs(_endings);
    END IF;
    IF _any_running THEN  -- a run that has not parked is answered in place
        PERFORM _notify('answer', worker_id::text) FROM running
        WHERE id = ANY (_ids) AND (SELECT true FROM wait WHERE job_id = id AND awaited AND _has_come(wait) LIMIT 1);
    END IF;
    IF _any_delayed THEN
        PERFORM _notify_work(_queues);
    END IF;
    RETURN _queues;
END $$;

-- Takes the oldest notes past _floor, up to about _limit jobs, as one note.
CREATE OR REPLACE FUNCTION _take_notes(_floor bigint, _limit int) RETURNS note LANGUAGE plpgsql AS $$
DECLARE
    _taken note;
BEGIN
    WITH oldest AS MATERIALIZED (
        SELECT ctid, id, cardinality(changed) + cardinality(linked) + cardinality(waiters) AS jobs
        FROM note WHERE id > _floor ORDER BY id LIMIT _limit / 10 + 1 FOR UPDATE SKIP LOCKED
    ), taken AS (
        DELETE FROM note WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM (SELECT ctid, sum(jobs) OVER (ORDER BY id) - jobs AS before FROM oldest) summed
            WHERE before < _limit)) RETURNING *
    )
    SELECT max(id), ARRAY(SELECT DISTINCT unnest(changed) FROM taken),
           ARRAY(SELECT DISTINCT unnest(linked) FROM taken), ARRAY(SELECT DISTINCT unnest(waiters) FROM taken)
    INTO _taken FROM taken;
    RETURN _taken;
END $$;

-- Looks at about _limit jobs at most. Returns how many it did, and when to call it again, which is null if
-- no note is left. `woken` is what _wake returns.
CREATE OR REPLACE FUNCTION _fold_notes(
    _floor bigint, _limit int = 5000, OUT jobs int, OUT again_at timestamptz, OUT woken text[]
) LANGUAGE plpgsql AS $$
DECLARE
    _note note;
    _left note;
    _found int;
    _rows tid[];
    _outcomes text[];
    _locked bigint[];
    _deleted bigint[];
BEGIN
    _note := _take_notes(_floor, _limit);
    _left.linked := '{}';
    IF _note.linked <> '{}' THEN
        _left.linked := ARRAY(SELECT id FROM unnest(_note.linked) AS id WHERE _ending_in_flight(id));
    END IF;
    _note.changed := _note.changed || _note.linked;

    -- The edges that are out of date. An answered wait keeps its own as they were.
    WITH stale AS MATERIALIZED (
        SELECT link.*, outcome FROM (SELECT DISTINCT unnest(_note.changed) AS id) changed
        CROSS JOIN LATERAL _outcome_of(changed.id)
        CROSS JOIN LATERAL (SELECT unnest(array_remove(ARRAY['open', 'dlq'], outcome)) AS was) earlier
        CROSS JOIN LATERAL (
            SELECT ctid AS edge_row, waiter_id, name, job_id FROM edge
            -- With the order and the limit, no statistics can make it read the whole table for each job.
            WHERE job_id = changed.id AND edge.outcome = was
              AND CASE WHEN was = 'open' THEN true ELSE _is_counting(waiter_id, name) END
            ORDER BY waiter_id LIMIT _limit
        ) link
        LIMIT _limit
    ), waiters AS MATERIALIZED (
        -- Null for one that has been deleted.
        SELECT id, coalesce((SELECT true FROM job WHERE job.id = wanted.id FOR UPDATE SKIP LOCKED),
                            (SELECT false FROM job WHERE job.id = wanted.id)) AS is_locked
        FROM (SELECT waiter_id AS id FROM stale UNION SELECT unnest(_note.waiters)) wanted
    )
    SELECT count(*), array_agg(edge_row) FILTER (WHERE is_free), array_agg(outcome) FILTER (WHERE is_free),
           coalesce(array_agg(DISTINCT job_id) FILTER (WHERE is_busy), '{}'),
           ARRAY(SELECT id FROM waiters WHERE is_locked),
           ARRAY(SELECT id FROM waiters WHERE NOT is_locked),
           ARRAY(SELECT id FROM waiters WHERE is_locked IS NULL)
    INTO _found, _rows, _outcomes, _left.changed, _locked, _left.waiters, _deleted
    FROM (SELECT *, waiter_id IN (SELECT id FROM waiters WHERE is_locked) AS is_free,
                 waiter_id IN (SELECT id FROM waiters WHERE NOT is_locked) AS is_busy FROM stale) judged;

    IF _set_outcomes(_rows, _outcomes) < cardinality(_rows) OR _found = _limit THEN
        _left.changed := _note.changed;
    END IF;
    woken := _wake(_locked);
    IF _deleted <> '{}' THEN  -- as when an event is committed after its job was purged
        PERFORM _forget_waits(_deleted);
    END IF;

    IF _left.changed || _left.linked || _left.waiters <> '{}' THEN
        INSERT INTO note (id, changed, linked, waiters)
        VALUES (nextval('tick'), _left.changed, _left.linked, _left.waiters) RETURNING id INTO _left.id;
    END IF;
    -- If the only notes left are about rows that other transactions have locked, pause before the next try.
    jobs := _found + cardinality(_note.waiters);
    again_at := clock_timestamp() + (
        SELECT CASE WHEN (_note.id IS NULL OR id = _left.id) AND NOT (_found = _limit AND _locked <> '{}')
                    THEN interval '5 ms' ELSE '0' END
        FROM note WHERE id > _floor ORDER BY id LIMIT 1);
END $$;

-- Where a worker's scan of the notes may start; see work/floors.sql.
CREATE OR REPLACE FUNCTION _note_floor(_old bigint, _horizon bigint) RETURNS bigint LANGUAGE plpgsql AS $$
BEGIN
    RETURN least(_horizon, (SELECT id - 1 FROM note WHERE id > coalesce(_old, 0) ORDER BY id LIMIT 1));
END $$;
