-- Joins, events and sleeps, as a running job asks for them. Whatever changes a job's waits or edges
-- holds the lock on that job's row.

-- When what it waits for came, or null if it has not. Its due time is not looked at.
CREATE OR REPLACE FUNCTION _came_at(_wait wait) RETURNS timestamptz LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF _wait.kind IN ('quota', 'lease') THEN
        RETURN CASE WHEN _is_woken(_wait.turn) THEN _wait.began_at END;
    ELSIF _wait.kind = 'event' THEN
        RETURN (SELECT sent_at FROM event WHERE job_id = _wait.job_id AND name = _wait.name
                AND (NOT late OR sent_at <= _wait.began_at));
    ELSIF _wait.kind = 'sleep' OR NOT _wait.closed THEN
        RETURN NULL;
    ELSIF _wait.jobs > _wait.completed + _wait.dlq + _wait.cancelled AND NOT _must_fail_fast(_wait) THEN
        RETURN NULL;
    END IF;
    RETURN (SELECT coalesce(_wait.counted_at, _wait.began_at)
            WHERE NOT EXISTS (SELECT FROM sweep WHERE job_id = _wait.job_id AND name = _wait.name));
END $$;

CREATE OR REPLACE FUNCTION _must_fail_fast(_wait wait) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$ SELECT _wait.fail_fast AND NOT _wait.gave_up AND _wait.dlq + _wait.cancelled > 0 $$;

CREATE OR REPLACE FUNCTION _has_come(_wait wait) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN _came_at(_wait) IS NOT NULL;
END $$;

-- Null if all of its jobs completed. The dead come first, as they are the ones to replay.
CREATE OR REPLACE FUNCTION _name_failures(_wait wait) RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    _failed int := _wait.dlq + _wait.cancelled;
BEGIN
    RETURN CASE WHEN _failed > 0 THEN (
        SELECT format('%s of the %s jobs %s did not complete: %s%s', _failed, _wait.jobs,
                      CASE _wait.kind WHEN 'join' THEN format('of the join %s', to_json(_wait.name))
                                      ELSE 'that it comes after' END,
                      string_agg(format('job %s (%s)', job_id, CASE outcome WHEN 'dlq' THEN coalesce(
                          -- Cut short, or each job of a chain would quote all those before it.
                          left((SELECT cause FROM ended WHERE id = job_id), 80), 'dlq') ELSE outcome END), ', '),
                      CASE WHEN _failed > 10 THEN format(' and %s more', _failed - 10) END)
        FROM (VALUES ('dlq', _wait.dlq), ('cancelled', least(_wait.cancelled, 10 - least(_wait.dlq, 10))))
             AS wanted (outcome, count)
        CROSS JOIN LATERAL (
            SELECT job_id FROM edge WHERE waiter_id = _wait.job_id AND name = _wait.name AND outcome = wanted.outcome
            ORDER BY position LIMIT least(wanted.count, 10)
        ) failed) END;
END $$;

-- As storage/calls/waits.py, Counts.
CREATE OR REPLACE FUNCTION _describe_counts(_wait wait) RETURNS json LANGUAGE sql STABLE AS $$
    SELECT json_build_object('completed', _wait.completed, 'dlq', _wait.dlq, 'cancelled', _wait.cancelled,
                             'error', _wait.error, 'timed_out', _wait.timed_out)
$$;

CREATE OR REPLACE FUNCTION _dependencies(_id bigint) RETURNS json LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce((SELECT _describe_counts(wait) FROM wait WHERE (job_id, kind, name) = (_id, 'after', '')), '{}');
END $$;
CALL _entry_point('dependencies_v1');

-- Begins a wait, or notes that this run too is in it. Its arguments count only in its first call, which
-- for a join that a replay has reopened is the first since then.
CREATE OR REPLACE FUNCTION _begin_wait(_id bigint, _token bigint, _ask json) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := clock_timestamp();
    _new wait := json_populate_record(NULL::wait, _ask);
