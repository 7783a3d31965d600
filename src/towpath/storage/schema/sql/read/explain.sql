-- The facts that say why a job is not running; diagnosis/explain.py words them. The functions are
-- STABLE, so all is read in one snapshot, and every count stops at _most.

-- Null unless the rate lets no more jobs start just now.
CREATE OR REPLACE FUNCTION _spent_rate(_queue text, _lane text, _limit int, _per float8) RETURNS json
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE WHEN _limit IS NOT NULL THEN (
        SELECT json_build_object(
            'limit', _limit, 'per', _per, 'next_in', _seconds_in(wake_at - clock_timestamp()))
        FROM _rate_room(_queue, _lane, _limits(NULL, _limit, _per)) WHERE room = 0) END;
END $$;

CREATE OR REPLACE FUNCTION _lane_facts(_id bigint, _queue text, _key text, _most int) RETURNS json
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _position bigint := (SELECT position FROM waiting WHERE id = _id);
BEGIN
    RETURN (
        WITH holders AS (
            SELECT id, NULL::timestamptz AS due_at, 'running' AS state FROM running
            WHERE queue = _queue AND lane = _key
            UNION ALL
            (SELECT id, NULL, 'ready' FROM ready WHERE queue = _queue AND lane = _key
             ORDER BY position LIMIT _most)
            UNION ALL
            SELECT id, due_at, 'scheduled' FROM (
                SELECT * FROM scheduled WHERE queue = _queue AND lane = _key ORDER BY id LIMIT _most
            ) put_off WHERE position IS NOT NULL
        ), ahead AS (
            SELECT id FROM waiting WHERE queue = _queue AND lane = _key AND position < _position
            ORDER BY position LIMIT _most
        )
        SELECT json_build_object(
            'key', _key, 'cap', coalesce(s.cap, 1), 'paused', s.paused, 'paused_by', s.paused_by,
            'spent_rate', _spent_rate(_queue, _key, s.rate_limit, s.rate_per),
            'held', (SELECT count(*) FROM holders), 'ahead', (SELECT count(*) FROM ahead),
            'first_in_line', (SELECT id FROM ahead LIMIT 1),
            'holders', ARRAY(
                SELECT json_build_object(
                    'id', id, 'state', state, 'due_in', _seconds_in(due_at - clock_timestamp()),
                    'waiting_for', (SELECT waiting_for FROM jobs WHERE jobs.id = named.id),
                    'retrying', (SELECT retrying FROM job WHERE job.id = named.id))
                FROM (SELECT * FROM holders ORDER BY id LIMIT 3) named))
        FROM _lane_settings(_queue, _key) s);
END $$;

CREATE OR REPLACE FUNCTION _queue_facts(_queue text, _type text) RETURNS json
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        WITH serving AS (
            SELECT id, concurrency, _type = ANY (types) AS able FROM _online_worker
            WHERE queues IS NULL OR _queue = ANY (queues)
        )
        SELECT json_build_object(
            'name', _queue, 'paused', q.paused IS TRUE, 'cap', (_queue_limits(q)).cap,
            'spent_rate', _spent_rate(_queue, '', q.rate_limit, q.rate_per),
            'running', (SELECT count(*) FROM running WHERE queue = _queue),
            'workers', (SELECT count(*) FROM serving),
            'slots', (SELECT coalesce(sum(concurrency), 0) FROM serving WHERE able),
            'busy_slots', (SELECT count(*) FROM running
                           WHERE worker_id = ANY (ARRAY(SELECT id FROM serving WHERE able))))
        FROM (SELECT) one LEFT JOIN queue q ON q.name = _queue);
END $$;

-- The first few things that a job waits for.
CREATE OR REPLACE FUNCTION _wait_facts(_id bigint, _most int) RETURNS json[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT json_build_object(
            'kind', kind, 'name', name, 'due_in', _seconds_in(due_at - clock_timestamp()), 'jobs', jobs,
            'left', jobs - completed - dlq - cancelled, 'has_come', _has_come(own),
            'such_as', CASE WHEN kind IN ('join', 'after') THEN (
                SELECT job_id FROM (
                    SELECT job_id, outcome FROM edge WHERE waiter_id = _id AND edge.name = own.name
                    ORDER BY position DESC LIMIT _most
                ) latest WHERE outcome = 'open' LIMIT 1) END,
            'ahead', CASE WHEN kind IN ('quota', 'lease') THEN _ahead_of(own, _most) ELSE 0 END,
            'is_too_large', turn IS NOT DISTINCT FROM 'aside',
            'quota', CASE WHEN kind = 'quota' THEN _describe_quota(name, 0) END)
        FROM wait own WHERE job_id = _id AND awaited LIMIT 3);
END $$;

CREATE OR REPLACE FUNCTION _explain(_id bigint, _most int) RETURNS json
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _facts json;
BEGIN
    SELECT json_build_object(
        'id', _id, 'type', j.type, 'status', shown.status, 'state', p.state,
        'due_in', _seconds_in(shown.due_at - clock_timestamp()),
        'deferred', j.deferrals > 0, 'debouncing', j.debouncing,
        'unhandled', (SELECT unhandled FROM scheduled WHERE id = _id) IS NOT NULL,
        'follows', CASE WHEN p.status IS NULL THEN coalesce(
            _must_follow(_id, j.follows, j.strict), CASE WHEN j.dedup_mode = 'debounce' THEN _follows(_id) END) END,
        'is_held', j.held_since IS NOT NULL,
        'worker_id', p.worker_id, 'cancel_requested', j.cancel_requested,
        'expired', (SELECT expired FROM _run_lease WHERE id = _id) IS TRUE,
        'cause', (SELECT cause FROM ended WHERE id = _id), 'reason', (SELECT reason FROM ended WHERE id = _id),
        'expires_in', CASE WHEN j.runs = 0 THEN _seconds_in(j.expires_at - clock_timestamp()) END,
        'stays', (SELECT stays FROM wait WHERE job_id = _id AND awaited AND token = p.token AND stays IS NOT NULL LIMIT 1),
        'waits', CASE WHEN p.state = 'running' OR (SELECT awaiting FROM scheduled WHERE id = _id)
                      THEN _wait_facts(_id, _most) ELSE '{}' END,
        'queue', _queue_facts(j.queue, j.type),
        'lane', CASE WHEN j.lane IS NOT NULL AND p.status IS NULL
                     THEN _lane_facts(_id, j.queue, j.lane, _most) END)
    INTO _facts
    FROM job j, (SELECT * FROM _place WHERE id = _id LIMIT 1) p,
         (SELECT status, due_at FROM jobs WHERE id = _id LIMIT 1) shown
    WHERE j.id = _id;
    IF NOT FOUND THEN
        PERFORM _refuse_unknown(_id);
    END IF;
    RETURN _facts;
END $$;
CALL _entry_point('explain_v1');
