-- The doctor's signs of work that will not go on by itself. Like the others, they come from samples.

-- Lanes that a dead job pauses while other jobs wait in them.
CREATE OR REPLACE FUNCTION _paused_lanes() RETURNS json[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT to_json(b) FROM (
            SELECT DISTINCT ON (queue, lane) * FROM (SELECT * FROM blocker ORDER BY queue, lane, job_id LIMIT 2000) few
            ORDER BY queue, lane, job_id
        ) b
        WHERE (SELECT true FROM waiting WHERE queue = b.queue AND lane = b.lane ORDER BY position LIMIT 1)
           OR (SELECT true FROM scheduled WHERE queue = b.queue AND lane = b.lane ORDER BY id LIMIT 1)
        LIMIT 20);
END $$;

-- The jobs that hold every slot of the lane that this job needs, if all of them are parked with no timeout.
CREATE OR REPLACE FUNCTION _parked_holders(_queue text, _lane text) RETURNS bigint[] LANGUAGE plpgsql STABLE AS $$
DECLARE
    _ids bigint[] := ARRAY(
        SELECT id FROM (SELECT * FROM scheduled WHERE queue = _queue AND lane = _lane ORDER BY id LIMIT 200) first
        WHERE position IS NOT NULL AND awaiting AND due_at = _never());
BEGIN
    RETURN CASE WHEN cardinality(_ids) >= (SELECT coalesce(cap, 1) FROM _lane_settings(_queue, _lane)) THEN _ids END;
END $$;

-- A path from the last job of _path, through what each job waits for, back to a job of the path. A parked
-- job is stuck if any job that it waits for is. One in a lane's line is stuck if all the holders are.
CREATE OR REPLACE FUNCTION _find_cycle(_path bigint[], INOUT budget int, OUT cycle bigint[])
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _id bigint := _path[cardinality(_path)];
    _needs_all boolean := NOT EXISTS (SELECT FROM waiting WHERE id = _id);
    _next bigint;
    _found record;
BEGIN
    FOREACH _next IN ARRAY coalesce(CASE
        WHEN NOT _needs_all THEN (SELECT _parked_holders(queue, lane) FROM waiting WHERE id = _id)
        WHEN (SELECT awaiting AND due_at = _never() FROM scheduled WHERE id = _id) THEN ARRAY(
            SELECT link.job_id FROM wait CROSS JOIN LATERAL (
                SELECT job_id, outcome FROM edge WHERE waiter_id = _id AND name = wait.name ORDER BY position DESC LIMIT 50
            ) link WHERE wait.job_id = _id AND awaited AND kind IN ('join', 'after') AND outcome = 'open' LIMIT 50)
    END, '{}') LOOP
        budget := budget - 1;
        IF budget < 0 OR cardinality(_path) > 20 THEN
            cycle := NULL;
            RETURN;
        ELSIF _next = ANY (_path) THEN
            cycle := _path[array_position(_path, _next):];
        ELSE
            _found := _find_cycle(_path || _next, budget);
            budget := _found.budget;
            cycle := _found.cycle;
        END IF;
        EXIT WHEN (cycle IS NOT NULL) = _needs_all;
    END LOOP;
END $$;

-- Enqueueing refuses the cycles that it can see. What is left are those through the slots of strict lanes,
-- so the search starts from the holders of lanes that have a line.
CREATE OR REPLACE FUNCTION _deadlock(_queues text[]) RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    _lane record;
    _found record;
    _budget int := 3000;
BEGIN
    FOR _lane IN
        SELECT queue, lane, (SELECT id FROM waiting WHERE queue = q.queue AND lane = l.lane ORDER BY position LIMIT 1) AS head
        FROM unnest(_queues) AS q (queue), unnest(_sample_lanes(queue, 200 / cardinality(_queues))) AS l (lane)
    LOOP
        CONTINUE WHEN _lane.head IS NULL;
        _found := _find_cycle(ARRAY[_lane.head], least(_budget, 1000));
        IF _found.cycle IS NOT NULL THEN
            RETURN json_build_object('jobs', _found.cycle, 'queue', _lane.queue, 'lane', _lane.lane);
        END IF;
        _budget := _budget - (least(_budget, 1000) - _found.budget);
        EXIT WHEN _budget <= 0;
    END LOOP;
    RETURN NULL;
END $$;

CREATE OR REPLACE FUNCTION _old_event_waits() RETURNS json[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT json_build_object('job_id', job_id, 'name', name, 'seconds', _seconds_in(clock_timestamp() - began_at))
        FROM (SELECT * FROM wait WHERE awaited ORDER BY job_id LIMIT 2000) oldest
        WHERE kind = 'event' AND due_at IS NULL AND began_at < clock_timestamp() - interval '7 days'
          AND (SELECT awaiting FROM scheduled WHERE id = job_id)
        LIMIT 4);
END $$;

-- The quotas in which the first waiter of a lane has been in line for ten minutes.
CREATE OR REPLACE FUNCTION _slow_quotas(_old float8) RETURNS json[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT _describe_quota(name, 1000) FROM (
            SELECT DISTINCT name FROM (SELECT name, line_share AS whole FROM line_share WHERE kind = 'quota' ORDER BY name LIMIT 500) shares
            WHERE ((_next_ticket(whole)).ticket).began_at < clock_timestamp() - _seconds(_old)
            LIMIT 3
        ) slow);
END $$;

-- What holds work up just now, though it may be no mistake: the first few lanes that an operator has paused, and
-- the quotas whose lines are over _old seconds long, or have jobs that an override has set aside.
CREATE OR REPLACE FUNCTION _holdups(_queue text, _old float8) RETURNS json LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN json_build_object(
        'paused_lanes', ARRAY(
            SELECT _describe_lane(queue, key, _running_in(queue, key), 0) FROM (
                SELECT queue, key FROM lane WHERE paused AND queue = coalesce(_queue, queue) ORDER BY queue, key LIMIT 11) few),
        'quotas', _slow_quotas(_old) || ARRAY(
            SELECT _describe_quota(quota, 1000)
            FROM (SELECT DISTINCT quota FROM quota_limit WHERE override_limit IS NOT NULL) overridden
            WHERE (SELECT true FROM wait WHERE (kind, name, priority, queue, lane, turn) = ('quota', quota, 0, '', '', 'aside')
                   LIMIT 1)
            LIMIT 3));
END $$;
CALL _entry_point('holdups_v1');
