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
    _queue text, _floors jsonb, _want int, OUT room bigint, OUT wake_at timestamptz
) LANGUAGE plpgsql AS $$
DECLARE
    _exclusive boolean := EXISTS (
        SELECT FROM queue WHERE name = _queue AND NOT _queue_limits(queue) IS NULL);
    _settings queue;
BEGIN
    IF _exclusive THEN
        PERFORM pg_advisory_xact_lock(_lock_key('queue', _queue));
    ELSE
        PERFORM pg_advisory_xact_lock_shared(_lock_key('queue', _queue));
    END IF;
    SELECT * INTO _settings FROM queue WHERE name = _queue;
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
-- that had room and gave nothing, as their ready jobs are in others' hands.
CREATE OR REPLACE FUNCTION _choose(
    _queues text[], _floors jsonb, _want int, _round bigint, _cutoff bigint, OUT rows tid[],
    OUT wake_at timestamptz, OUT contended text[]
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
    FOREACH _queue IN ARRAY _queues LOOP
        IF cardinality(_queues) > 1 THEN
            CONTINUE WHEN NOT EXISTS (SELECT FROM _peek(_queue, _floors -> _queue, 1));
        END IF;
        _allowed := _queue_room(_queue, _floors -> _queue, _want);
        wake_at := least(wake_at, _allowed.wake_at);
        CONTINUE WHEN _allowed.room = 0;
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
CREATE OR REPLACE FUNCTION _start_runs(
    _rows tid[], _worker bigint, _token bigint, _lease float8, OUT jobs json, OUT ranks json,
    OUT claimed bigint, OUT claimed_from jsonb
) LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := clock_timestamp();
    -- What a small stored body may unpack to, and still be sent along.
    _largest int := greatest(4096, 4 * 1024 * 1024 / cardinality(_rows));
BEGIN
    WITH taken AS (
        DELETE FROM ready WHERE ctid = ANY (_rows) RETURNING ready AS entry
    ), claimed AS (
        SELECT (entry).*, j.retrying, j.lease_duration, j.waited,
               CASE WHEN (j.runs, j.scheduled_for) = (0, j.enqueued_at) AND NOT j.bulky
                         AND num_nonnulls(j.timeout, j.lease_duration, j.cursor, j.headers, j.hooks_behind, j.on_crash, j.rerun_of) = 0
               THEN json_build_array(
                   j.id, j.queue, j.type, j.payload::text, date_part('epoch', j.enqueued_at),
                   coalesce(j.max_attempts, 0), j.waited)
               ELSE json_build_array(
                   j.id, j.queue, j.type, CASE WHEN NOT j.bulky THEN j.payload::text END,
                   date_part('epoch', j.enqueued_at), coalesce(j.max_attempts, 0), j.waited,
                   date_part('epoch', j.scheduled_for), j.attempts, j.deferrals, j.crashes,
                   j.timeout, j.lease_duration, CASE WHEN NOT j.bulky THEN j.cursor::text END,
                   j.headers::text, j.hooks_behind, j.runs, j.on_crash)
               END AS description
        FROM taken CROSS JOIN LATERAL (
            -- A bulky body is fetched by its run, so that the size of a reply is bounded.
            SELECT ctid, *, CASE
                WHEN pg_column_size(payload) + coalesce(pg_column_size(cursor), 0) > 4096 THEN true
                WHEN coalesce(pg_column_compression(payload), pg_column_compression(cursor)) IS NULL THEN false
                ELSE octet_length(payload::text) + coalesce(octet_length(cursor::text), 0) > _largest END AS bulky,
                greatest(_seconds_in(_now - (entry).due_at), 0) AS waited,
                CASE WHEN expires_at IS NOT NULL THEN _has_expired(job, _now) END AS has_expired
            FROM job WHERE id = (entry).id LIMIT 1
        ) j
        WHERE CASE WHEN j.has_expired THEN _expire_taken(entry)
                   WHEN j.dedup_mode IS NOT NULL THEN _admit_keyed(entry, j.ctid) ELSE true END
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
        SELECT queue, by_queue.jobs, -retried, waited FROM by_queue
    ), rated AS (
        INSERT INTO rated_start (started_at, expires_at, jobs, queue, lane)
        SELECT _now, _now + _seconds(rate_per), starts.jobs, queue, lane FROM (
            SELECT queue, lane, max(rate_per) AS rate_per, count(*) AS jobs
            FROM claimed WHERE rate_per IS NOT NULL GROUP BY queue, lane
            UNION ALL
            SELECT queue, '', rate_per, by_queue.jobs FROM by_queue CROSS JOIN LATERAL (
                SELECT rate_per FROM queue WHERE name = by_queue.queue AND rate_per IS NOT NULL LIMIT 1
            ) settings
        ) starts ORDER BY _rate_lock(queue, lane)
    )
    SELECT (SELECT json_agg(description ORDER BY rank, turn) FROM claimed),
           json_object_agg(queue, by_queue.ranks), coalesce(sum(by_queue.jobs), 0),
           jsonb_object_agg(queue, by_queue.jobs)
    INTO jobs, ranks, _start_runs.claimed, claimed_from FROM by_queue;
END $$;

CREATE OR REPLACE FUNCTION _body(_id bigint) RETURNS text[] LANGUAGE plpgsql AS $$
BEGIN
    RETURN (SELECT ARRAY[payload::text, cursor::text] FROM job WHERE id = _id);
END $$;
CALL _entry_point('body_v1');
