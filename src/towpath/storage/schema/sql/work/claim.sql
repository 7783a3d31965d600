-- Choosing the ready jobs that a worker starts.

-- The ready jobs of a queue, best first, down to rank _cutoff. It reads one stretch of the index for each floor.
CREATE OR REPLACE FUNCTION _peek(_queue text, _floors jsonb, _want bigint, _cutoff bigint = NULL)
RETURNS SETOF bigint LANGUAGE plpgsql AS $$
BEGIN
    IF _floors ? 'gap' THEN
        _floors := _with_arrivals(_queue, _floors);
    END IF;
    RETURN QUERY
    SELECT entry.rank FROM _stretches(_floors) s CROSS JOIN LATERAL (
        SELECT rank FROM ready
        WHERE queue = _queue AND (rank, turn) > (s.rank, s.turn) AND rank < least(s.next_rank, _cutoff + 1)
        ORDER BY rank, turn LIMIT _want
    ) entry LIMIT _want;
END $$;

-- The same jobs, locked, leaving out those that others are taking.
CREATE OR REPLACE FUNCTION _pick(_queue text, _floors jsonb, _want bigint, _cutoff bigint) RETURNS tid[]
LANGUAGE plpgsql AS $$
BEGIN
    IF _floors ? 'gap' THEN
        _floors := _with_arrivals(_queue, _floors);
    END IF;
    RETURN ARRAY(
        SELECT entry.ctid FROM _stretches(_floors) s CROSS JOIN LATERAL (
            SELECT ctid FROM ready
            WHERE queue = _queue AND (rank, turn) > (s.rank, s.turn) AND rank < least(s.next_rank, _cutoff + 1)
            ORDER BY rank, turn LIMIT _want FOR UPDATE SKIP LOCKED
        ) entry LIMIT _want);
END $$;

-- How many of _want jobs a queue's pause, cap and rate let start.
CREATE OR REPLACE FUNCTION _room_under(
    _settings queue, _floors jsonb, _want int, OUT room bigint, OUT wake_at timestamptz
) LANGUAGE plpgsql AS $$
DECLARE
    _limits limits := _queue_limits(_settings);
    _rate record;
BEGIN
    room := CASE WHEN _settings.paused THEN 0 ELSE _want END;
    IF room > 0 AND _limits.cap IS NOT NULL THEN
        SELECT least(room, greatest(_limits.cap - count(*), 0)) INTO room FROM running
        WHERE queue = _settings.name AND token > coalesce((_floors -> 'running')::bigint, 0);
    END IF;
    IF room > 0 AND _limits.rate_limit IS NOT NULL THEN
        _rate := _rate_room(_settings.name, '', _limits);
        IF _rate.room < room THEN
            room := _rate.room;
            wake_at := _rate.wake_at;
        END IF;
    END IF;
END $$;

-- The same, once it has locked the queue for claiming. Claims on a queue with no cap or rate share the
-- lock; it then only keeps them apart from a change of settings.
CREATE OR REPLACE FUNCTION _queue_room(
    _queue text, _floors jsonb, _want int, OUT room bigint, OUT wake_at timestamptz, OUT is_rated boolean
) LANGUAGE plpgsql AS $$
DECLARE
    _exclusive boolean := EXISTS (
        SELECT FROM queue WHERE name = _queue AND NOT _queue_limits(queue) IS NULL);
    _settings queue;
    _void text;
BEGIN
    IF _exclusive THEN
        _void := pg_advisory_xact_lock(_lock_key('queue', _queue));
    ELSE
        _void := pg_advisory_xact_lock_shared(_lock_key('queue', _queue));
    END IF;
    SELECT * INTO _settings FROM queue WHERE name = _queue;
    is_rated := _settings.rate_per IS NOT NULL;
    IF _settings.paused OR _queue_limits(_settings) IS NULL THEN
        room := CASE WHEN _settings.paused THEN 0 ELSE _want END;
    ELSIF _exclusive THEN
        SELECT * INTO room, wake_at FROM _room_under(_settings, _floors, _want);
    ELSE
        room := 0;  -- a limit was set just now; taking the stronger lock here could deadlock
        wake_at := clock_timestamp();
    END IF;