BEGIN
    UPDATE wait SET token = _token, awaited = true, stays = NULL
    WHERE (job_id, kind, name, occurrence) = (_id, _new.kind, _new.name, _new.occurrence) AND token IS NOT NULL;
    IF NOT FOUND THEN
        INSERT INTO wait AS old (
            job_id, kind, name, occurrence, began_at, due_at, token, awaited, closed, fail_fast, allow_failures)
        VALUES (_id, _new.kind, _new.name, _new.occurrence, _now,
                greatest(coalesce(_new.due_at, _now + _seconds((_ask ->> 'delay')::float8)),
                         CASE WHEN _new.due_at IS NOT NULL OR _ask ->> 'delay' IS NOT NULL THEN _now END),
                _token, true, true, _new.fail_fast IS TRUE, _new.allow_failures IS TRUE)
        ON CONFLICT (job_id, kind, name) DO UPDATE
        SET (occurrence, began_at, due_at, token, awaited, closed, fail_fast, allow_failures, answered_at, timed_out, stays)
          = (excluded.occurrence, _now, excluded.due_at, _token, true, true, excluded.fail_fast, excluded.allow_failures,
             NULL, false, NULL);
    END IF;
END $$;

-- Puts those waits of a locked job that are over into its journal, in the order in which they came.
-- Their turns begin at _turn, or with null after the last.
CREATE OR REPLACE FUNCTION _answer_waits(_id bigint, _turn int) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := clock_timestamp();
    _over record;
    _wait wait;
    _is_late boolean;
    _next int;
BEGIN
    FOR _over IN
        SELECT * FROM (
            SELECT wait AS whole, _came_at(wait) AS came_at FROM wait
            WHERE job_id = _id AND awaited AND kind IN ('join', 'event', 'sleep') OFFSET 0
        ) asked WHERE came_at IS NOT NULL OR (whole).due_at <= _now ORDER BY coalesce(came_at, (whole).due_at)
    LOOP
        _wait := _over.whole;
        IF _wait.answered_at IS NOT NULL THEN
            NULL;  -- its failure was forgotten, and the handler has come to it again
        ELSIF _wait.kind = 'event' AND _over.came_at IS NULL THEN
            CONTINUE WHEN NOT pg_try_advisory_xact_lock(_event_lock(_id));
            _wait.timed_out := (SELECT NOT _has_come(_wait));  -- again, now that no sender is committing
        ELSIF _wait.kind = 'join' AND NOT _wait.gave_up THEN
            _is_late := (coalesce(_over.came_at, _now) > _wait.due_at OR _over.came_at IS NULL) IS TRUE;
            _wait.timed_out := _is_late;
            IF _wait.jobs > _wait.completed + _wait.dlq + _wait.cancelled THEN
                UPDATE wait SET gave_up = true, timed_out = _is_late, due_at = NULL
                WHERE (job_id, kind, name) = (_id, 'join', _wait.name);
                PERFORM _add_sweeps('give_up', ARRAY[_id], _wait.name);
                CONTINUE;
            END IF;
        END IF;
        _wait.error := coalesce(_wait.error, _name_failures(_wait));
        UPDATE wait SET answered_at = coalesce(answered_at, _now), awaited = false, timed_out = _wait.timed_out, error = _wait.error
        WHERE (job_id, kind, name) = (_id, _wait.kind, _wait.name);
        -- A call whose reply was lost has used some of these turns already.
        _next := coalesce(_next + 1, (
            SELECT greatest(max(turn) + 1, _turn, 1) FROM journal WHERE job_id = _id
            AND (_turn IS NULL OR kind IN ('join', 'event', 'sleep'))));
        INSERT INTO journal AS old (job_id, kind, name, occurrence, stored_at, turn, given, status)
        VALUES (_id, _wait.kind, _wait.name, _wait.occurrence, _now, _next, false, CASE
            WHEN _wait.kind = 'join' AND (_wait.timed_out OR _wait.error IS NOT NULL) THEN 'failed'
            WHEN _wait.kind = 'event' AND _wait.timed_out THEN 'timed_out' ELSE 'ok' END)
        ON CONFLICT (job_id, kind, name, occurrence) DO UPDATE SET status = excluded.status, turn = _next
        WHERE old.turn IS NULL;
    END LOOP;
END $$;

