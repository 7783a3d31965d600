-- What lets `drain(skip_delays=True)` pass over time in an application's tests.

-- The quotas that jobs are in line for, and that have a use or a cool-down to forget.
CREATE OR REPLACE FUNCTION _short_quotas() RETURNS SETOF text LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY
    SELECT name FROM quota
    WHERE (cool_until IS NOT NULL OR EXISTS (SELECT FROM draw WHERE draw.quota = name))
      AND EXISTS (SELECT FROM _line_order('quota', name, 1));
END $$;

-- The job that is due soonest of those that are not yet, and whether a rate or a cool-down is running.
CREATE OR REPLACE FUNCTION _next_wait(_queues text[]) RETURNS json LANGUAGE plpgsql AS $$
BEGIN
    RETURN json_build_array(
        (SELECT id FROM jobs WHERE due_at > clock_timestamp() AND coalesce(queue = ANY (_queues), true)
           AND (waiting_for IS NULL OR EXISTS (SELECT FROM wait WHERE job_id = id AND awaited AND kind IN ('sleep', 'lease')))
           AND CASE WHEN (SELECT is_behind FROM scheduled WHERE id = jobs.id)
                    THEN NOT EXISTS (SELECT FROM job WHERE jobs.id = ANY (sleepers)) ELSE true END
         ORDER BY due_at, id LIMIT 1),
        EXISTS (SELECT FROM rated_start) OR EXISTS (SELECT FROM lease WHERE cooling) OR EXISTS (SELECT FROM _short_quotas()));
END $$;
CALL _entry_point('next_wait_v1');

CREATE OR REPLACE FUNCTION _forget_limits() RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    _quotas text[] := ARRAY(SELECT _short_quotas());
BEGIN
    DELETE FROM draw WHERE quota = ANY (_quotas);
    UPDATE quota SET cool_until = NULL WHERE name = ANY (_quotas);
    UPDATE alarm SET ring_at = clock_timestamp();
    DELETE FROM lease WHERE cooling;
    DELETE FROM rated_start;
    PERFORM _signal(queue, key, 0) FROM lane_state WHERE wake_at IS NOT NULL;
    RETURN true;
END $$;
CALL _entry_point('forget_limits_v1');

-- Brings forward the timeout that would come first.
CREATE OR REPLACE FUNCTION _time_out_next(_queues text[]) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    _id bigint := (
        SELECT id FROM scheduled WHERE awaiting AND due_at > clock_timestamp() AND due_at < _never()
        AND coalesce(queue = ANY (_queues), true)
        AND EXISTS (SELECT FROM wait WHERE job_id = id AND awaited AND kind IN ('event', 'join') AND wait.due_at IS NOT NULL)
        ORDER BY due_at, id LIMIT 1);
BEGIN
    PERFORM FROM job WHERE id = _id FOR UPDATE;
    UPDATE wait SET due_at = clock_timestamp() WHERE ctid = (
        SELECT ctid FROM wait WHERE job_id = _id AND awaited AND kind IN ('event', 'join') ORDER BY due_at LIMIT 1);
    UPDATE scheduled SET due_at = clock_timestamp() WHERE id = _id;
    RETURN FOUND;
END $$;
CALL _entry_point('time_out_next_v1');

-- Brings forward the wait of one of these kinds that is due soonest, among jobs whose runs stay in place.
CREATE OR REPLACE FUNCTION _hurry_waits(_ids bigint[], _kinds text[]) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM job WHERE id = ANY (_ids) ORDER BY id FOR UPDATE;
    UPDATE wait SET due_at = clock_timestamp() WHERE ctid = (
        SELECT ctid FROM wait WHERE job_id = ANY (_ids) AND awaited AND kind = ANY (_kinds) AND due_at > clock_timestamp()
        ORDER BY due_at LIMIT 1);
    RETURN FOUND;
END $$;
CALL _entry_point('hurry_waits_v1');
