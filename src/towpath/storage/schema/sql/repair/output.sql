-- A job's output. Only the run that holds its lease appends values, along with its journal's entries, and
-- handler/output.py has the other half of the rules.

-- What stands for the step of output from outside steps. The code before a checkpoint does not run again, so
-- what comes after each has a name of its own, and a restart leaves the rest alone.
CREATE OR REPLACE FUNCTION _outside_steps(_id bigint) RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT 'checkpoint ' || output_kept FROM job WHERE id = _id);
END $$;

CREATE OR REPLACE FUNCTION _last_output(_id bigint) RETURNS int LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT number FROM output WHERE job_id = _id ORDER BY number DESC LIMIT 1);
END $$;
CALL _entry_point('last_output_v1');

-- _ids is as for _write_entries. The run has given the numbers, so sending them twice does no harm.
CREATE OR REPLACE FUNCTION _write_output(_ids bigint[], _output json) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO output (job_id, number, size, digest, step, value)
    SELECT _ids[run], number, size, digest, coalesce(step, _outside_steps(_ids[run])), value
    FROM json_to_recordset(_output) AS (run int, number int, size int, digest bigint, step text, value text)
    WHERE _ids[run] IS NOT NULL
    ON CONFLICT DO NOTHING;
END $$;

-- As storage/calls/journal.py, PastOutput. Null for a job with none.
CREATE OR REPLACE FUNCTION _past_output(_id bigint) RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    _last int := _last_output(_id);
    _outside text;
BEGIN
    IF _last IS NULL THEN
        RETURN NULL;
    END IF;
    _outside := _outside_steps(_id);
    RETURN (
        SELECT json_build_object(
            'last', _last, 'size', coalesce(sum(size), 0),
            'steps', coalesce(array_agg(DISTINCT step) FILTER (WHERE is_live AND NOT is_outside AND step IS NOT NULL), '{}'),
            'opening', coalesce(json_agg(coalesce(to_json(digest), to_json(value)))
                                FILTER (WHERE is_live AND NOT is_outside AND step IS NULL), '[]'),
            'digests', coalesce(json_agg(coalesce(to_json(digest), to_json(value)) ORDER BY number)
                                FILTER (WHERE is_live AND is_outside), '[]'))
        FROM (
            SELECT number, digest, CASE WHEN digest IS NULL AND (step IS NULL OR step = _outside) THEN value END AS value,
                   step, size, step IS NOT DISTINCT FROM _outside AS is_outside,
                   number > coalesce(max(number) FILTER (WHERE value IS NULL) OVER (PARTITION BY step), 0) AS is_live
            FROM output WHERE job_id = _id
        ) entries);
END $$;

-- For jobs whose handlers will start again from the top, and not because a wait is over. It voids what they have
-- emitted outside steps, and in steps that have no answer.
CREATE OR REPLACE FUNCTION _restart_output(_ids bigint[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO output (job_id, number, step)
    SELECT id, last + row_number() OVER (PARTITION BY id ORDER BY step NULLS FIRST), step
    FROM (SELECT id, _last_output(id) AS last, _outside_steps(id) AS outside FROM unnest(_ids) AS id OFFSET 0) emitters
    CROSS JOIN LATERAL (
        SELECT step FROM output WHERE job_id = emitters.id GROUP BY step
        HAVING max(number) = max(number) FILTER (WHERE value IS NOT NULL)
    ) live
    WHERE step IS NOT DISTINCT FROM outside OR (step !~ '^checkpoint [0-9]+$' AND NOT EXISTS (
        SELECT FROM journal WHERE (job_id, kind, name) = (emitters.id, 'step', step) AND coalesce(turn, cancelled_after) IS NOT NULL));
END $$;

CREATE OR REPLACE FUNCTION _progress_mark(_progress json) RETURNS bigint
LANGUAGE sql IMMUTABLE AS $$ SELECT coalesce(hashtextextended(_progress::text, 0), 0) $$;

-- A page of what a follower has not had; storage/calls/waiting.py, News. Null if there is no such job.
CREATE OR REPLACE FUNCTION _news_of(_id bigint, _after int, _mark bigint) RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    _entry output;
    _entries json[] := '{}';
    _bytes bigint := 0;
    _has_more boolean := false;
BEGIN
    FOR _entry IN SELECT * FROM output WHERE job_id = _id AND number > _after ORDER BY number LIMIT 1001 LOOP
        _has_more := cardinality(_entries) = 1000 OR _bytes > 128 * 1024;
        EXIT WHEN _has_more;
        _entries := _entries || json_build_array(_entry.number, _entry.step, _entry.value);
        _bytes := _bytes + coalesce(octet_length(_entry.value), 0);
    END LOOP;
    RETURN (
        SELECT json_build_object(
            'output', _entries, 'has_more', _has_more, 'mark', _progress_mark(progress),
            'progress', CASE WHEN _progress_mark(progress) <> _mark THEN progress::text END,
            'ended', CASE WHEN NOT _has_more AND EXISTS (SELECT FROM ended WHERE id = _id) THEN _get_job(_id) END)
        FROM job WHERE id = _id);
END $$;
