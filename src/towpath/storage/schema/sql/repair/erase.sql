-- Erasing jobs, with all that came of them. A job goes only after its relatives, so the next erase finds
-- what is left of one that was cut short.

-- Whether it or one of its ancestors is being erased. Its ending then starts no undo and no hook.
CREATE OR REPLACE FUNCTION _is_erased(_id bigint) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM erasure WHERE job_id = ANY (_ancestry(_id)));
END $$;

-- All of the jobs are marked before the first is cancelled, or its ending could start another's undo.
CREATE OR REPLACE FUNCTION _mark_erased(_ids bigint[]) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO erasure SELECT id FROM job WHERE id = ANY (_ids) ORDER BY id ON CONFLICT DO NOTHING;
    RETURN true;
END $$;
CALL _entry_point('mark_erased_v1');

-- Those that an earlier erase has left, and that have stopped since.
CREATE OR REPLACE FUNCTION _left_erased() RETURNS bigint[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(SELECT job_id FROM erasure WHERE (SELECT true FROM running WHERE id = job_id) IS NULL);
END $$;
CALL _entry_point('left_erased_v1');

-- Cancels these jobs, and deletes those that have stopped and have no relatives. Replies with how many those
-- were, the jobs that are `left`, and some of the `relatives` that have to go first. None of _spared counts
-- as a relative.
CREATE OR REPLACE FUNCTION _erase(_ids bigint[], _spared bigint[]) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    _locked bigint[] := ARRAY(SELECT id FROM job WHERE id = ANY (_ids) ORDER BY id FOR UPDATE SKIP LOCKED);
    _relatives bigint[];
    _gone bigint[];
BEGIN
    PERFORM _mark_erased(_locked);
    PERFORM _cancel_jobs(ARRAY(SELECT id FROM job WHERE id = ANY (_locked) AND NOT cancel_requested AND _is_unfinished(id)));
    -- The first statement finds those that have ended, so that the second sees all that they have added.
    _gone := ARRAY(SELECT id FROM ended WHERE id = ANY (_locked));
    WITH related AS MATERIALIZED (
        SELECT job.id, relative.id AS relative_id FROM job CROSS JOIN LATERAL (
            (SELECT id FROM job child WHERE parent_id = job.id ORDER BY parent_id, id LIMIT 100000)
            UNION ALL SELECT id FROM job other WHERE other.id = ANY (job.undo_ids || job.rerun_ids || job.past_hooks || job.hook_id)
        ) relative WHERE job.id = ANY (_locked) AND relative.id <> ALL (_spared)
    )
    SELECT ARRAY(SELECT DISTINCT relative_id FROM related), ARRAY(SELECT unnest(_gone) EXCEPT SELECT id FROM related)
    INTO _relatives, _gone;

    -- A throttle's key would otherwise outlive its job.
    UPDATE dedup SET expires_at = NULL FROM job
    WHERE job.id = ANY (_gone) AND dedup_mode = 'throttle'
      AND (dedup.queue, dedup.type, key, job_id) = (job.queue, job.type, dedup_key, job.id);
    PERFORM _purge_ended(_gone);
    DELETE FROM erasure WHERE job_id = ANY (_ids) AND (SELECT true FROM job WHERE id = job_id) IS NULL;
    RETURN json_build_object(
        'done', cardinality(_gone), 'relatives', _relatives, 'left', ARRAY(SELECT id FROM job WHERE id = ANY (_ids)));
END $$;
CALL _entry_point('erase_v1');
