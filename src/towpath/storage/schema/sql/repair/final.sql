-- Which ended jobs may not run again. What has been undone or rerun in one part of a family must not go on in
-- another, or an order could ship after its refund, or ship twice.

-- A job, its parent, and so on to the top.
CREATE OR REPLACE FUNCTION _ancestry(_id bigint) RETURNS bigint[] LANGUAGE plpgsql STABLE AS $$
DECLARE
    _ids bigint[] := '{}';
BEGIN
    WHILE _id IS NOT NULL LOOP
        _ids := _ids || _id;
        _id := (SELECT parent_id FROM job WHERE id = _id);
    END LOOP;
    RETURN _ids;
END $$;

-- Keeps a job's ancestors from being undone or rerun, so that the answers below hold until the commit.
CREATE OR REPLACE FUNCTION _lock_ancestors(_job job) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM job WHERE id = ANY (_ancestry(_job.parent_id)) ORDER BY id FOR SHARE;
END $$;

-- Why the work of _job is not to go on, as the end of a sentence, or null. _child is the child that asks, if one does.
CREATE OR REPLACE FUNCTION _why_stopped(_job job, _child bigint) RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE
        WHEN EXISTS (SELECT FROM erasure WHERE job_id = _job.id) THEN 'is being erased'
        WHEN _job.rerun_ids IS NOT NULL THEN 'has been rerun, as job ' || _job.rerun_ids[cardinality(_job.rerun_ids)]
        WHEN _job.undo_ids IS NOT NULL
        THEN format('has had its steps undone, so only a rerun of job %s can do them again', _job.id)
        ELSE (
            SELECT format('needs job %s, whose work has been undone, so only a rerun of job %s can do that again', child_id, _job.id)
            FROM undone_below CROSS JOIN LATERAL (
                SELECT name, outcome FROM edge
                WHERE (job_id, waiter_id) = (child_id, _job.id) AND outcome <> 'completed' OFFSET 0
            ) link
            WHERE undone_below.job_id = _job.id AND (
                (NOT _is_unfinished(_job.id) AND name IN (SELECT name FROM _fatal_waits(_job.id)))
                -- The join that _child is part of has failed, whatever the handler makes of that.
                OR (child_id <> _child
                    AND (link.outcome <> 'open' OR (SELECT status FROM ended WHERE id = child_id) <> 'completed')
                    AND EXISTS (SELECT FROM edge WHERE (job_id, waiter_id, name) = (_child, _job.id, link.name))
                    AND (SELECT NOT allow_failures FROM wait WHERE (job_id, kind, name) = (_job.id, 'join', link.name))))
            LIMIT 1) END;
END $$;

-- Why a job's ancestors forbid it to run again, or null.
CREATE OR REPLACE FUNCTION _why_barred(_job job) RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    _child bigint;
    _reason text := _job.barred;
BEGIN
    WHILE _reason IS NULL AND _job.parent_id IS NOT NULL LOOP
        _child := _job.id;
        SELECT * INTO _job FROM job WHERE id = _job.parent_id;
        _reason := coalesce(format('its ancestor, job %s, ', _job.id) || _why_stopped(_job, _child), _job.barred);
    END LOOP;
    RETURN _reason;
END $$;

-- Null if a job that has ended may go on from its journal, and otherwise why it may not.
CREATE OR REPLACE FUNCTION _why_final(_job job) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT coalesce(_why_barred(_job), 'it ' || _why_stopped(_job, NULL))
$$;

-- Before jobs are deleted, what they forbid is noted on the children that outlive them.
CREATE OR REPLACE FUNCTION _hand_down_bars(_ids bigint[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _parent job;
BEGIN
    FOR _parent IN
        SELECT * FROM job WHERE id = ANY (_ids) AND CASE
            WHEN (SELECT true FROM job child WHERE parent_id = job.id ORDER BY parent_id, id LIMIT 1)
            THEN _why_final(job) IS NOT NULL OR EXISTS (SELECT FROM undone_below WHERE job_id = job.id) END
    LOOP
        UPDATE job SET barred = _why_barred(job) WHERE parent_id = _parent.id AND CASE
            WHEN (SELECT status FROM ended WHERE id = job.id) IS DISTINCT FROM 'completed' OR _has_children(id)
            THEN _why_barred(job) IS NOT NULL END;
    END LOOP;
END $$;
