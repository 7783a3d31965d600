-- What the queue does about a server's clock that steps back. Times that were asked for, such as a
-- `run_at`, go on by the clock. What would only hold work up for the length of the step is mended.

-- Moves each rate whose last start lies ahead back as a whole, as if no time had passed since.
CREATE OR REPLACE FUNCTION _pull_rates_back() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz;
BEGIN
    PERFORM pg_advisory_xact_lock(_lock_key('rate', number::text)) FROM generate_series(0, 63) AS number;
    _now := clock_timestamp();
    UPDATE rated_start SET started_at = started_at - lead, expires_at = expires_at - lead
    FROM (
        SELECT start.ctid AS start_row, lead FROM (
            SELECT queue, lane, max(started_at) - _now AS lead FROM rated_start
            WHERE expires_at > _now GROUP BY queue, lane HAVING max(started_at) > _now
        ) ahead CROSS JOIN LATERAL (
            SELECT ctid FROM rated_start WHERE queue = ahead.queue AND lane = ahead.lane OFFSET 0
        ) start OFFSET 0
    ) moved WHERE ctid = start_row;
    PERFORM _signal(queue, key, 0) FROM lane_state WHERE wake_at IS NOT NULL;
END $$;

-- Gives the next retrying jobs after _after their backoff from now. Returns the last, or null at the end.
CREATE OR REPLACE FUNCTION _pull_retries_back(_after bigint) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    _batch constant int := 2000;
    _ids bigint[] := ARRAY(SELECT id FROM job WHERE retrying AND id > _after ORDER BY id LIMIT _batch);
    _now timestamptz;
    _queues text[];
BEGIN
    PERFORM nextval('tick');  -- the floor on due times counts on this coming before the clock is read
    _now := clock_timestamp();
    WITH pulled AS (
        UPDATE scheduled SET due_at = greatest(_now, due_at - lead)
        FROM (
            SELECT put_off.ctid AS put_off_row, last.ended_at - _now AS lead FROM unnest(_ids) AS given (id)
            CROSS JOIN LATERAL (SELECT ended_at FROM run WHERE job_id = given.id ORDER BY number DESC LIMIT 1) last
            CROSS JOIN LATERAL (
                SELECT ctid FROM scheduled WHERE id = given.id AND last.ended_at > _now AND due_at > _now
                  AND NOT awaiting FOR UPDATE SKIP LOCKED
            ) put_off OFFSET 0
        ) ahead WHERE ctid = put_off_row RETURNING queue
    )
    SELECT array_agg(DISTINCT queue) INTO _queues FROM pulled;
    PERFORM _notify('work', queue) FROM unnest(_queues) AS queue;
    RETURN _ids[_batch];
END $$;

-- Reads the clock, and mends a bounded amount if it has stepped back. Returns whether more is left.
CREATE OR REPLACE FUNCTION _follow_clock() RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    _last clock;
    _now timestamptz;
BEGIN
    SELECT * INTO _last FROM clock WHERE one FOR UPDATE SKIP LOCKED;
    _now := clock_timestamp();
    IF NOT FOUND THEN
        INSERT INTO clock (read_at) SELECT _now WHERE NOT EXISTS (SELECT FROM clock WHERE one)
        ON CONFLICT DO NOTHING;
        RETURN false;
    ELSIF _last.mended_to IS NULL AND _last.read_at BETWEEN _now - interval '1 second' AND _now THEN
        RETURN false;  -- so that a large fleet writes no more often than a small one
    END IF;

    IF _last.read_at > _now THEN
        _last.mended_to := 0;
        PERFORM _pull_rates_back();  -- first, since it may wait
        PERFORM _pull_debounces_back(_last.read_at);
        DELETE FROM epoch;  -- floors on due times may lie ahead too
        -- So that a dead worker's leases expire. One that is locked is being renewed.
        UPDATE worker SET heartbeat_at = _now
        WHERE ctid = ANY (ARRAY(SELECT ctid FROM worker WHERE heartbeat_at > clock_timestamp() FOR UPDATE SKIP LOCKED));
        UPDATE lease SET granted_at = _now, expires_at = expires_at - (granted_at - _now)
        WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM lease WHERE cooling AND granted_at > clock_timestamp() FOR UPDATE SKIP LOCKED));
    END IF;
    IF _last.mended_to IS NOT NULL THEN
        _last.mended_to := _pull_retries_back(_last.mended_to);
    END IF;
    UPDATE clock SET read_at = _now, mended_to = _last.mended_to WHERE one;
    RETURN _last.mended_to IS NOT NULL;
END $$;
CALL _entry_point('follow_clock_v1');
