-- Moving a queue along: jobs that have come due, and lanes that have been signalled.

-- Takes jobs out of `scheduled`, which the caller has locked. Those of a lane go through its
-- admission again, so that a cap, rate or pause binds retries too.
CREATE OR REPLACE FUNCTION _promote(_queue text, _rows tid[], OUT readied bigint, OUT signals signal[])
LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := clock_timestamp();
BEGIN
    WITH due AS (
        DELETE FROM scheduled WHERE ctid = ANY (_rows)
        RETURNING id, rank, least(due_at, _now) AS due_at, position IS NOT NULL AS held_slot, lane,
                  -- An odd rank marks a job that was woken or cut short. It has had a slot, so it goes first.
                  _front(coalesce(position, CASE WHEN rank % 2 <> 0 THEN id END)) AS front
    ), numbered AS (
        SELECT *, nextval('tick') AS tick FROM (SELECT * FROM due ORDER BY due_at, id) in_order
    ), made_ready AS (
        INSERT INTO ready (id, rank, turn, due_at, queue)
        SELECT id, rank, tick, due_at, _queue FROM numbered WHERE lane IS NULL
    ), lined_up AS (
        -- One that holds a slot gives it up and stands first in line for it, all under the lock.
        INSERT INTO waiting (id, rank, due_at, position, queue, lane)
        SELECT id, rank, due_at, coalesce(front, tick), _queue, lane
        FROM numbered WHERE lane IS NOT NULL
    )
    SELECT count(*) FILTER (WHERE lane IS NULL),
           array_agg(_lane_signal(_queue, lane, held_slot::int, _rejoined => front IS NOT NULL))
               FILTER (WHERE lane IS NOT NULL)
    INTO readied, signals FROM numbered;
END $$;

-- The types of job that other workers had no handler for, and that this one has.
CREATE OR REPLACE FUNCTION _adoptable_types(_queue text, _worker bigint) RETURNS SETOF text
LANGUAGE sql STABLE AS $$
    WITH RECURSIVE parked (type) AS (
        SELECT '' COLLATE "C"
        UNION ALL
        SELECT (SELECT unhandled FROM scheduled WHERE queue = _queue AND unhandled > type ORDER BY unhandled LIMIT 1)
        FROM parked WHERE type IS NOT NULL
    )
    SELECT type FROM parked
    WHERE CASE WHEN type <> '' THEN (SELECT type = ANY (types) FROM worker WHERE id = _worker) END
$$;

-- Locks the best of those jobs, in the order in which they would have started.
CREATE OR REPLACE FUNCTION _adoptable(_queue text, _worker bigint, _want int) RETURNS tid[]
LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(
        SELECT parked.ctid FROM _adoptable_types(_queue, _worker) AS type
        CROSS JOIN LATERAL (
            SELECT ctid, rank, id FROM scheduled WHERE queue = _queue AND unhandled = type
            ORDER BY rank, id LIMIT _want FOR UPDATE SKIP LOCKED
        ) parked ORDER BY rank, id LIMIT _want);
END $$;

-- When more is due than a batch, locks the best jobs that outrank some of that batch, _due, so that
-- they need not wait for all that came due before them.
CREATE OR REPLACE FUNCTION _overtakers(_queue text, _due tid[], _now timestamptz) RETURNS tid[]
LANGUAGE plpgsql AS $$
DECLARE
    _batch int := cardinality(_due);
    _worst bigint := (SELECT max(rank) FROM scheduled WHERE ctid = ANY (_due));
BEGIN
    RETURN ARRAY(
        WITH RECURSIVE ranks (rank) AS (
            SELECT -8589934592
            UNION ALL
            SELECT (SELECT rank FROM scheduled WHERE queue = _queue AND rank > ranks.rank AND rank < _worst
                    ORDER BY rank LIMIT 1)
            FROM ranks WHERE rank IS NOT NULL
        )
        SELECT due_row FROM (
            SELECT due.* FROM (SELECT rank FROM ranks LIMIT _batch) better CROSS JOIN LATERAL (
                SELECT ctid AS due_row, id, lane, position FROM scheduled
                WHERE queue = _queue AND rank = better.rank AND due_at <= _now
                ORDER BY due_at LIMIT _batch FOR UPDATE SKIP LOCKED
            ) due LIMIT _batch
        ) best
        -- No job may get in line ahead of an earlier one of its lane that is due as well.
        WHERE lane IS NULL OR position IS NOT NULL OR id = (
            SELECT min(id) FROM (
                SELECT id, due_at FROM scheduled WHERE queue = _queue AND lane = best.lane ORDER BY id LIMIT 10
            ) earliest WHERE due_at <= _now));
END $$;

-- Removes and returns the queue's oldest signals. The cost of admission goes by lanes, not by signals,
-- so this takes up to ten batches, until they name a batch of different lanes.
CREATE OR REPLACE FUNCTION _take_signals(
    _queue text, _floors jsonb, _batch int, _in_exchange boolean, OUT signals signal[],
    OUT more boolean, OUT backlog boolean
) LANGUAGE plpgsql AS $$
DECLARE
    _after bigint := coalesce((_floors -> 'signal')::bigint, 0);
    _unread int := (SELECT count(*) FROM (
        SELECT FROM signal WHERE queue = _queue AND id > _after ORDER BY id LIMIT _batch + 1) unread);
    _taken signal[];
