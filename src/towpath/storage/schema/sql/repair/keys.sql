-- Finding a job by its dedup key.

-- The earliest unfinished job with the key, or else the latest. It reads the jobs that are kept with that key.
CREATE OR REPLACE FUNCTION _job_with_key(_type text, _key text, _queue text) RETURNS bigint LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT coalesce(min(id) FILTER (WHERE (SELECT true FROM ended WHERE ended.id = job.id) IS NULL), max(id))
        FROM job WHERE dedup_key = _key AND type = _type AND queue = _queue);
END $$;
CALL _entry_point('job_with_key_v1');

-- The same for other programs. It is null if there is no such job.
CREATE OR REPLACE FUNCTION job_key(type text, key text, queue text = 'default') RETURNS bigint
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT AS $$
BEGIN
    RETURN _job_with_key(type, key, queue);
END $$;

-- These new jobs, with an id in place of each key that they have among their dependencies.
CREATE OR REPLACE FUNCTION _resolve_keys(_jobs jsonb) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    _ids jsonb;  -- by key, so that each is looked up once
    _unknown jsonb;
BEGIN
    SELECT jsonb_object_agg(named::text, id), (array_agg(named) FILTER (WHERE id IS NULL))[1] INTO _ids, _unknown
    FROM (SELECT DISTINCT jsonb_path_query(_jobs, '$[*].dependencies[*] ? (exists (@.key))') AS named) keys,
         _job_with_key(named ->> 'type', named ->> 'key', named ->> 'queue') AS id;
    IF _unknown IS NOT NULL THEN
        PERFORM _refuse('input', format(
            'Nothing was enqueued: `after` names the dedup key %L, and no job of type %L in the queue %L has it. '
            'Check all three; ended jobs are pruned after a time.',
            _unknown ->> 'key', _unknown ->> 'type', _unknown ->> 'queue'));
    END IF;
    RETURN (
        SELECT json_agg(new || jsonb_build_object('dependencies', (
            SELECT jsonb_agg(coalesce(_ids -> named::text, named) ORDER BY position)
            FROM jsonb_array_elements(new -> 'dependencies') WITH ORDINALITY AS listed (named, position))) ORDER BY place)
        FROM jsonb_array_elements(_jobs) WITH ORDINALITY AS given (new, place));
END $$;
