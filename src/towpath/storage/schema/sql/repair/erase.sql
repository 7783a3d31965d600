-- Erasing jobs, with all that came of them. A job goes only after its relatives, so an erase that is cut
-- short finds the rest again by the same filter.

-- Whether it or one of its ancestors is being erased. Its ending then starts no undo and no hook.
CREATE OR REPLACE FUNCTION _is_erased(_id bigint) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
DECLARE
    _erased boolean;
BEGIN
    WHILE _id IS NOT NULL AND _erased IS NULL LOOP
        SELECT parent_id, erased INTO _id, _erased FROM job WHERE id = _id;
    END LOOP;
    RETURN _erased IS TRUE;
END $$;

-- Cancels these jobs, and deletes those that have stopped and have no relatives. Replies with how many those
-- were, the jobs that are `left`, and some of the `relatives` that have to go first.
CREATE OR REPLACE FUNCTION _erase(_ids bigint[]) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    _locked bigint[] := ARRAY(SELECT id FROM job WHERE id = ANY (_ids) ORDER BY id FOR UPDATE SKIP LOCKED);
    _relatives bigint[];
    _gone bigint[];
BEGIN
    UPDATE job SET erased = true WHERE id = ANY (_locked) AND erased IS NULL;
    PERFORM _cancel_jobs(ARRAY(SELECT id FROM job WHERE id = ANY (_locked) AND NOT cancel_requested AND _is_unfinished(id)));
    -- The first statement finds those that have ended, so that the second sees all that they have added.
    _gone := ARRAY(SELECT id FROM ended WHERE id = ANY (_locked));
    WITH related AS MATERIALIZED (
        SELECT job.id, relative.id AS relative_id FROM job CROSS JOIN LATERAL (
            (SELECT id FROM job child WHERE parent_id = job.id ORDER BY parent_id, id LIMIT 100000)
            UNION ALL SELECT id FROM job other WHERE other.id = ANY (job.undo_ids || job.rerun_ids || job.hook_id)
        ) relative WHERE job.id = ANY (_locked)
    )
    SELECT ARRAY(SELECT DISTINCT relative_id FROM related), ARRAY(SELECT unnest(_gone) EXCEPT SELECT id FROM related)
    INTO _relatives, _gone;

    -- A throttle's key would otherwise outlive its job.
    UPDATE dedup SET expires_at = NULL FROM job
    WHERE job.id = ANY (_gone) AND dedup_mode = 'throttle'
      AND (dedup.queue, dedup.type, key, job_id) = (job.queue, job.type, dedup_key, job.id);
    PERFORM _purge_ended(_gone);
    RETURN json_build_object(
        'done', cardinality(_gone), 'relatives', _relatives, 'left', ARRAY(SELECT id FROM job WHERE id = ANY (_ids)));
END $$;
CALL _entry_point('erase_v1');
