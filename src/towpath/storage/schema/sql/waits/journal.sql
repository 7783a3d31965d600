-- A job's journal: how each of its steps and waits ended, and in what order. Only the run that holds
-- the job's lease writes to it. storage/calls/journal.py has the shapes, and handler/journal.py the
-- other half of the rules.

-- An entry's outcome is written once, and its marks are only ever added, so sending it twice or late
-- does no harm. Each entry has its value at the same place in _values, and names its run by a place in
-- _ids, which has null for a run that may not write.
CREATE OR REPLACE FUNCTION _write_entries(_ids bigint[], _entries json, _values text[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _renewed bigint[];
BEGIN
    WITH sent AS MATERIALIZED (
        SELECT _ids[run] AS job_id, * FROM ROWS FROM (json_to_recordset(_entries) AS (
            run int, kind text, name text, occurrence int, status text, turn int, given boolean, final boolean,
            cancelled_after int, cancelled_at float8, within text, undo json, took float8)) WITH ORDINALITY
        WHERE _ids[run] IS NOT NULL
    ), written AS (
        INSERT INTO journal AS old (
            job_id, kind, name, occurrence, status, turn, given, final, cancelled_after, cancelled_at, within,
            stored_at, value, undo, took)
        SELECT job_id, kind, name, occurrence, coalesce(status, 'open'), turn, given IS TRUE, final IS TRUE,
               cancelled_after, cancelled_at, within, clock_timestamp(), nullif(_values[ordinality], ''), undo, took
        FROM sent
        ON CONFLICT (job_id, kind, name, occurrence) DO UPDATE
        SET status = CASE WHEN old.turn IS NULL THEN excluded.status ELSE old.status END,
            value = CASE WHEN old.turn IS NULL THEN excluded.value ELSE old.value END,
            stored_at = CASE WHEN old.turn IS NULL THEN excluded.stored_at ELSE old.stored_at END,
            took = CASE WHEN old.turn IS NULL THEN excluded.took ELSE old.took END,
            -- Only a success settles what came of an earlier call that was cut off.
            undo = CASE WHEN old.turn IS NOT NULL OR excluded.undo IS NULL THEN old.undo
                        WHEN excluded.status = 'open' AND old.undo IS NOT NULL
                             AND (old.status <> 'failed' OR old.undo -> 'was_cut_off' IS NOT NULL)
                        THEN '{"was_cut_off": true}' ELSE excluded.undo END,
            turn = coalesce(old.turn, excluded.turn),
            given = old.given OR excluded.given, final = old.final OR excluded.final,
            cancelled_after = coalesce(old.cancelled_after, excluded.cancelled_after),
            cancelled_at = coalesce(old.cancelled_at, excluded.cancelled_at),
            within = coalesce(excluded.within, old.within)
    )
    SELECT array_agg(job_id) INTO _renewed FROM sent WHERE kind = 'step' AND status = 'ok';
    UPDATE job SET attempts = 0, crashes = 0, crashes_alone = 0, setback = NULL
    WHERE id = ANY (_renewed) AND (attempts + crashes + crashes_alone > 0 OR setback IS NOT NULL);
END $$;

-- An entry's JSON. A wait's is kept where it came: in the event, or in the join's counts.
CREATE OR REPLACE FUNCTION _value_of(_entry journal) RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF _entry.kind = 'event' AND _entry.status = 'ok' THEN
        RETURN (SELECT format('[%s,%s]', coalesce(to_json(type), 'null'), value) FROM event
                WHERE job_id = _entry.job_id AND name = _entry.name);
    ELSIF _entry.kind = 'join' THEN
        RETURN (SELECT _describe_counts(wait) FROM wait WHERE (job_id, kind, name) = (_entry.job_id, 'join', _entry.name));
    END IF;
    RETURN coalesce(_entry.value, 'null');
END $$;

-- The waits that were answered from _turn on, or with null all entries. Values are left out once
-- _budget bytes are used.
CREATE OR REPLACE FUNCTION _read_entries(_id bigint, _turn int, _budget bigint) RETURNS json[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _kinds text[] := '{join, event, sleep}' || CASE WHEN _turn IS NULL THEN '{step, spend}'::text[] END;
    _entry journal;
    _value text;
    _entries json[] := '{}';
BEGIN
    FOR _entry IN
        SELECT * FROM journal WHERE job_id = _id AND kind = ANY (_kinds) AND (_turn IS NULL OR turn >= _turn)
        AND coalesce(turn, cancelled_after) IS NOT NULL  -- any other is only there to be shown
        ORDER BY turn
    LOOP
        _value := CASE WHEN _budget > 0 THEN _value_of(_entry) END;
        _budget := _budget - coalesce(octet_length(_value), 0);
        _entries := _entries || json_build_array(
            _entry.kind, _entry.name, _entry.occurrence, _entry.status, CASE WHEN _budget >= 0 THEN _value END,
            _entry.turn, _entry.given, _entry.final, _entry.cancelled_after, _entry.cancelled_at, _entry.within);
    END LOOP;
    RETURN _entries;
END $$;

-- The values of as many of these entries, from the first, as make up a page.
CREATE OR REPLACE FUNCTION _read_values(_id bigint, _keys json) RETURNS text[] LANGUAGE plpgsql STABLE AS $$
DECLARE
    _key json;
    _values text[] := '{}';
    _size bigint := 0;
BEGIN
    FOR _key IN SELECT json_array_elements(_keys) LOOP
        _values := _values || (
            SELECT _value_of(journal) FROM journal
            WHERE (job_id, kind, name, occurrence) = (_id, _key ->> 0, _key ->> 1, (_key ->> 2)::int));
        IF _values[cardinality(_values)] IS NULL THEN
            PERFORM _refuse_fenced(_id);  -- another run has had the job since
        END IF;
        _size := _size + octet_length(_values[cardinality(_values)]);
        EXIT WHEN _size > 4 * 1024 * 1024;
    END LOOP;
    RETURN _values;
END $$;
CALL _entry_point('read_values_v1');

-- Serves many runs in one commit: it writes their entries and output, and for each that has `waits` it also
-- begins, leaves and answers those. A run is 'stored', 'refused' if it was fenced, or 'busy'. Only a
-- run that comes alone waits for a lock, since waiting while holding others' could deadlock.
CREATE OR REPLACE FUNCTION _record(_runs json, _entries json, _values text, _output json = NULL) RETURNS json
LANGUAGE plpgsql AS $$
DECLARE
    _ids bigint[];
    _fates text[];
    _waiting int;
    _run record;
    _answers json[] := '{}';
BEGIN
    IF json_array_length(_runs) = 1 THEN
        SELECT * INTO _run FROM json_to_recordset(_runs) AS (job_id bigint, token bigint, waits json);
        PERFORM FROM running WHERE id = _run.job_id AND token = _run.token FOR SHARE;
        IF FOUND AND _run.waits IS NOT NULL THEN
            PERFORM FROM job WHERE id = _run.job_id FOR UPDATE;
        END IF;
    END IF;
    SELECT array_agg(id),
           array_agg(CASE WHEN id IS NOT NULL THEN 'stored' WHEN _owns(job_id, token, worker_id) THEN 'busy' ELSE 'refused' END),
           count(id) FILTER (WHERE waits IS NOT NULL)
    INTO _ids, _fates, _waiting
    FROM json_to_recordset(_runs) AS run (job_id bigint, token bigint, worker_id bigint, waits json)
    CROSS JOIN LATERAL (
        SELECT CASE WHEN (SELECT true FROM running WHERE id = run.job_id AND token = run.token AND worker_id = run.worker_id
                          FOR SHARE SKIP LOCKED)
               THEN CASE WHEN waits IS NULL THEN job_id
                         ELSE (SELECT id FROM job WHERE id = run.job_id FOR UPDATE SKIP LOCKED) END END AS id
        OFFSET 0
    ) locked;
    IF _entries IS NOT NULL THEN
        PERFORM _write_entries(_ids, _entries, _split_payloads(_values));
    END IF;
    IF _output IS NOT NULL THEN
        PERFORM _write_output(_ids, _output);
    END IF;
    IF _waiting > 0 THEN
        FOR _run IN
            SELECT * FROM ROWS FROM (json_to_recordset(_runs) AS (job_id bigint, token bigint, waits json)) WITH ORDINALITY
            WHERE waits IS NOT NULL AND _ids[ordinality] IS NOT NULL
        LOOP
            _answers := _answers || _attend_to_waits(_run.job_id, _run.token, _run.waits, 8 * 1024 * 1024 / _waiting);
        END LOOP;
    END IF;
    RETURN json_build_object('fates', _fates, 'answers', _answers);
END $$;
CALL _entry_point('record_v1');

-- For a locked job. _waits has the waits that its run has `left` and those that it `asks` for. If it
-- `looks`, the waits that are over get turns from `turn` on. With no `turn`, the whole journal is read.
CREATE OR REPLACE FUNCTION _attend_to_waits(_id bigint, _token bigint, _waits json, _budget bigint) RETURNS json
LANGUAGE plpgsql AS $$
DECLARE
    _turn int := _waits ->> 'turn';
    _item json;
BEGIN
    FOR _item IN SELECT json_array_elements(_waits -> 'left') LOOP
        UPDATE wait SET awaited = false
        WHERE (job_id, kind, name, occurrence) = (_id, _item ->> 0, _item ->> 1, (_item ->> 2)::int);
    END LOOP;
    FOR _item IN SELECT json_array_elements(_waits -> 'asks') LOOP
        PERFORM _begin_wait(_id, _token, _item);
    END LOOP;
    IF (_waits ->> 'looks')::boolean THEN
        PERFORM _answer_waits(_id, _turn);
    END IF;
    RETURN json_build_object(
        'entries', _read_entries(_id, _turn, _budget),
        'output', CASE WHEN _turn IS NULL THEN _past_output(_id) END,
        'open', CASE WHEN _turn IS NULL THEN ARRAY(
            SELECT json_build_array(kind, name, occurrence) FROM wait
            WHERE job_id = _id AND awaited AND kind IN ('join', 'event', 'sleep')) ELSE '{}' END,
        'joined', CASE WHEN _turn IS NULL THEN ARRAY(
            SELECT name FROM wait WHERE job_id = _id AND kind = 'join' AND closed) ELSE '{}' END);
END $$;

-- Forgets the failures and cancellations that the handlers of these jobs have not acted on, so that
-- the next run makes those calls again. For the jobs in _handed_back, which a stopping worker
-- released, it forgets only the cancellations, since the shutdown may have caused them. A step that
-- failed or can be undone only loses its turn, so that an operator still sees it.
CREATE OR REPLACE FUNCTION _forget_failures(_ids bigint[], _handed_back bigint[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    WITH unheeded AS MATERIALIZED (
        SELECT ctid, status = 'open' OR (status = 'failed' AND job_id = ANY (_ids)) IS TRUE AS is_void,
               kind = 'step' AND (status = 'failed' OR undo IS NOT NULL) AS is_shown
        FROM journal
        WHERE job_id = ANY (_ids || _handed_back) AND NOT final AND (status = 'failed' OR cancelled_after IS NOT NULL)
    ), deleted AS (
        DELETE FROM journal WHERE ctid = ANY (ARRAY(SELECT ctid FROM unheeded WHERE is_void AND NOT is_shown))
    ), voided AS (
        UPDATE journal SET turn = NULL, given = false, cancelled_after = NULL, cancelled_at = NULL
        WHERE ctid = ANY (ARRAY(SELECT ctid FROM unheeded WHERE is_void AND is_shown))
    )
    UPDATE journal SET cancelled_after = NULL, cancelled_at = NULL
    WHERE ctid = ANY (ARRAY(SELECT ctid FROM unheeded WHERE NOT is_void));
END $$;

-- Sends a job to the DLQ for what its handler did after the run _token had parked. Returns false if
-- that run has not been reported by its worker yet.
CREATE OR REPLACE FUNCTION _refuse_parked(_id bigint, _token bigint, _error text) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    _job job := _lock_job(_id);
BEGIN
    IF EXISTS (SELECT FROM running WHERE id = _id AND token = _token) THEN
        RETURN false;
    ELSIF EXISTS (SELECT FROM run WHERE (job_id, number, token) = (_id, _job.runs, _token)) THEN
        PERFORM _end_withdrawn(ARRAY[_id], 'dlq', _error) WHERE _withdraw(_job) = 'withdrawn';
    END IF;
    RETURN true;
END $$;
CALL _entry_point('refuse_parked_v1');
