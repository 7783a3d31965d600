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
        ('line_state', $c$ idle_since < $1 - interval '2 seconds' $c$),
        ('line_tier', $c$ idle_since < $1 - interval '2 seconds' $c$),
        -- A share that was served lately has yet to pay for that, while others are in line.
        ('line_share', $c$ idle_since < $1 - interval '2 seconds' AND (
            SELECT tier.idle_since IS NOT NULL OR clock >= tag FROM _tier_of(line_share) tier) $c$),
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

-- How long a queue or a quota is remembered after its last use: as long as its jobs, and at least a day.
CREATE OR REPLACE FUNCTION _remembered_since(_queue text) RETURNS timestamptz LANGUAGE plpgsql AS $$
BEGIN
    RETURN _retained_since(clock_timestamp(), greatest(_retention_of(_queue, NULL, false), 86400));
END $$;

-- Forgets the queues that have no job and no setting left, and that no online worker names.
CREATE OR REPLACE FUNCTION _drop_unused_queues(_limit int) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    _names text[];
BEGIN
    WITH unused AS (
        DELETE FROM total WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM total t
            WHERE queue <> '' AND (unfinished, dlq) = (0, 0) AND CASE
                WHEN changed_at < clock_timestamp() - interval '1 day' THEN changed_at < _remembered_since(queue)
                    AND NOT EXISTS (SELECT FROM tally WHERE queue = t.queue)
                    AND NOT EXISTS (SELECT FROM lane WHERE queue = t.queue)
                    AND NOT EXISTS (SELECT FROM _online_worker WHERE t.queue = ANY (queues))
                    AND NOT EXISTS (SELECT FROM queue q WHERE name = t.queue AND (
                        paused OR require_ordering OR num_nonnulls(worker_cap, cap, rate_limit, q.retention) > 0)) END
            LIMIT _limit FOR UPDATE SKIP LOCKED)) RETURNING *
    ), summed AS (
        INSERT INTO total AS old (queue, unfinished, retrying, dlq, completed, cancelled)
        SELECT '', 0, 0, 0, sum(completed), sum(cancelled) FROM unused HAVING count(*) > 0
        ON CONFLICT (queue) DO UPDATE
        SET completed = old.completed + excluded.completed, cancelled = old.cancelled + excluded.cancelled
    )
    SELECT coalesce(array_agg(queue), '{}') INTO _names FROM unused;
    DELETE FROM queue_name WHERE name = ANY (_names);
    DELETE FROM retention WHERE queue = ANY (_names);
    DELETE FROM queue WHERE name = ANY (_names) AND NOT (paused OR require_ordering)
                        AND num_nonnulls(worker_cap, cap, rate_limit, queue.retention) = 0;
    RETURN cardinality(_names) = _limit;
END $$;
CALL _entry_point('drop_unused_queues_v1');

-- Forgets the quotas that have no override, no line and nothing in their windows, and were not spent lately.
CREATE OR REPLACE FUNCTION _drop_unused_quotas(_limit int) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    _since timestamptz := _remembered_since('');
    _quota quota;
    _count int := 0;
BEGIN
    FOR _quota IN SELECT * FROM quota WHERE review_at <= clock_timestamp() ORDER BY review_at LIMIT _limit LOOP
        CONTINUE WHEN NOT pg_try_advisory_xact_lock(_lock_key('quota', _quota.name));
        _count := _count + 1;
        IF EXISTS (SELECT FROM quota WHERE name = _quota.name AND cool_until > clock_timestamp())
           OR (SELECT stored_at FROM quota_total WHERE quota = _quota.name ORDER BY id DESC LIMIT 1) >= _since
           OR EXISTS (SELECT FROM quota_limit WHERE quota = _quota.name AND override_limit IS NOT NULL)
           OR EXISTS (SELECT FROM draw WHERE quota = _quota.name)
           OR EXISTS (SELECT FROM line_share WHERE (kind, name) = ('quota', _quota.name)) THEN
            UPDATE quota SET review_at = clock_timestamp() + interval '1 day' WHERE name = _quota.name;
        ELSE
            DELETE FROM quota WHERE name = _quota.name;
            DELETE FROM quota_limit WHERE quota = _quota.name;
            DELETE FROM quota_total WHERE quota = _quota.name;
        END IF;
    END LOOP;
    RETURN _count = _limit;
END $$;
CALL _entry_point('drop_unused_quotas_v1');
