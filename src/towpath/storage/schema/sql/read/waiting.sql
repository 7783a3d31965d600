-- The one poll that a process makes for all its callers of wait().

-- The jobs that have ended or do not exist, and those that are wanted regardless, by their place in
-- _ids. It stops once the reply is large, and says how many it has looked at.
CREATE OR REPLACE FUNCTION _ended_among(_ids bigint[], _regardless boolean[]) RETURNS json
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _place int;
    _job json;
    _places int[] := '{}';
    _jobs json[] := '{}';
    _bytes bigint := 0;
    _looked_at int := cardinality(_ids);
BEGIN
    FOR _place IN
        SELECT place FROM unnest(_ids, _regardless) WITH ORDINALITY AS asked (id, regardless, place)
        WHERE regardless
           OR (SELECT true FROM ended WHERE ended.id = asked.id)
           OR (SELECT true FROM job WHERE job.id = asked.id) IS NULL
    LOOP
        _job := coalesce(_get_job(_ids[_place]), 'null');
        _places := _places || _place;
        _jobs := _jobs || _job;
        _bytes := _bytes + octet_length(_job::text);
        IF _bytes > 128 * 1024 THEN
            _looked_at := _place;
            EXIT;
        END IF;
    END LOOP;
    RETURN json_build_object('looked_at', _looked_at, 'jobs', (
        SELECT coalesce(json_object_agg(place, job), '{}') FROM unnest(_places, _jobs) AS found (place, job)));
END $$;
CALL _entry_point('ended_among_v1');