END $$;

-- Locks up to _want jobs from _queues, which are sorted. Priority holds across the queues; at equal
-- priority they take turns, and _round says whose turn is first. `contended` names the queues
-- that had room and gave nothing, as their ready jobs are in others' hands. `is_rated` says whether any has a rate.
CREATE OR REPLACE FUNCTION _choose(
    _queues text[], _floors jsonb, _want int, _round bigint, _cutoff bigint, OUT rows tid[],
    OUT wake_at timestamptz, OUT contended text[], OUT is_rated boolean
) LANGUAGE plpgsql AS $$
DECLARE
    _queue text;
    _allowed record;
    _open text[] := '{}';
    _rooms bigint[] := '{}';
    _share record;
    _picked tid[];
BEGIN
    rows := '{}';
    is_rated := false;
    FOREACH _queue IN ARRAY _queues LOOP
        IF cardinality(_queues) > 1 THEN
            CONTINUE WHEN NOT EXISTS (SELECT FROM _peek(_queue, _floors -> _queue, 1));
        END IF;
        _allowed := _queue_room(_queue, _floors -> _queue, _want);
        wake_at := least(wake_at, _allowed.wake_at);
        CONTINUE WHEN _allowed.room = 0;
        is_rated := is_rated OR _allowed.is_rated;
        _open := _open || _queue;
        _rooms := _rooms || _allowed.room;
    END LOOP;
    IF cardinality(_open) = 1 THEN
        rows := _pick(_open[1], _floors -> _open[1], _rooms[1], _cutoff);
        contended := CASE WHEN rows = '{}' THEN _open END;
    END IF;
    IF cardinality(_open) <= 1 THEN
        RETURN;
    END IF;

    -- Shares come from a look without locks: locking jobs and then leaving them would make other
    -- workers skip them, and start their lanes out of order.
    FOR _share IN
        SELECT place, count(*) AS jobs FROM (
            SELECT place FROM generate_subscripts(_open, 1) AS place
            CROSS JOIN LATERAL _peek(_open[place], _floors -> _open[place], _rooms[place], _cutoff) AS rank
            ORDER BY rank, row_number() OVER (PARTITION BY place, rank),
                     (place + _round) % cardinality(_open)
            LIMIT _want
        ) best GROUP BY place
    LOOP
        _picked := _pick(_open[_share.place], _floors -> _open[_share.place], _share.jobs, _cutoff);
        rows := rows || _picked;
        IF _picked = '{}' THEN
            contended := contended || _open[_share.place];
        END IF;
        IF cardinality(_picked) < _share.jobs THEN
            wake_at := clock_timestamp();  -- others got there first, so look again
        END IF;
    END LOOP;
END $$;

-- Leases the chosen jobs to a worker. Each is described by an array (storage/calls/wire.py, Claimed),
-- whose rarely needed tail is left off when it holds nothing but defaults.
CREATE OR REPLACE FUNCTION _start_runs(_rows tid[], _worker bigint, _lease float8, _is_rated boolean) RETURNS claim
LANGUAGE plpgsql AS $$
DECLARE
    _token bigint := _new_token();
    _now timestamptz := clock_timestamp();
    -- What a small stored body may unpack to, and still be sent along.
    _largest int := greatest(4096, 4 * 1024 * 1024 / cardinality(_rows));
    _claim claim;
    _in_lanes json;  -- the starts that count against a lane's rate
