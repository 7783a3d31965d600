-- Undoing the steps of a job that has ended without completing. An undo is an ordinary job, which the run
-- described when it stored the step.

-- Enqueues the undos of one job, each after that of the step that came next. A step that has begun and has no
-- outcome may or may not have had its effect, so nothing is undone for it, and the job's error says so.
CREATE OR REPLACE FUNCTION _undo_steps(_id bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _unknown text;
    _rows tid[];
    _jobs json;
    _payloads text[];
    _ids bigint[];
    _old bigint := nextval('tick');
    _headers jsonb := _comparable((SELECT headers::text FROM job WHERE id = _id));
BEGIN
    WITH cut_off AS (
        UPDATE journal SET status = 'unknown'
        WHERE job_id = _id AND undo IS NOT NULL AND status IN ('open', 'unknown') RETURNING name
    )
    SELECT string_agg(to_json(name)::text, ', ' ORDER BY name) INTO _unknown FROM cut_off;
    UPDATE ended SET reason = format(
        E'%s\nA step was cut off, so it is unknown whether it had its effect, and it was not undone: %s.',
        coalesce((SELECT last_error FROM jobs WHERE id = _id), 'Cancelled'), _unknown)
    WHERE id = _id AND _unknown IS NOT NULL;

    SELECT array_agg(step_row ORDER BY place), array_agg(undo ->> 'payload' ORDER BY place), json_agg(
        (undo -> 'options')::jsonb || jsonb_build_object(
            'dependencies', CASE WHEN place > 1 THEN ARRAY[1 - place] END, 'allow_failures', true,
            -- It has the job's headers too, so that a filter on those finds it even once the job is pruned.
            'headers', coalesce((_headers || _comparable(undo -> 'options' ->> 'headers'))::text, _headers::text,
                                undo -> 'options' ->> 'headers'))
        ORDER BY place)
    INTO _rows, _payloads, _jobs
    FROM (SELECT ctid AS step_row, undo, row_number() OVER (ORDER BY turn DESC) AS place FROM journal
          WHERE job_id = _id AND status = 'ok' AND undo -> 'options' IS NOT NULL) steps;
    IF _rows IS NOT NULL THEN
        -- Not through _enqueue, since no queue's policy may refuse an ending.
        _jobs := json_strip_nulls(_jobs);
        _ids := (_store_jobs(_jobs, _payloads, false)).ids;
        PERFORM _link_dependencies(_jobs, _ids, '{}', _old);
        UPDATE journal SET undo = json_build_object('id', undo_id)
        FROM unnest(_rows, _ids) AS undone (step_row, undo_id) WHERE journal.ctid = step_row;
        UPDATE job SET undo_ids = _ids WHERE id = _id;
        UPDATE job SET undo_of = _id WHERE id = ANY (_ids);
    END IF;
END $$;

-- Null if a job that has ended may go on from its journal, and otherwise why it may not.
CREATE OR REPLACE FUNCTION _why_final(_job job) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE
        WHEN _job.erased THEN 'it is being erased'
        WHEN _job.rerun_ids IS NOT NULL THEN format('it has been rerun, as job %s', _job.rerun_ids[cardinality(_job.rerun_ids)])
        WHEN _job.undo_ids IS NOT NULL THEN 'its steps have been undone, so only a rerun can do them again' END
$$;