BEGIN
    more := false;
    backlog := false;
    IF _unread > _batch AND _in_exchange THEN
        -- With plenty to claim already, a worker is told to call _advance_alone beside its claims.
        backlog := (SELECT count(*) FROM _peek(_queue, _floors, _batch / 2)) = _batch / 2;
    END IF;
    IF backlog THEN
        RETURN;
    END IF;
    FOR _round IN 1..10 LOOP
        WITH taken AS (
            DELETE FROM signal WHERE ctid = ANY (ARRAY(
                SELECT ctid FROM signal WHERE queue = _queue AND id > _after
                ORDER BY id LIMIT _batch FOR UPDATE SKIP LOCKED
            )) RETURNING id, signal
        )
        SELECT array_agg(signal), max(id), count(*) = _batch INTO _taken, _after, more FROM taken;
        signals := signals || _taken;
        EXIT WHEN NOT more;
        EXIT WHEN (SELECT count(*) FROM (SELECT DISTINCT lane FROM unnest(signals)) lanes) >= _batch;
    END LOOP;
END $$;

-- Does a bounded amount of work, and says in `more` if some was left.
CREATE OR REPLACE FUNCTION _advance(
    _queue text, _freed signal[] = '{}', _floors jsonb = NULL, _horizon bigint = 0,
    _worker bigint = NULL, _want int = 0, OUT readied bigint, OUT more boolean, OUT backlog boolean
) LANGUAGE plpgsql AS $$
DECLARE
    _batch constant int := 2000;
    _now timestamptz := clock_timestamp();
    _due tid[];
    _any_unhandled boolean;
    _any_signal boolean;
    _moved record;
    _taken record;
    _signals signal[];
    _woken signal[];
    _promoted signal[];
BEGIN
    SELECT ARRAY(SELECT ctid FROM scheduled
                 WHERE queue = _queue AND due_at <= _now AND due_at >= _time_floor(_floors, 'due')
                 ORDER BY due_at LIMIT _batch FOR UPDATE SKIP LOCKED),
           ARRAY(SELECT _lane_signal(_queue, key, 0) FROM lane_state
                 WHERE queue = _queue AND wake_at <= _now AND wake_at >= _time_floor(_floors, 'wake')
                 ORDER BY wake_at LIMIT _batch),
           (SELECT true FROM scheduled WHERE queue = _queue AND unhandled IS NOT NULL
            ORDER BY unhandled LIMIT 1),
           (SELECT true FROM signal WHERE queue = _queue AND id > coalesce((_floors -> 'signal')::bigint, 0)
            ORDER BY id LIMIT 1)
    INTO _due, _woken, _any_unhandled, _any_signal;

    more := _batch IN (cardinality(_due), cardinality(_woken));
    backlog := false;
    readied := 0;
    IF _any_signal THEN
        _taken := _take_signals(_queue, _floors, _batch, _worker IS NOT NULL);
        _signals := _taken.signals;
        more := more OR _taken.more;
        backlog := _taken.backlog;
    END IF;
    IF cardinality(_due) = _batch THEN
        _due := _due || _overtakers(_queue, _due, _now);
    END IF;
    IF _any_unhandled AND _want > 0 THEN
        _due := _due || _adoptable(_queue, _worker, _want);
    END IF;
    IF cardinality(_due) > 0 THEN
        _moved := _promote(_queue, _due);
        readied := _moved.readied;
        _promoted := _moved.signals;
    END IF;
    _signals := _signals || _woken || _promoted || _freed;
    IF cardinality(_signals) > 0 THEN
        readied := readied + _admit(_queue, _signals, _horizon);
    END IF;
END $$;

-- When the next job comes due, or the next lane's rate allows a start.
CREATE OR REPLACE FUNCTION _next_due(_queue text, _floors jsonb) RETURNS timestamptz
LANGUAGE plpgsql AS $$
BEGIN
    RETURN least(
        (SELECT due_at FROM scheduled WHERE queue = _queue AND due_at >= _time_floor(_floors, 'due')
         ORDER BY due_at LIMIT 1),
        (SELECT wake_at FROM lane_state
         WHERE queue = _queue AND wake_at >= _time_floor(_floors, 'wake') ORDER BY wake_at LIMIT 1));
END $$;

-- The scheduler's pass. It uses no floors, so it also catches what a clock that stepped back has
-- hidden from the workers. Returns whether more is left.
CREATE OR REPLACE FUNCTION _advance_alone(_queue text) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    _advanced record := _advance(_queue);
BEGIN
    IF _advanced.readied > 0 THEN
        PERFORM _notify('work', _queue);
    END IF;
    RETURN _advanced.more;
END $$;
CALL _entry_point('advance_alone_v1');

-- Whether any job could start within _lookahead seconds, or is held up only by a cap or a rate.
CREATE OR REPLACE FUNCTION _has_work(_queues text[], _lookahead float8) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    RETURN (SELECT id FROM note ORDER BY id LIMIT 1) IS NOT NULL OR EXISTS (
        SELECT FROM alarm WHERE ring_at <= clock_timestamp() + _seconds(_lookahead) AND (job_id IS NOT NULL OR (
            lane IS NULL AND (_line_of(kind, name)).priority IS NOT NULL))
    ) OR EXISTS (
        SELECT FROM unnest(_queues_with_work(_queues, NULL)) AS served
        WHERE (SELECT paused FROM queue WHERE name = served) IS NOT TRUE AND (
            (SELECT true FROM ready WHERE queue = served ORDER BY rank LIMIT 1)
            OR (SELECT true FROM signal WHERE queue = served ORDER BY id LIMIT 1)
            OR (SELECT due_at FROM scheduled WHERE queue = served ORDER BY due_at LIMIT 1)
                <= clock_timestamp() + _seconds(_lookahead)
            OR EXISTS (
                SELECT FROM lane_state s WHERE queue = served AND wake_at IS NOT NULL AND (
                    SELECT true FROM waiting WHERE queue = served AND lane = s.key
                    ORDER BY position LIMIT 1))));
END $$;
CALL _entry_point('has_work_v1');
