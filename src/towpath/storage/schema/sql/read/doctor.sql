-- Signs of the known design mistakes; diagnosis/doctor.py words them. It looks at samples from where
-- each sign would show, and the queues share one budget, so its cost does not grow with the backlog.

-- Unordered jobs that would start before a lane's job that is due. Null below _flood of them.
CREATE OR REPLACE FUNCTION _flooding(_queue text, _flood int) RETURNS json
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _worst bigint := (SELECT max(rank) FROM (
        (SELECT rank FROM ready WHERE queue = _queue AND lane IS NOT NULL ORDER BY lane LIMIT 50)
        UNION ALL
        (SELECT rank FROM waiting WHERE queue = _queue AND due_at <= clock_timestamp()
         ORDER BY due_at LIMIT 50)
    ) in_lanes);
    _ids bigint[] := ARRAY(
        SELECT id FROM (
            SELECT id, lane FROM ready WHERE queue = _queue AND rank <= _worst
            ORDER BY rank, turn LIMIT 2 * _flood
        ) next_up WHERE lane IS NULL LIMIT _flood);
BEGIN
    RETURN CASE WHEN cardinality(_ids) = _flood THEN to_json((
        SELECT mode() WITHIN GROUP (ORDER BY (SELECT type FROM job WHERE id = _ids[place]))
        FROM generate_series(1, _flood, 50) AS place)) END;
END $$;

-- Lanes with jobs in line: the first by key, those that have waited longest, and those of the jobs
-- that are next to come due. One flooded lane can fill the last two samples, but not the first.
CREATE OR REPLACE FUNCTION _sample_lanes(_queue text, _count int) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        WITH RECURSIVE by_key AS (
            (SELECT lane FROM waiting WHERE queue = _queue ORDER BY lane LIMIT 1)
            UNION ALL
            SELECT (SELECT lane FROM waiting WHERE queue = _queue AND lane > by_key.lane
                    ORDER BY lane LIMIT 1)
            FROM by_key WHERE lane IS NOT NULL
        )
        SELECT DISTINCT lane FROM (
            (SELECT lane FROM by_key LIMIT _count)
            UNION ALL (SELECT lane FROM waiting WHERE queue = _queue ORDER BY due_at LIMIT _count)
            UNION ALL (SELECT lane FROM scheduled WHERE queue = _queue ORDER BY due_at LIMIT _count)
        ) samples WHERE lane IS NOT NULL ORDER BY lane);
END $$;

-- Whether deferred or delayed jobs hold every slot while a due job waits. A retry's backoff or a
-- debounce at the head is a strict lane doing what it is for.
CREATE OR REPLACE FUNCTION _is_stalled(_queue text, _key text, _depth int) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _now timestamptz := clock_timestamp();
    _deferred bigint := (
        SELECT count(*) FROM (
            SELECT * FROM scheduled WHERE queue = _queue AND lane = _key ORDER BY id LIMIT _depth
        ) s
        WHERE CASE WHEN position IS NOT NULL AND due_at > _now AND unhandled IS NULL
                   THEN (SELECT NOT (retrying OR debouncing) FROM job WHERE id = s.id) END);
BEGIN
    IF _deferred = 0 THEN
        RETURN false;
    END IF;
    RETURN (SELECT _deferred >= cap AND NOT paused FROM _lane_settings(_queue, _key)) AND EXISTS (
        SELECT FROM (
            SELECT due_at FROM waiting WHERE queue = _queue AND lane = _key ORDER BY position LIMIT _depth
        ) line WHERE due_at <= _now);
END $$;

-- Compares both ends of the line, and the job that is next to start.
CREATE OR REPLACE FUNCTION _mixes_priorities(_queue text, _key text, _depth int) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    -- One priority's ranks differ by one at most.
    RETURN (SELECT (-min(rank)) >> 1 <> (-max(rank)) >> 1 FROM (
        (SELECT rank FROM waiting WHERE queue = _queue AND lane = _key ORDER BY position LIMIT _depth)
        UNION ALL
        (SELECT rank FROM waiting WHERE queue = _queue AND lane = _key ORDER BY position DESC LIMIT _depth)
        UNION ALL
        (SELECT (SELECT _rank(priority) FROM job WHERE id = ready.id) FROM ready
         WHERE queue = _queue AND lane = _key ORDER BY position LIMIT 1)
    ) ends);
END $$;

-- The families that share a queue's cap, if it is reached while jobs are ready. A job's family is
-- the domain of its lane's key, or failing that its type.
CREATE OR REPLACE FUNCTION _capped_families(_queue text, _cap int, _count int) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF _cap IS NULL OR (SELECT count(*) FROM running WHERE queue = _queue) < _cap
       OR (SELECT id FROM ready WHERE queue = _queue ORDER BY rank LIMIT 1) IS NULL THEN
        RETURN '{}';
    END IF;
    RETURN ARRAY(
        SELECT DISTINCT coalesce(substring(lane FROM '^([^:]+):.'), (SELECT type FROM job WHERE id = s.id))
        FROM (
            (SELECT id, lane FROM running WHERE queue = _queue LIMIT _count)
            UNION ALL (SELECT id, lane FROM ready WHERE queue = _queue ORDER BY rank, turn LIMIT _count)
            UNION ALL
            (SELECT id, lane FROM ready WHERE queue = _queue ORDER BY rank DESC, turn DESC LIMIT _count)
        ) s ORDER BY 1);
END $$;