-- For runs that are in a wait and have not parked: notes why each stays, and says what has come. The
-- reply is storage/calls/waits.py, News.
CREATE OR REPLACE FUNCTION _news_of_waits(_runs json) RETURNS json[] LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := clock_timestamp();
BEGIN
    UPDATE wait SET stays = changed.stays
    FROM (
        SELECT own.ctid AS wait_row, run.stays FROM json_to_recordset(_runs) AS run (job_id bigint, token bigint, stays text)
        CROSS JOIN LATERAL (
            SELECT ctid FROM wait WHERE job_id = run.job_id AND awaited AND token = run.token
            AND CASE WHEN stays IS DISTINCT FROM run.stays
                     THEN (SELECT true FROM job WHERE id = run.job_id FOR UPDATE SKIP LOCKED) END
            FOR UPDATE SKIP LOCKED
        ) own OFFSET 0
    ) changed WHERE wait.ctid = wait_row;
    RETURN ARRAY(
        SELECT (
            SELECT json_build_object(
                'answered', bool_or(is_over AND kind IN ('join', 'event', 'sleep')) IS TRUE,
                'called', coalesce(json_agg(json_build_array(kind, name)) FILTER (WHERE is_over AND kind IN ('quota', 'lease')), '[]'),
                'due_in', _seconds_in(min(due_at) FILTER (WHERE NOT is_over) - _now),
                -- Its children may need the very slot that it holds.
                'holds_cap', CASE WHEN bool_or(kind = 'join') THEN (
                    SELECT job.strict IS FALSE OR (SELECT (_queue_limits(q)).cap FROM queue q WHERE q.name = job.queue) IS NOT NULL
                    FROM job WHERE id = run.job_id) END IS TRUE)
            FROM (SELECT kind, name, due_at, _has_come(wait) OR (due_at <= _now) IS TRUE AS is_over FROM wait
                  WHERE job_id = run.job_id AND awaited OFFSET 0) open)
        FROM json_to_recordset(_runs) AS run (job_id bigint));
END $$;
CALL _entry_point('news_of_waits_v1');

-- For a run that ends in order to wait. Returns when its job is due if nothing wakes it sooner.
CREATE OR REPLACE FUNCTION _park(_id bigint, _token bigint) RETURNS timestamptz LANGUAGE plpgsql AS $$
BEGIN
    -- What only an earlier run asked for may be gone from the code.
    UPDATE wait SET awaited = false WHERE job_id = _id AND awaited AND token <> _token;
    PERFORM _step_out_of_lines(_id, _token) WHERE FOUND;
    RETURN (SELECT coalesce(min(coalesce(due_at, _never())), '-infinity') FROM wait WHERE job_id = _id AND awaited);
END $$;

-- The results of a wait's completed jobs, or with _whole all of its jobs, from _after on. A page ends
-- early once it is large.
CREATE OR REPLACE FUNCTION _joined_page(_id bigint, _name text, _after int, _whole boolean) RETURNS json
LANGUAGE plpgsql AS $$
DECLARE
    _limit constant int := 2000;
    _edge record;
    _items text[] := '{}';
    _types text[] := '{}';
    _seen int := 0;
    _size bigint := 0;
BEGIN
    FOR _edge IN
        SELECT position, job_id, outcome, (SELECT type FROM job WHERE id = job_id), CASE
            WHEN _whole THEN _get_job(job_id)::text
            WHEN outcome = 'completed' THEN (SELECT coalesce(result::text, 'null') FROM ended WHERE id = job_id)
        END AS item
        FROM edge WHERE waiter_id = _id AND name = _name AND position > _after ORDER BY position LIMIT _limit
    LOOP
        IF _edge.item IS NOT NULL THEN
            _items := _items || _edge.item;
            _types := _types || _edge.type;
            _size := _size + octet_length(_edge.item);
        ELSIF _edge.outcome = 'completed' THEN
            PERFORM _refuse('not found', format(
                'Job %s completed, but was deleted before job %s could read its result.', _edge.job_id, _id));
        END IF;
        _seen := _seen + 1;
        IF _seen = _limit OR _size > 4 * 1024 * 1024 THEN
            RETURN json_build_object('items', _items, 'types', _types, 'next', _edge.position);
        END IF;
    END LOOP;
    RETURN json_build_object('items', _items, 'types', _types, 'next', NULL);
END $$;
CALL _entry_point('joined_page_v1');
