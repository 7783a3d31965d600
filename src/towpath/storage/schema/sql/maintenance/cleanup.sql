-- Keeping tables small. Each function handles at most _limit rows and returns whether more remain.

-- Removes lanes that have had no job for _grace seconds. Without the wait, a lane that is often
-- empty for a moment would keep losing its floor.
CREATE OR REPLACE FUNCTION _drop_idle_lanes(_grace float8, _limit int) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    _cutoff timestamptz := clock_timestamp() - _seconds(_grace);
    _rows tid[] := ARRAY(
        SELECT l.ctid FROM (
            SELECT queue, key FROM lane_state WHERE idle_since < _cutoff ORDER BY idle_since LIMIT _limit
        ) s CROSS JOIN LATERAL (
            SELECT ctid FROM lane WHERE queue = s.queue AND key = s.key FOR UPDATE SKIP LOCKED
        ) l);
BEGIN
    WITH idle AS MATERIALIZED (
        SELECT l.ctid AS lane_row, s.ctid AS state_row,
               l.paused OR coalesce(l.cap, l.rate_limit) IS NOT NULL
               OR EXISTS (SELECT FROM blocker WHERE queue = l.queue AND lane = l.key)
               OR (SELECT id FROM waiting WHERE queue = l.queue AND lane = l.key
                   ORDER BY position LIMIT 1) IS NOT NULL
               OR (SELECT id FROM scheduled WHERE queue = l.queue AND lane = l.key
                   ORDER BY id LIMIT 1) IS NOT NULL AS needed
        FROM lane l CROSS JOIN LATERAL (
            SELECT ctid, idle_since FROM lane_state WHERE queue = l.queue AND key = l.key
            ORDER BY version DESC LIMIT 1
        ) s
        WHERE l.ctid = ANY (_rows) AND s.idle_since < _cutoff
    ), kept AS (
        -- Whatever ends the need also signals the lane, which marks it idle again.
        UPDATE lane_state SET idle_since = NULL
        WHERE ctid = ANY (ARRAY(SELECT state_row FROM idle WHERE needed))
    ), states AS (
        DELETE FROM lane_state WHERE ctid = ANY (ARRAY(SELECT state_row FROM idle WHERE NOT needed))
    )
    DELETE FROM lane WHERE ctid = ANY (ARRAY(SELECT lane_row FROM idle WHERE NOT needed));
    RETURN cardinality(_rows) = _limit;
END $$;
CALL _entry_point('drop_idle_lanes_v1');

-- A table that someone has locked is left for the next pass.
CREATE OR REPLACE FUNCTION _drop_expired(_limit int) RETURNS boolean
LANGUAGE plpgsql SET lock_timeout = '20ms' AS $$
DECLARE
    _now timestamptz := clock_timestamp();
    _kind record;
    _count int;
    _more boolean := false;
BEGIN
    FOR _kind IN SELECT * FROM (VALUES
        ('rated_start', 'expires_at < $1'),
        ('dedup', 'expires_at < $1'),
        ('draw', 'expires_at < $1'),
        ('quota_total', 'expires_at < $1'),
        ('alarm', 'ring_at IS NULL'),
        -- Not at once: after an outage its holder may still renew it, if nobody else has asked.
        ('lease', $c$ expires_at < $1 - interval '1 minute' $c$),
        ('activity', $c$ minute < $1 - interval '25 hours' $c$),
        ('worker', $c$ heartbeat_at + _seconds(lease) < $1 - interval '1 day'
                       AND id NOT IN (SELECT worker_id FROM running) $c$),
        ('schedule', $c$ next_at < $1 - interval '7 days' AND _is_retired(schedule) $c$)
    ) AS kinds (name, condition) LOOP
        BEGIN
            EXECUTE format(
                'DELETE FROM %1$I WHERE ctid = ANY (ARRAY('
                'SELECT ctid FROM %1$I WHERE %2$s LIMIT $2 FOR UPDATE SKIP LOCKED))',
                _kind.name, _kind.condition) USING _now, _limit;
            GET DIAGNOSTICS _count = ROW_COUNT;
            _more := _more OR _count = _limit;
        EXCEPTION WHEN lock_not_available THEN
            NULL;
        END;
    END LOOP;
    RETURN _more;
END $$;
CALL _entry_point('drop_expired_v1');
