-- How many jobs of a queue one more worker could start now, as far as 1,000. An autoscaler goes by it, so it
-- must be right with no worker running, when nothing has moved the queue along.
CREATE OR REPLACE FUNCTION _runnable(_queue text) RETURNS bigint
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT AS $$
DECLARE
    _most constant int := 1000;
    _now timestamptz := clock_timestamp();
    _settings queue;
    _room bigint;
    _found bigint;
    _lane record;
    _limits record;
    _state lane_state;
BEGIN
    SELECT * INTO _settings FROM queue WHERE name = _queue;
    _room := (_room_under(_settings, NULL, _most)).room;
    _found := (SELECT count(*) FROM (SELECT FROM ready WHERE queue = _queue ORDER BY rank, turn LIMIT _room) few);
    IF _found >= _room THEN
        RETURN _room;
    END IF;

    FOR _lane IN
        WITH RECURSIVE enqueued_in (lane) AS (
            SELECT '' COLLATE "C"
            UNION ALL
            SELECT (SELECT lane FROM signal WHERE queue = _queue AND set_by IS NOT NULL AND lane > enqueued_in.lane
                    ORDER BY lane LIMIT 1)
            FROM enqueued_in WHERE lane IS NOT NULL
        ), noted AS MATERIALIZED (
            SELECT * FROM note ORDER BY id LIMIT _most
        ), woken AS (
            SELECT id FROM (SELECT unnest(waiters) AS id FROM noted LIMIT _most) waiter
            WHERE (SELECT true FROM wait WHERE job_id = id AND awaited AND _has_come(wait) LIMIT 1)
            UNION
            SELECT waiter_id FROM (
                SELECT waiter_id, name FROM (SELECT DISTINCT unnest(changed || linked) AS id FROM noted) changed
                CROSS JOIN LATERAL (
                    SELECT waiter_id, name FROM edge WHERE job_id = changed.id AND outcome = 'open' ORDER BY waiter_id LIMIT _most
                ) link WHERE NOT _is_unfinished(id) LIMIT _most
            ) ended GROUP BY waiter_id, name
            HAVING count(*) >= (SELECT jobs - completed - dlq - cancelled FROM wait
                                WHERE (job_id, kind, name) = (waiter_id, _kind_of(ended.name), ended.name))
            UNION
            -- The job whose turn has come in a line.
            SELECT ((_next_ticket(whole)).ticket).job_id
            FROM (SELECT * FROM alarm WHERE ring_at <= _now ORDER BY ring_at LIMIT 20) due CROSS JOIN LATERAL (
                SELECT line_share AS whole FROM line_share
                WHERE (kind, name) = (due.kind, due.name) AND queue = _queue AND floors <> '{}' AND due.job_id IS NULL
                  AND (CASE WHEN due.lane IS NULL THEN arrival IS NOT NULL ELSE alarm_id = due.id END) LIMIT 1
            ) share
        ), due AS (
            (SELECT id, lane, position FROM scheduled WHERE queue = _queue AND due_at <= _now ORDER BY due_at LIMIT _most)
            UNION
            (SELECT id, lane, position FROM scheduled WHERE queue = _queue AND unhandled IS NOT NULL ORDER BY unhandled LIMIT _most)
            UNION
            SELECT id, lane, position FROM scheduled WHERE id = ANY (ARRAY(TABLE woken)) AND queue = _queue AND awaiting
        )
        -- The slots that are about to be free, and the jobs that are about to get in line.
        SELECT lane, sum(freed) AS freed, sum(jobs) AS jobs FROM (
            SELECT lane, (position IS NOT NULL)::int AS freed, 1 AS jobs FROM due
            UNION ALL (SELECT lane, freed, 0 FROM signal WHERE queue = _queue ORDER BY id LIMIT _most)
            UNION ALL (SELECT lane, 0, 0 FROM enqueued_in WHERE lane <> '' LIMIT _most)
            UNION ALL (SELECT key, 0, 0 FROM lane_state WHERE queue = _queue AND wake_at <= _now ORDER BY wake_at LIMIT _most)
        ) parts GROUP BY lane
    LOOP
        IF _lane.lane IS NULL THEN
            _found := _found + _lane.jobs;
        ELSE
            _limits := _lane_settings(_queue, _lane.lane);
            CONTINUE WHEN _limits.paused;
            SELECT * INTO _state FROM lane_state WHERE queue = _queue AND key = _lane.lane ORDER BY version DESC LIMIT 1;
            _limits.cap := greatest(least(_limits.cap - coalesce(_state.held, 0) + _lane.freed, _room), 0);
            _found := _found + least(
                _limits.cap,
                CASE WHEN _limits.rate_limit IS NOT NULL
                     THEN (_rate_room(_queue, _lane.lane, _limits(NULL, _limits.rate_limit, _limits.rate_per))).room END,
                _lane.jobs + (SELECT count(*) FROM waiting WHERE due_at <= _now AND ctid = ANY (
                    (SELECT heads FROM _first_in_line(_queue, _lane.lane, coalesce(_state.floor, 0), _limits.cap))::tid[])));
        END IF;
        EXIT WHEN _found >= _room;
    END LOOP;
    RETURN least(_found, _room);
END $$;