-- The types of jobs that are due, or that a worker has passed on for want of a handler.
CREATE OR REPLACE FUNCTION _due_types(_queue text, _count int) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _now timestamptz := clock_timestamp();
BEGIN
    RETURN ARRAY(
        WITH RECURSIVE passed_on AS (
            (SELECT unhandled FROM scheduled WHERE queue = _queue AND unhandled IS NOT NULL
             ORDER BY unhandled LIMIT 1)
            UNION ALL
            SELECT (SELECT unhandled FROM scheduled WHERE queue = _queue AND unhandled > passed_on.unhandled
                    ORDER BY unhandled LIMIT 1)
            FROM passed_on WHERE unhandled IS NOT NULL
        )
        (SELECT unhandled FROM passed_on WHERE unhandled IS NOT NULL LIMIT _count)
        UNION
        SELECT (SELECT type FROM job WHERE id = due.id) FROM (
            (SELECT id FROM ready WHERE queue = _queue ORDER BY rank, turn LIMIT _count)
            UNION ALL
            (SELECT id FROM waiting WHERE queue = _queue AND due_at <= _now ORDER BY due_at LIMIT _count)
            UNION ALL
            (SELECT id FROM scheduled WHERE queue = _queue AND due_at <= _now ORDER BY due_at LIMIT _count)
        ) due ORDER BY 1);
END $$;

CREATE OR REPLACE FUNCTION _examine_queue(_queue text, _count int, _flood int) RETURNS json
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _lanes text[] := _sample_lanes(_queue, _count);
    _depth int := least(greatest(25 * _count / greatest(cardinality(_lanes), 1), 5), 1000);
    _settings queue;
    _cap int;
    _served boolean;
    _handled text[];
BEGIN
    SELECT * INTO _settings FROM queue WHERE name = _queue;
    _cap := (_queue_limits(_settings)).cap;
    SELECT count(*) > 0, array_agg(DISTINCT type) FILTER (WHERE type IS NOT NULL) INTO _served, _handled
    FROM (SELECT DISTINCT types FROM _online_worker WHERE queues IS NULL OR _queue = ANY (queues)) w
    LEFT JOIN LATERAL unnest(types) AS type ON true;
    RETURN json_build_object(
        'name', _queue, 'served', _served, 'cap', _cap,
        'flooding_type', _flooding(_queue, _flood),
        'stalled_lanes', ARRAY(SELECT key FROM unnest(_lanes) key WHERE _is_stalled(_queue, key, _depth)),
        'mixed_lanes', ARRAY(SELECT key FROM unnest(_lanes) key WHERE _mixes_priorities(_queue, key, _depth)),
        'capped_families', _capped_families(_queue, _cap, _count),
        'unserved_types', ARRAY(
            SELECT type FROM unnest(_due_types(_queue, _count)) AS type
            WHERE type <> ALL (coalesce(_handled, '{}'))));
END $$;

-- What has kept vacuum from removing dead rows for longest. A write in any database counts, since
-- every snapshot here must allow for it. A slot has no age in time, and nor has another role's
-- session unless this one may read all statistics; those go by the transactions made since.
CREATE OR REPLACE FUNCTION _vacuum_blocker(_old float8) RETURNS json LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT to_json(blockers) FROM (
        SELECT 'session' AS kind, pid::text AS name, _seconds_in(clock_timestamp() - xact_start) AS seconds,
               greatest(age(backend_xid), age(backend_xmin)) AS transactions
        FROM pg_stat_activity
        WHERE pid <> pg_backend_pid() AND backend_type IS DISTINCT FROM 'autovacuum worker'
          AND pid NOT IN (SELECT pid FROM pg_stat_progress_vacuum)
          AND (backend_xid IS NOT NULL
               OR (backend_xmin IS NOT NULL AND coalesce(datname = current_database(), true)))
        UNION ALL
        SELECT 'prepared', gid, _seconds_in(clock_timestamp() - prepared), age(transaction)
        FROM pg_prepared_xacts
        UNION ALL
        SELECT 'slot', slot_name::text, NULL, age(xmin) FROM pg_replication_slots
    ) blockers
    WHERE coalesce(seconds >= _old, transactions >= 1000000)
    ORDER BY transactions DESC, seconds DESC LIMIT 1);
END $$;

CREATE OR REPLACE FUNCTION _doctor(_flood int, _old float8) RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    -- The queues whose next jobs have waited longest. A paused one is as its operator wants it.
    _queues text[] := ARRAY(
        SELECT name FROM (
            SELECT name, least(
                (SELECT due_at FROM ready WHERE queue = name ORDER BY rank, turn LIMIT 1),
                (SELECT due_at FROM waiting WHERE queue = name ORDER BY due_at LIMIT 1),
                (SELECT due_at FROM scheduled WHERE queue = name ORDER BY due_at LIMIT 1)) AS due_at
            FROM (SELECT DISTINCT name FROM queue_name) names
            WHERE (SELECT paused FROM queue WHERE queue.name = names.name) IS NOT TRUE OFFSET 0
        ) heads WHERE due_at IS NOT NULL ORDER BY due_at LIMIT 25);
BEGIN
    RETURN json_build_object(
        'blocker', _vacuum_blocker(_old), 'paused_lanes', _paused_lanes(), 'deadlock', _deadlock(_queues),
        'old_waits', _old_event_waits(), 'quotas', _slow_quotas(600),
        'queues', ARRAY(
            SELECT _examine_queue(name, 200 / cardinality(_queues), _flood)
            FROM unnest(_queues) AS name ORDER BY name COLLATE "C"));
END $$;
CALL _entry_point('doctor_v1');
