-- The lines of jobs that a quota or a named lease has turned away.
--
-- A job in line is deferred to an estimate of when its turn will come, as a fallback. Normally it is woken
-- sooner by a *call*: whenever there is room, the jobs at the front are woken in order. So each job starts
-- only twice, however long the line is.
-- A line is changed only under the advisory lock of its kind and name.

CREATE OR REPLACE FUNCTION _first_waiter(_kind text, _name text) RETURNS bigint LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT position FROM wait WHERE (kind, name, turn) = (_kind, _name, 'waiting') ORDER BY position LIMIT 1);
END $$;

-- When the job just ahead of _position is due, but no earlier than now. Null if none is ahead.
CREATE OR REPLACE FUNCTION _due_ahead(_kind text, _name text, _position bigint) RETURNS timestamptz
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT greatest(due_at, clock_timestamp()) FROM wait
            WHERE (kind, name, turn) = (_kind, _name, 'waiting') AND position < _position
            ORDER BY position DESC LIMIT 1);
END $$;

-- A run that asks twice keeps the place of its first request, until that is called or due.
CREATE OR REPLACE FUNCTION _line_up(
    _id bigint, _token bigint, _kind text, _name text, _position bigint, _wanted jsonb, _due_at timestamptz
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO wait AS old (job_id, kind, name, began_at, due_at, token, awaited, position, turn, wanted)
    VALUES (_id, _kind, _name, clock_timestamp(), _due_at, _token, true, _position, 'waiting', _wanted)
    ON CONFLICT (job_id, kind, name) DO UPDATE
    SET due_at = _due_at, token = _token, awaited = true, position = _position, turn = 'waiting', wanted = _wanted
    WHERE old.token <> _token OR NOT old.awaited OR old.turn IS DISTINCT FROM 'waiting' OR old.due_at <= clock_timestamp();
END $$;

-- Takes the jobs out of the line that were woken and have not asked again in time.
-- They keep their positions, should they ask again.
-- Returns how many calls are still out, and when the first of them lapses.
CREATE OR REPLACE FUNCTION _lapse_calls(_kind text, _name text, OUT calls int, OUT lapses_at timestamptz)
LANGUAGE plpgsql AS $$
BEGIN
    WITH called AS MATERIALIZED (
        SELECT ctid, promised_until, promised_until <= clock_timestamp() AS has_lapsed FROM wait
        WHERE (kind, name, turn) = (_kind, _name, 'called') ORDER BY position
    ), lapsed AS (
        UPDATE wait SET turn = NULL WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM wait WHERE ctid = ANY (ARRAY(SELECT ctid FROM called WHERE has_lapsed))
            FOR UPDATE SKIP LOCKED))
    )
    SELECT count(*), min(promised_until) INTO calls, lapses_at FROM called WHERE NOT has_lapsed;
END $$;

-- The first _count places of a line. `is_there` is false for a job that has ended or gone on without it.
CREATE OR REPLACE FUNCTION _line(_kind text, _name text, _count int)
RETURNS TABLE (wait_row tid, wanted jsonb, is_there boolean) LANGUAGE sql STABLE AS $$
    SELECT ctid, wanted, awaited AND (SELECT true FROM ended WHERE id = job_id) IS NULL FROM wait
    WHERE (kind, name, turn) = (_kind, _name, 'waiting') ORDER BY position LIMIT _count
$$;

-- Wakes the jobs _called, drops the places _gone, and says when to look at the line again.
CREATE OR REPLACE FUNCTION _move_line(_kind text, _name text, _called tid[], _gone tid[], _ring_at timestamptz)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _ids bigint[];
    _lapses_at timestamptz;
BEGIN
    IF _called || _gone <> '{}' THEN
        WITH moved AS (
            -- One that has missed a call is given longer, so that a busy fleet cannot starve it.
            UPDATE wait
            SET turn = CASE WHEN ctid = ANY (_called) THEN 'called' END, calls = calls + 1,
                promised_until = clock_timestamp() + _seconds(2 << least(calls, 8))
            WHERE ctid = ANY (ARRAY(SELECT ctid FROM wait WHERE ctid = ANY (_called || _gone) FOR UPDATE SKIP LOCKED))
            RETURNING job_id, turn, promised_until
        )
        SELECT array_agg(job_id), min(promised_until) INTO _ids, _lapses_at FROM moved WHERE turn = 'called';
        _ring_at := least(_ring_at, _lapses_at, CASE
            WHEN _gone <> '{}' OR coalesce(cardinality(_ids), 0) < cardinality(_called) THEN clock_timestamp() END);
    END IF;
    IF _ids IS NOT NULL THEN
        INSERT INTO note (id, waiters) VALUES (nextval('tick'), _ids);
        PERFORM _notify('work', queue) FROM job WHERE id = _ids[1];
    END IF;
    IF _first_waiter(_kind, _name) IS NULL THEN
        _ring_at := NULL;
    END IF;
    IF _ring_at IS DISTINCT FROM (SELECT ring_at FROM alarm WHERE (kind, name, nudge) = (_kind, _name, 0)) THEN
        INSERT INTO alarm (kind, name, ring_at) VALUES (_kind, _name, _ring_at)
        ON CONFLICT (kind, name, nudge) DO UPDATE SET ring_at = _ring_at;
    END IF;
END $$;

-- For jobs that are ending: those behind them in a line may fit where they did not.
CREATE OR REPLACE FUNCTION _nudge_lines(_ids bigint[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO alarm (kind, name, nudge, ring_at)
    SELECT kind, name, nextval('tick'), clock_timestamp() FROM (
        SELECT DISTINCT kind, name FROM unnest(_ids) AS given (id) CROSS JOIN LATERAL (
            SELECT kind, name FROM wait WHERE job_id = given.id AND awaited AND turn IS NOT NULL OFFSET 0
        ) place
    ) lines;
END $$;

-- Calls the jobs of the lines whose time has come, folds the notes, and returns when to be called again.
CREATE OR REPLACE FUNCTION _attend_waits(_note_floor bigint) RETURNS timestamptz LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := clock_timestamp();
    _ring_at timestamptz;
    _note bigint;
    _alarm alarm;
BEGIN
    SELECT (SELECT min(ring_at) FROM alarm), (SELECT min(id) FROM note WHERE id > _note_floor) INTO _ring_at, _note;
    IF _note IS NULL AND (_ring_at <= _now) IS NOT TRUE THEN
        RETURN _ring_at;
    ELSIF _ring_at <= _now THEN
        FOR _alarm IN SELECT * FROM alarm WHERE ring_at <= _now ORDER BY ring_at LIMIT 20 LOOP
            CONTINUE WHEN NOT pg_try_advisory_xact_lock(_lock_key(_alarm.kind, _alarm.name));
            DELETE FROM alarm WHERE (kind, name) = (_alarm.kind, _alarm.name) AND nudge > 0;
            IF _alarm.kind = 'quota' THEN
                PERFORM _call_for_quota(_alarm.name, _quota_windows(_alarm.name));
            ELSE
                PERFORM _call_for_lease(_alarm.name);
            END IF;
        END LOOP;
        _ring_at := (SELECT greatest(ring_at, clock_timestamp() + interval '2 ms') FROM alarm
                     WHERE ring_at IS NOT NULL ORDER BY ring_at LIMIT 1);
    END IF;
    RETURN least(_ring_at, _fold_notes(_note_floor));
END $$;
