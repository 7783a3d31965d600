-- Changing many jobs. The client finds their ids first (filter.sql), and sends them in batches.
-- So a change never takes a job that arrived later, nor one that an operator was not shown.

-- Cancels, replays, purges or updates those of _ids that still match the filter. It replies with how
-- many it changed, those that another transaction had locked, and those that it refused and why.
CREATE OR REPLACE FUNCTION _change_jobs(_action text, _ids bigint[], _filter jsonb, _changes jsonb)
RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    _floor bigint := nextval('tick');
    _only job_filter := _job_filter(_filter);
    -- Waiting for one job while holding the rest would hold up their workers.
    _locked bigint[] := ARRAY(SELECT id FROM job WHERE id = ANY (_ids) ORDER BY id FOR NO KEY UPDATE SKIP LOCKED);
    _busy bigint[] := '{}';
    _done int := 0;
    _running int := 0;
    _refused json[] := '{}';
    _updated record;
    _job job;
    _reason text;
BEGIN
    IF cardinality(_locked) < cardinality(_ids) THEN
        _busy := _matching_among(_only, ARRAY(SELECT unnest(_ids) EXCEPT SELECT unnest(_locked)));
    END IF;
    IF _busy <> '{}' AND _changes ? 'queue' THEN  -- a job that moved late would lose its place
        RAISE lock_not_available USING MESSAGE = format('job %s is locked', _busy[1]);
    END IF;
    _ids := _matching_among(_only, _locked);

    IF _action = 'cancel' THEN
        _locked := _cancel_jobs(_ids);
        _busy := _busy || _locked;
        _done := cardinality(_ids) - cardinality(_locked);
        _running := (SELECT count(*) FROM running WHERE id = ANY (_ids));
    ELSIF _action = 'update' THEN
        _updated := _update_jobs(_ids, _changes);
        _done := _updated.done;
        _refused := _updated.refused;
    ELSE
        PERFORM _lock_dedup_keys(_ids) WHERE _action = 'replay';
        FOR _job IN SELECT * FROM job WHERE id = ANY (_ids) ORDER BY id LOOP
            _reason := CASE WHEN _action = 'replay' THEN _revive(_job, true) ELSE (
                SELECT 'job ' || _needed_by(id) || ' has yet to read its result' FROM ended
                WHERE id = _job.id AND status = 'completed') END;
            IF _reason IS NOT NULL THEN
                _refused := _refused || _refusal(_job.id, _reason);
                CONTINUE;
            ELSIF _action = 'purge' THEN
                PERFORM _purge(_job.id);
            END IF;
            _done := _done + 1;
        END LOOP;
    END IF;
    PERFORM _follow_up(_floor => _floor);
    RETURN json_build_object('done', _done, 'running', _running, 'busy', _busy, 'refused', _refused);
END $$;
CALL _entry_point('change_jobs_v1', '_changes ->> ''payload''');

CREATE OR REPLACE FUNCTION _refusal(_id bigint, _reason text) RETURNS json
LANGUAGE sql STABLE AS $$ SELECT json_build_object('id', _id, 'reason', _reason) $$;
