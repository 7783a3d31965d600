-- Rewriting what a cipher seals (storage/resealing.py). protocol.sql keeps processes with no cipher from writing.

-- Every column that holds the application's text. One that is copied from comes before the one it is copied to.
CREATE OR REPLACE FUNCTION _sealed_column(
    _source int, OUT tab text, OUT keys text, OUT kind text, OUT reads text, OUT writes text
) LANGUAGE sql IMMUTABLE AS $$
    SELECT tab, keys, kind, CASE WHEN kind = 'job' THEN col || $c$ ->> 'payload' $c$ ELSE col || '::text' END, CASE kind
        WHEN 'job' THEN format($c$ %1$s = (%1$s::jsonb || jsonb_build_object('payload', new.text))::json $c$, col)
        WHEN 'json' THEN col || ' = new.text::json'
        ELSE col || ' = new.text' || CASE tab WHEN 'output' THEN ', digest = NULL' ELSE '' END END
    FROM (VALUES
        (1, 'schedule', 'name', 'job', 'job'),
        (2, 'journal', 'job_id, kind, name, occurrence', 'undo', 'job'),
        (3, 'journal', 'job_id, kind, name, occurrence', 'value', 'text'),
        (4, 'event', 'job_id, name', 'value', 'text'),
        (5, 'output', 'job_id, number', 'value', 'text'),
        (6, 'job', 'id', 'payload', 'json'),
        (7, 'job', 'id', 'cursor', 'json'),
        (8, 'job', 'id', 'progress', 'json'),
        (9, 'run', 'job_id, number', 'error', 'error'),
        (10, 'run', 'job_id, number', 'traceback', 'text'),
        (11, 'ended', 'id', 'result', 'json'),
        (12, 'ended', 'id', 'reason', 'error'),
        (13, 'ended', 'id', 'cause', 'cause'),
        (14, 'wait', 'job_id, kind, name', 'error', 'causes')
    ) AS columns (source, tab, keys, col, kind) WHERE source = _source
$$;

-- A page of one column, from the key _after on; storage/calls/manage.py, Stale. Null past the last column.
CREATE OR REPLACE FUNCTION _read_to_reseal(_source int, _after json) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    _column record;
    _row record;
    _rows json[] := '{}';
    _last json;
    _bytes bigint := 0;
BEGIN
    SELECT * INTO _column FROM _sealed_column(_source);
    IF _column.tab IS NULL THEN
        RETURN NULL;
    END IF;
    _after := nullif(_after::text, 'null');
    FOR _row IN EXECUTE format(
        'SELECT ctid, %3$s AS text, (SELECT to_json(key) FROM (SELECT %2$s) key) AS key FROM %1$I '
        'WHERE $1 IS NULL OR (%2$s) > (SELECT %2$s FROM json_populate_record(NULL::%1$I, $1)) ORDER BY %2$s LIMIT 500',
        _column.tab, _column.keys, _column.reads) USING _after
    LOOP
        IF _row.text IS NOT NULL THEN
            _rows := _rows || json_build_object('row', _row.ctid, 'was', md5(_row.text), 'text', _row.text);
            _bytes := _bytes + octet_length(_row.text);
        END IF;
        _last := _row.key;
        EXIT WHEN _bytes > 4 * 1024 * 1024;
    END LOOP;
    -- Only an empty page is the last, since a rerun may have copied rows while this one was being rewritten.
    RETURN json_build_object('kind', _column.kind, 'rows', _rows, 'next', _last);
END $$;
CALL _entry_point('read_to_reseal_v1');

-- Returns how many of the rows were still as they were read, and not locked.
CREATE OR REPLACE FUNCTION _write_resealed(_source int, _rows json) RETURNS int LANGUAGE plpgsql AS $$
DECLARE
    _column record := _sealed_column(_source);
    _count int;
BEGIN
    PERFORM _check_sealing(_seal_mark());
    EXECUTE format(
        'UPDATE %1$I SET %3$s FROM (SELECT given.* FROM json_to_recordset($1) AS given ("row" tid, was text, text text) '
        'WHERE (SELECT md5(%2$s) FROM %1$I WHERE ctid = given.row FOR NO KEY UPDATE SKIP LOCKED) = was OFFSET 0) new '
        'WHERE ctid = new.row', _column.tab, _column.reads, _column.writes) USING _rows;
    GET DIAGNOSTICS _count = ROW_COUNT;
    RETURN _count;
END $$;
CALL _entry_point('write_resealed_v1');

CREATE OR REPLACE FUNCTION _is_sealed() RETURNS boolean LANGUAGE sql STABLE AS $$ SELECT EXISTS (SELECT FROM sealing) $$;
CALL _entry_point('is_sealed_v1');
