-- A job's descendants as the rows of a tree, each parent before its children. However large the family,
-- it has at most _most rows, of which _each for one parent.
CREATE OR REPLACE FUNCTION _family_tree(_id bigint, _each int, _most int, _depth int = 0) RETURNS json[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _job json := _get_job_briefly(_id);
    _below json[] := '{}';
    _children bigint[];
    _left int;
BEGIN
    IF _job IS NULL THEN
        RETURN '{}';
    END IF;
    -- Among its first children, the dead ones say the most, and the completed ones the least.
    _children := ARRAY(
        SELECT id FROM (
            SELECT id FROM (SELECT id FROM job WHERE parent_id = _id ORDER BY id LIMIT 20 * _each) first
            ORDER BY coalesce((SELECT CASE status WHEN 'dlq' THEN 0 WHEN 'cancelled' THEN 3 ELSE 4 END
                               FROM ended WHERE ended.id = first.id),
                              (SELECT 1 FROM running WHERE running.id = first.id), 2), id
            LIMIT CASE WHEN _depth < 6 THEN least(_each, _most - 1) ELSE 0 END
        ) telling ORDER BY id);
    FOR _place IN 1 .. cardinality(_children) LOOP
        _left := _most - 1 - cardinality(_below) - (cardinality(_children) - _place);
        _below := _below || _family_tree(_children[_place], greatest(_each / 4, 3), _left, _depth + 1);
    END LOOP;
    -- Its joins have counted its children already.
    RETURN (
        SELECT json_build_object(
            'job', _job, 'depth', _depth, 'shown', cardinality(_children), 'children', coalesce(sum(jobs), 0),
            'completed', coalesce(sum(completed), 0), 'dlq', coalesce(sum(dlq), 0),
            'cancelled', coalesce(sum(cancelled), 0))
        FROM wait WHERE job_id = _id AND kind = 'join'
    ) || _below;
END $$;
CALL _entry_point('family_tree_v1');
