-- Adding jobs that others wait for, or that wait for others. A refusal undoes the whole call, and is
-- returned as a value, as _enqueue's is.

CREATE OR REPLACE FUNCTION _have_waiters(_ids bigint[]) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT true FROM edge WHERE job_id = ANY (_ids) LIMIT 1) IS NOT NULL;
END $$;

CREATE OR REPLACE FUNCTION _has_children(_id bigint) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT id FROM job WHERE parent_id = _id ORDER BY parent_id, id LIMIT 1) IS NOT NULL;
END $$;

CREATE OR REPLACE FUNCTION _kind_of(_edge_name text) RETURNS text
LANGUAGE sql IMMUTABLE AS $$ SELECT CASE _edge_name WHEN '' THEN 'after' ELSE 'join' END $$;

-- The jobs that wait for this one, directly or through others; the nearest 10,000 of them.
CREATE OR REPLACE FUNCTION _waiters_above(_id bigint) RETURNS TABLE (id bigint, by_join boolean)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    WITH RECURSIVE above AS (
        SELECT _id AS job, NULL::boolean AS joins
        UNION
        SELECT waiter_id, name <> '' FROM above CROSS JOIN LATERAL (
            SELECT waiter_id, name FROM edge WHERE job_id = above.job AND outcome = 'open' OFFSET 0
        ) waiter WHERE _is_unfinished(waiter_id)
    )
    SELECT job, joins FROM above WHERE joins IS NOT NULL LIMIT 10000;
END $$;

CREATE OR REPLACE FUNCTION _refuse_cycle(_id bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF _id IN (SELECT id FROM _waiters_above(_id)) THEN
        PERFORM _refuse('input',
            'Nothing was enqueued, as these jobs would form a cycle: through `after`, a join or a '
            'shared dedup key, one of them would wait for a job that waits for it.');
    END IF;
END $$;

-- Whether _id may be among these jobs, or among those that they wait for. After a hundred it says yes.
CREATE OR REPLACE FUNCTION _may_lead_to(_ids bigint[], _id bigint) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        WITH RECURSIVE below (job) AS (
            SELECT unnest(_ids)
            UNION
            SELECT job_id FROM below CROSS JOIN LATERAL (
                SELECT job_id FROM edge WHERE waiter_id = below.job ORDER BY name, position LIMIT 100
            ) awaited WHERE _is_unfinished(job)
        )
        SELECT count(*) = cardinality(_ids) + 100
               OR bool_or(job = _id OR EXISTS (SELECT FROM wait WHERE job_id = job AND jobs > 100)) IS TRUE
        FROM (SELECT job FROM below LIMIT cardinality(_ids) + 100) few);
END $$;

-- Gives each new job that has dependencies its wait and its edges. Ids up to _old are of jobs that
-- were there before this call.
CREATE OR REPLACE FUNCTION _link_dependencies(_jobs json, _ids bigint[], _duplicates int[], _old bigint)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _unknown bigint;
    _existing bigint[];
    _waiters bigint[];
    _rerouted bigint[];
