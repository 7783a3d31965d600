-- The one way in which jobs end, whether they completed, died, or were cancelled or purged.

-- The caller must have taken the jobs out of their state tables, and must free their lanes' slots. It must
-- also have deleted each job's row in `running` or locked its row in `job`: _ending_in_flight detects an
-- uncommitted ending by those locks.
--
-- With _may_release it may make one job ready, and returns that job's queue; see waits/chains.sql.
CREATE OR REPLACE FUNCTION _end_jobs(_endings ending[], _may_release boolean = false) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    _released text;
    _now timestamptz := clock_timestamp();
    _ids bigint[];
    _any_failed boolean;
    _any_awaited boolean;
    _any_ticket boolean;
BEGIN
    WITH recorded AS (
        INSERT INTO ended (id, ended_at, token, worker_id, started_at, status, result, reason, cause)
        SELECT id, _now, token, worker_id, started_at, status, result, reason,
               CASE WHEN status = 'dlq' THEN left(split_part(coalesce(error, reason), E'\n', 1), 200) END
        FROM unnest(_endings) RETURNING id, status
    ), tallied AS (
        INSERT INTO tally (queue, unfinished, completed, dlq, cancelled)
        SELECT queue, -count(*), count(*) FILTER (WHERE status = 'completed'),
               count(*) FILTER (WHERE status = 'dlq'), count(*) FILTER (WHERE status = 'cancelled')
        FROM unnest(_endings) GROUP BY queue
    )
    SELECT ids, any_failed, (SELECT true FROM edge WHERE job_id = ANY (ids) LIMIT 1),
           (SELECT true FROM wait WHERE job_id = ANY (ids) AND turn IS NOT NULL LIMIT 1)
    INTO _ids, _any_failed, _any_awaited, _any_ticket
    FROM (SELECT array_agg(id) AS ids, bool_or(status <> 'completed') AS any_failed FROM recorded) summed;

    IF _any_awaited AND _may_release AND cardinality(_ids) = 1 THEN
        _released := _release_follower(_ids[1]);
    END IF;
    -- A caller's older snapshot may not show an edge that is there.
    IF (_any_awaited AND _released IS NULL) OR current_setting('transaction_isolation') <> 'read committed' THEN
        INSERT INTO note (id, changed) VALUES (nextval('tick'), _ids);
    END IF;
    IF _any_ticket THEN
        PERFORM _give_up_tickets(_ids);
    END IF;
    IF _any_failed THEN
        PERFORM _follow_failures(_endings);
    END IF;
    RETURN _released;
END $$;

-- What an ending other than completion sets off: a lane's pause, a family's cancel, undos, a failure hook.
CREATE OR REPLACE FUNCTION _follow_failures(_endings ending[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _hooks json;
    _hooked bigint[];
    _parents bigint[];
    _sleepers bigint[];
    _hook_ids bigint[];
    _old bigint;
BEGIN
    PERFORM _undo_steps(id) FROM unnest(_endings) WHERE status IN ('dlq', 'cancelled') AND CASE
        WHEN (SELECT true FROM journal WHERE job_id = id AND undo IS NOT NULL LIMIT 1) THEN NOT _is_erased(id) END;
    WITH failed AS MATERIALIZED (
        SELECT ending.id, status, job.* FROM unnest(_endings) ending CROSS JOIN LATERAL (
            SELECT queue, type, lane, pause_on_dlq, on_failure, hooks_behind, sleepers, undo_ids, headers
            FROM job WHERE id = ending.id LIMIT 1
        ) job WHERE status <> 'completed'
    ), blocked AS (
        INSERT INTO blocker (queue, lane, job_id)
        SELECT queue, lane, id FROM failed WHERE status = 'dlq' AND pause_on_dlq
    ), declared AS MATERIALIZED (
        SELECT jsonb_object_agg(jsonb_build_array(queue, type)::text, _declared_hook(queue, type)) AS hooks
        FROM (SELECT DISTINCT queue, type FROM failed WHERE on_failure IS NULL) kinds
    ), judged AS (
        -- No failure hook runs for a purged job, since nothing is left to look at. Nor does one run for a job
        -- that is itself a hook, or that the same hook has enqueued, since that could loop for ever.
        SELECT id, status, undo_ids, _with_headers(hook, headers) || jsonb_build_object('hooks_behind', hooks_behind || (hook ->> 'type'))
                   || jsonb_strip_nulls(jsonb_build_object('dependencies', undo_ids, 'allow_failures', true)) AS hook,
               CASE WHEN status <> 'purged' AND hook ? 'type' AND (hook ->> 'type' = ANY (hooks_behind)) IS NOT TRUE
                         AND (on_failure IS NOT NULL OR (type = ANY (hooks_behind)) IS NOT TRUE)
                    THEN NOT _is_erased(id) END AS has_hook
        FROM failed CROSS JOIN LATERAL (
            SELECT coalesce(on_failure::jsonb, (SELECT hooks -> jsonb_build_array(queue, type)::text FROM declared)) AS hook
        ) chosen
    )
    SELECT json_agg(hook) FILTER (WHERE has_hook), array_agg(id) FILTER (WHERE has_hook),
           -- The children of a dead job go on, unless it has been undone and so will never want them.
           array_agg(id) FILTER (WHERE (status <> 'dlq' OR undo_ids IS NOT NULL) AND _has_children(id)),
           ARRAY(SELECT unnest(sleepers) FROM failed)
    INTO _hooks, _hooked, _parents, _sleepers FROM judged;
    PERFORM _add_sweeps('cancel_children', _parents);
    IF _sleepers <> '{}' THEN
        UPDATE job SET sleepers = NULL WHERE id = ANY (ARRAY(SELECT id FROM unnest(_endings))) AND sleepers IS NOT NULL;
        PERFORM _wake_sleepers(_sleepers);
    END IF;
    IF _hooks IS NOT NULL THEN
        -- Not through _enqueue, since no queue's policy may refuse an ending.
        _old := nextval('tick');
        _hook_ids := (_store_jobs(_hooks, ARRAY(SELECT format('{"job_id":%s}', unnest(_hooked))), false)).ids;
        PERFORM _link_dependencies(_hooks, _hook_ids, '{}', _old);
        UPDATE job SET hook_id = added.hook_id, past_hooks = nullif(array_remove(past_hooks || job.hook_id, NULL), '{}') FROM (
            SELECT (SELECT ctid FROM job WHERE id = pairs.id) AS job_row, hook_id
            FROM unnest(_hooked, _hook_ids) AS pairs (id, hook_id) OFFSET 0
        ) added WHERE ctid = job_row;
    END IF;
END $$;

-- For a job whose producer named no hook: the one that the latest worker of its queue declares for its type.
CREATE OR REPLACE FUNCTION _declared_hook(_queue text, _type text) RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT declared -> _type -> 'on_failure' FROM worker
            WHERE (queues IS NULL OR _queue = ANY (queues)) AND declared ? _type ORDER BY id DESC LIMIT 1);
END $$;
