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
