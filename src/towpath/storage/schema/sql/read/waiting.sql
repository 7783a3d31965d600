-- The one poll that a process makes for all its callers of wait() and follow().

-- The jobs that have ended or do not exist, and those that are wanted regardless, by their place in
-- _ids. It stops once the reply is large, and says how many it has looked at. For a follower, which gives
-- the number that it is _after and the _marks of its progress, any news counts, and is what it gets.
CREATE OR REPLACE FUNCTION _ended_among(_ids bigint[], _regardless boolean[], _after int[] = NULL, _marks bigint[] = NULL)
RETURNS json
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
        SELECT place FROM unnest(_ids, _regardless, _after, _marks) WITH ORDINALITY AS asked (id, regardless, after, mark, place)
        WHERE regardless
           OR (SELECT true FROM ended WHERE ended.id = asked.id)
           OR (SELECT (_progress_mark(CASE WHEN mark IS NOT NULL THEN progress END) <> mark) IS TRUE
               FROM job WHERE job.id = asked.id) IS NOT FALSE
           OR (SELECT true FROM output WHERE job_id = asked.id AND number > after LIMIT 1)
    LOOP
        _job := coalesce(CASE WHEN _after[_place] IS NULL THEN _get_job(_ids[_place])
                              ELSE _news_of(_ids[_place], _after[_place], _marks[_place]) END, 'null');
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