BEGIN
    WITH taken AS (
        DELETE FROM ready WHERE ctid = ANY (_rows) RETURNING *
    ), claimed AS (
        SELECT taken.id, rank, turn, position, taken.rate_per, taken.queue, taken.lane, retrying, lease_duration, waited,
               CASE WHEN is_plain AND NOT bulky
               THEN json_build_array(taken.id, taken.queue, type, payload::text, enqueued_at, max_attempts, waited)
               ELSE (
                   SELECT json_build_array(
                       id, queue, type, CASE WHEN NOT bulky THEN payload::text END, j.enqueued_at, j.max_attempts, waited,
                       date_part('epoch', scheduled_for), attempts, deferrals, crashes, timeout, lease_duration,
                       CASE WHEN NOT bulky THEN cursor::text END, headers::text, hooks_behind, runs, on_crash)
                   FROM job WHERE ctid = j.job_row)
               END AS description
        FROM taken CROSS JOIN LATERAL (
            SELECT ctid AS job_row, type, payload, retrying, lease_duration, dedup_mode,
                   date_part('epoch', enqueued_at) AS enqueued_at, coalesce(max_attempts, 0) AS max_attempts,
                   (runs, scheduled_for) = (0, enqueued_at)
                   AND num_nonnulls(timeout, lease_duration, cursor, headers, hooks_behind, on_crash, rerun_of) = 0 AS is_plain,
                   -- A bulky body is fetched by its run, so that the size of a reply is bounded.
                   CASE WHEN pg_column_size(payload) + coalesce(pg_column_size(cursor), 0) > 4096 THEN true
                        WHEN coalesce(pg_column_compression(payload), pg_column_compression(cursor)) IS NULL THEN false
                        ELSE octet_length(payload::text) + coalesce(octet_length(cursor::text), 0) > _largest END AS bulky,
                   greatest(_seconds_in(_now - taken.due_at), 0) AS waited, _has_expired(job, _now) AS has_expired
            FROM job WHERE id = taken.id LIMIT 1
        ) j
        WHERE CASE WHEN has_expired THEN _expire_taken(ROW(taken.*)::ready)
                   WHEN dedup_mode IS NOT NULL THEN _admit_keyed(ROW(taken.*)::ready, job_row) ELSE true END
    ), started AS (
        INSERT INTO running (id, token, worker_id, started_at, lease, position, queue, lane)
        SELECT id, _token, _worker, _now, coalesce(lease_duration, _lease), position, queue, lane
        FROM claimed
    ), by_queue AS (
        SELECT queue, count(*) AS jobs, count(*) FILTER (WHERE retrying) AS retried,
               sum(waited) AS waited, array_agg(DISTINCT rank) AS ranks
        FROM claimed GROUP BY queue
    ), tallied AS (
        INSERT INTO tally (queue, started, retrying, waited)
        SELECT queue, jobs, -retried, waited FROM by_queue
    )
    SELECT (SELECT json_agg(description ORDER BY rank, turn) FROM claimed),
           json_object_agg(queue, ranks), coalesce(sum(jobs), 0), jsonb_object_agg(queue, jobs),
           (SELECT json_agg(json_build_array(queue, lane, rate_per)) FROM claimed WHERE rate_per IS NOT NULL)
    INTO _claim.jobs, _claim.ranks, _claim.claimed, _claim.claimed_from, _in_lanes FROM by_queue;
    IF _is_rated OR _in_lanes IS NOT NULL THEN
        INSERT INTO rated_start (started_at, expires_at, jobs, queue, lane)
        SELECT _now, _now + _seconds(rate_per), jobs, queue, lane FROM (
            SELECT start ->> 0 AS queue, start ->> 1 AS lane, max((start ->> 2)::float8) AS rate_per, count(*) AS jobs
            FROM json_array_elements(_in_lanes) AS start GROUP BY 1, 2
            UNION ALL
            SELECT key, '', rate_per, value::bigint FROM jsonb_each(_claim.claimed_from) CROSS JOIN LATERAL (
                SELECT rate_per FROM queue WHERE name = key COLLATE "C" AND rate_per IS NOT NULL LIMIT 1
            ) settings
        ) starts ORDER BY _rate_lock(queue, lane);
    END IF;
    _claim.token := _token;
    RETURN _claim;
END $$;

CREATE OR REPLACE FUNCTION _body(_id bigint) RETURNS text[] LANGUAGE plpgsql AS $$
BEGIN
    RETURN (SELECT ARRAY[payload::text, cursor::text] FROM job WHERE id = _id);
END $$;
CALL _entry_point('body_v1');
