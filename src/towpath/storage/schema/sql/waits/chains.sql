-- A fast path for a chain: the job that comes after a completed one is made ready in the same commit, with no note.
-- With it the `chain` benchmark is 1.4 times as fast.

-- Does what folding the note of this completion and promoting the follower would. Returns the follower's queue, or
-- null, with nothing changed, unless there is just one follower and it waits for nothing else. An edge that is not
-- committed yet leaves a note of its own, as it does beside any ending.
CREATE OR REPLACE FUNCTION _release_follower(_id bigint) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    _tick bigint := nextval('tick');
    _now timestamptz := clock_timestamp();
    _edges edge[] := ARRAY(SELECT edge FROM edge WHERE job_id = _id ORDER BY outcome, waiter_id LIMIT 2);
    _edge edge := _edges[1];
    _job record;
    _found record;
BEGIN
    IF (cardinality(_edges) = 1 AND _edge.name = '' AND _edge.outcome = 'open') IS NOT TRUE THEN
        RETURN NULL;
    END IF;
    SELECT queue, priority INTO _job FROM job
    WHERE id = _edge.waiter_id AND lane IS NULL AND scheduled_for <= _now FOR UPDATE SKIP LOCKED;
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;
    -- Read under the follower's lock, as another of its dependencies may have been counted since.
    SELECT (SELECT ctid FROM edge
            WHERE (waiter_id, name, position) = (_edge.waiter_id, '', _edge.position) AND outcome = 'open') AS edge_row,
           (SELECT ctid FROM wait
            WHERE (job_id, kind, name) = (_edge.waiter_id, 'after', '') AND awaited AND jobs = completed + 1) AS wait_row,
           (SELECT ctid FROM scheduled WHERE id = _edge.waiter_id AND awaiting FOR UPDATE SKIP LOCKED) AS parked_row,
           EXISTS (SELECT FROM sweep WHERE job_id = _edge.waiter_id AND name = '') AS is_swept
    INTO _found;
    IF num_nulls(_found.edge_row, _found.wait_row, _found.parked_row) > 0 OR _found.is_swept THEN
        RETURN NULL;
    END IF;
    UPDATE edge SET outcome = 'completed' WHERE ctid = _found.edge_row;
    UPDATE wait SET completed = jobs, counted_at = _now, answered_at = _now, awaited = false WHERE ctid = _found.wait_row;
    DELETE FROM scheduled WHERE ctid = _found.parked_row;
    INSERT INTO ready (id, rank, turn, due_at, queue) VALUES (_edge.waiter_id, _rank(_job.priority, true), _tick, _now, _job.queue);
    RETURN _job.queue;
END $$;