BEGIN
    WITH dependent AS MATERIALIZED (
        SELECT _ids[ordinality] AS id, dependencies, allow_failures
        FROM ROWS FROM (json_to_recordset(_jobs) AS (dependencies bigint[], allow_failures boolean))
             WITH ORDINALITY
        WHERE dependencies IS NOT NULL AND ordinality NOT IN (SELECT unnest(_duplicates))
    ), named AS MATERIALIZED (
        SELECT dependent.id AS waiter_id, position, job_id, given,
               given > 0 OR -given IN (SELECT unnest(_duplicates)) AS is_shared,
               -- Counted at once, since it may be pruned before this commits.
               (SELECT status FROM ended WHERE id = job_id AND job_id <= _old) = 'completed' AS has_completed
        FROM dependent
        CROSS JOIN LATERAL unnest(dependencies) WITH ORDINALITY AS listed (given, position)
        CROSS JOIN LATERAL (SELECT CASE WHEN given > 0 THEN given ELSE _ids[-given] END AS job_id) resolved
    ), linked AS (
        INSERT INTO edge (waiter_id, name, position, job_id, outcome)
        SELECT waiter_id, '', position, job_id, CASE WHEN has_completed THEN 'completed' ELSE 'open' END
        FROM named
    ), waits AS (
        INSERT INTO wait (job_id, kind, name, began_at, jobs, completed, awaited, closed, allow_failures)
        SELECT id, 'after', '', clock_timestamp(), count(job_id), count(*) FILTER (WHERE has_completed),
               true, true, bool_or(allow_failures) IS TRUE
        FROM (SELECT id, allow_failures, NULL::bigint AS job_id, NULL::boolean AS has_completed FROM dependent
              UNION ALL SELECT waiter_id, NULL, job_id, has_completed FROM named) parts GROUP BY id
    )
    SELECT min(given) FILTER (WHERE given > _old OR (given > 0 AND (SELECT id FROM job WHERE id = given) IS NULL)),
           array_agg(DISTINCT job_id), array_agg(DISTINCT waiter_id) FILTER (WHERE has_completed),
           array_agg(DISTINCT waiter_id) FILTER (WHERE job_id > _old)
    INTO _unknown, _existing, _waiters, _rerouted FROM named WHERE is_shared;

    IF _unknown IS NOT NULL THEN
        PERFORM _refuse('input', format(
            'Nothing was enqueued: `after` names job %s, and there is no such job. Check the id and the '
            'database; ended jobs are pruned after a time.', _unknown));
    END IF;
    -- The client has ruled out cycles among the call's own jobs, but a dedup key can merge two of them.
    PERFORM _refuse_cycle(id) FROM unnest(_rerouted) AS id;
    IF _existing IS NOT NULL THEN
        INSERT INTO note (id, linked, waiters) VALUES (nextval('tick'), _existing, coalesce(_waiters, '{}'));
    END IF;
END $$;

-- Stores jobs that may have dependencies or a parent, and raises if they are refused.
CREATE OR REPLACE FUNCTION _store_linked(
    _jobs json, _payloads text, _dedup boolean, _dependent boolean, _parent bigint,
    OUT ids bigint[], OUT duplicates int[]
) LANGUAGE plpgsql AS $$
DECLARE
    _refusal text := _policy_refusal(_jobs);
    _old bigint := _first_id();
BEGIN
    IF _refusal IS NOT NULL THEN
        PERFORM _refuse('input', _refusal);
    END IF;
    IF _dependent AND strpos(_jobs::text, '"key":') > 0 THEN
        _jobs := _resolve_keys(_jobs::jsonb);
    END IF;
    SELECT * INTO ids, duplicates FROM _store_jobs(_jobs, _split_payloads(_payloads), _dedup, _parent);
    PERFORM _keep_for_edges(ARRAY(
        SELECT ids[place] FROM unnest(duplicates) AS place
        UNION SELECT unnest(dependencies) FROM json_to_recordset(_jobs) AS (dependencies bigint[]) WHERE _dependent));
    IF _dependent THEN
        PERFORM _link_dependencies(_jobs, ids, duplicates, _old);
    END IF;
END $$;

CREATE OR REPLACE FUNCTION _enqueue_after(_jobs json, _payloads text, _dedup boolean) RETURNS json
LANGUAGE plpgsql AS $$
BEGIN
    RETURN to_json(_store_linked(_jobs, _payloads, _dedup, true, NULL));
EXCEPTION WHEN SQLSTATE 'TP001' THEN
    RETURN json_build_object('refusal', SQLERRM);
END $$;
CALL _entry_point('enqueue_after_v1', '_payloads');

