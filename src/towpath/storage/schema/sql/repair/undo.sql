-- Undoing the steps of a job that has ended without completing. An undo is an ordinary job, which the run
-- described when it stored the step.

-- An undo or a hook has its job's headers too, so that a filter on those finds it even once that job is pruned.
CREATE OR REPLACE FUNCTION _with_headers(_new jsonb, _headers json) RETURNS jsonb LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN CASE WHEN _headers IS NULL THEN _new ELSE _new || jsonb_build_object('headers', CASE
        WHEN _new ? 'headers' THEN (_comparable(_headers::text) || _comparable(_new ->> 'headers'))::text
        ELSE _headers::text END) END;
END $$;

-- An undo would wait for ever in a lane that its own job or a relative pauses, since that cannot be replayed.
CREATE OR REPLACE FUNCTION _is_paused_by_family(_job job, _queue text, _lane text) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (_job.pause_on_dlq AND (_job.queue, _job.lane) = (_queue, _lane)
            AND (SELECT status FROM ended WHERE id = _job.id) = 'dlq')
        OR EXISTS (SELECT FROM blocker WHERE (queue, lane) = (_queue, _lane) AND _ancestry(job_id) && _ancestry(_job.id));
END $$;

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
    _job job;
BEGIN
    SELECT * INTO _job FROM job WHERE id = _id;
    WITH cut_off AS (
        -- A failure that the handler has acted on must stay one.
        UPDATE journal SET status = CASE WHEN turn IS NULL THEN 'unknown' ELSE status END,
                           value = CASE WHEN turn IS NOT NULL THEN value END
        WHERE job_id = _id AND undo IS NOT NULL AND (status IN ('open', 'unknown') OR undo -> 'was_cut_off' IS NOT NULL)
        RETURNING name
    )
    SELECT string_agg(to_json(name)::text, ', ' ORDER BY name) INTO _unknown FROM cut_off;
    UPDATE ended SET reason = format(
        E'%s\nA step was cut off, so it is unknown whether it had its effect, and it was not undone: %s.',
        coalesce((SELECT last_error FROM jobs WHERE id = _id), 'Cancelled'), _unknown)
    WHERE id = _id AND _unknown IS NOT NULL;

    SELECT array_agg(step_row ORDER BY place), array_agg(undo ->> 'payload' ORDER BY place), json_agg(
        -- An undo that dies must hold up no other, so none pauses its lane.
        _with_headers((undo -> 'options')::jsonb, _job.headers) - 'pause_on_dlq' - CASE
            WHEN _is_paused_by_family(_job, coalesce(undo -> 'options' ->> 'queue', 'default'), undo -> 'options' ->> 'lane')
            THEN '{lane, cap, strict, rate_limit, rate_per}' ELSE '{}'::text[] END
        || jsonb_build_object('dependencies', CASE WHEN place > 1 THEN ARRAY[1 - place] END, 'allow_failures', true)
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
        INSERT INTO undone_below (job_id, child_id)
        SELECT job_id, child_id FROM _ancestry(_id) AS ids, unnest(ids[2:], ids) AS above (job_id, child_id)
        WHERE job_id IS NOT NULL;
    END IF;
END $$;

-- Cancels the descendants of the jobs that have been undone since `tick` stood at _floor, as far as one batch goes.
-- Left to the sweeps that follow, one that is ready could start beside the refund.
CREATE OR REPLACE FUNCTION _stop_descendants(_floor bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF (SELECT id FROM sweep WHERE id > _floor ORDER BY id LIMIT 1) IS NOT NULL THEN
        PERFORM _follow_up(_floor => _floor);
    END IF;
END $$;