-- A job keeps its slot in a strict lane while it waits, so enough such jobs would leave no slot for
-- the very jobs that they wait for.
CREATE OR REPLACE FUNCTION _refuse_held_lanes(_parent bigint, _children bigint[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _holder record;
    -- Many jobs may come after the parent, so they are looked at only if a child's lane has a job in a join.
    _looks_above boolean := EXISTS (
        SELECT FROM (SELECT DISTINCT queue, lane FROM job WHERE id = ANY (_children) AND lane IS NOT NULL) lanes
        CROSS JOIN LATERAL (
            SELECT id FROM (SELECT id FROM scheduled WHERE (queue, lane) = (lanes.queue, lanes.lane) ORDER BY id OFFSET 0) put_off
            UNION ALL SELECT id FROM ready WHERE (queue, lane) = (lanes.queue, lanes.lane)
            UNION ALL SELECT id FROM running WHERE (queue, lane) = (lanes.queue, lanes.lane)
        ) peer WHERE id <> _parent AND EXISTS (SELECT FROM wait WHERE job_id = peer.id AND kind = 'join'));
BEGIN
    FOR _holder IN
        SELECT DISTINCT ON (queue, lane) above.id, queue, lane
        FROM (SELECT _parent AS id UNION ALL SELECT id FROM _waiters_above(_parent) WHERE _looks_above AND by_join) above
        CROSS JOIN LATERAL (SELECT queue, lane FROM job WHERE id = above.id AND strict LIMIT 1) holder
    LOOP
        IF EXISTS (
            SELECT FROM unnest(_children) AS child
            WHERE (SELECT (queue, lane) = (_holder.queue, _holder.lane) FROM job WHERE id = child)
              AND _is_unfinished(child)
        ) THEN
            PERFORM _refuse('input', format(
                'Nothing was enqueued: a child is in lane %L, where job %s keeps its slot while it waits '
                'for that child. Give the child another lane, or that job strict=False.',
                _holder.lane, _holder.id));
        END IF;
    END LOOP;
END $$;

-- Makes jobs that were just stored, or that they were duplicates of, part of the join _name of a job
-- whose run is fenced. With _closes they are the last. It raises no_data_found if the join is closed.
CREATE OR REPLACE FUNCTION _link_children(
    _id bigint, _name text, _closes boolean, _ids bigint[], _duplicates int[], _dedup boolean, _dependent boolean
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _before int;
BEGIN
    PERFORM _lock_job(_id);
    INSERT INTO wait AS old (job_id, kind, name, began_at, jobs, closed)
    VALUES (_id, 'join', _name, clock_timestamp(), cardinality(_ids), _closes)
    ON CONFLICT (job_id, kind, name) DO UPDATE SET jobs = old.jobs + excluded.jobs, closed = excluded.closed
    WHERE NOT old.closed RETURNING jobs - cardinality(_ids) INTO STRICT _before;
    INSERT INTO edge (waiter_id, name, position, job_id)
    SELECT _id, _name, _before + ordinality, unnest FROM unnest(_ids) WITH ORDINALITY;

    IF _duplicates <> '{}' THEN
        INSERT INTO note (id, linked)
        VALUES (nextval('tick'), ARRAY(SELECT DISTINCT _ids[place] FROM unnest(_duplicates) AS place));
    END IF;
    IF _duplicates <> '{}' OR _dependent THEN
        -- One at a time, or two joins could each add half of a cycle, unseen by the other.
        PERFORM pg_advisory_xact_lock(_lock_key('cycles', ''));
        PERFORM _refuse_cycle(_id) WHERE _may_lead_to(_ids, _id);
    END IF;
    PERFORM _refuse_held_lanes(_id, _ids);
    IF _dedup AND EXISTS (
        SELECT FROM unnest(_ids) AS child
        WHERE CASE WHEN (SELECT dedup_mode FROM job WHERE id = child) <> 'debounce' OR _follows(child) IS NULL THEN false ELSE
            _follows(child) IN (SELECT _id UNION ALL SELECT id FROM _waiters_above(_id)) END
    ) THEN
        PERFORM _refuse('input',
            'Nothing was enqueued: a child has the debounce key of a job that waits for it, and two '
            'jobs of one key never run at once. Give the child another key.');
    END IF;
END $$;

-- Enqueues children of a running job, for its join _name. The reply has no ids if that join was closed
-- already, and nothing is then stored.
CREATE OR REPLACE FUNCTION _add_children(
    _id bigint, _token bigint, _worker bigint, _name text, _jobs json, _payloads text, _dedup boolean,
    _dependent boolean, _closes boolean = true
) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    _added record;
BEGIN
    -- Before any lock is taken, since a dedup key can make it wait.
    _added := _store_linked(_jobs, _payloads, _dedup, _dependent, _id);
    PERFORM _fence(_id, _token, _worker);
    PERFORM _link_children(_id, _name, _closes, _added.ids, _added.duplicates, _dedup, _dependent);
    RETURN to_json(_added);
EXCEPTION
    WHEN SQLSTATE 'TP001' THEN RETURN json_build_object('refusal', SQLERRM);
    WHEN no_data_found THEN RETURN '{}';
END $$;
CALL _entry_point('add_children_v1', '_payloads');
