-- Adding jobs. This runs in callers' transactions, so it takes no lock that a worker waits for.

CREATE OR REPLACE FUNCTION _policy_refusal(_jobs json) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM queue WHERE require_ordering) THEN
        RETURN NULL;
    END IF;
    RETURN (
        SELECT format(
            'Queue %L requires an ordering whose key starts with a domain, as in '
            'Ordering("email:acme"), but a %L job has %s.',
            queue, type, coalesce('the key ' || quote_literal(lane), 'no ordering'))
        FROM (SELECT coalesce(queue, 'default') AS queue, type, lane
              FROM json_to_recordset(_jobs) AS (queue text, type text, lane text)) new
        WHERE coalesce(lane, '') !~ '^[^:]+:.'
          AND (SELECT require_ordering FROM queue WHERE name = new.queue)
        LIMIT 1);
END $$;

-- Payloads travel as one string, divided by a control character that JSON never holds unescaped.
CREATE OR REPLACE FUNCTION _split_payloads(_joined text) RETURNS text[]
LANGUAGE sql IMMUTABLE AS $$ SELECT string_to_array(_joined, chr(30)) $$;

-- _jobs is an array of new_job, and _payloads has the JSON text for each.
-- Returns the ids in input order, and the (1-based) places of duplicates.
CREATE OR REPLACE FUNCTION _store_jobs(
    _jobs json, _payloads text[], _dedup boolean, _parent bigint = NULL, OUT ids bigint[],
    OUT duplicates int[]
) LANGUAGE plpgsql AS $$
DECLARE
    _notes jsonb;  -- by place: what deduplication decided
    _now timestamptz;
    _queue text;
BEGIN
    ids := ARRAY(SELECT CASE place WHEN 1 THEN _first_id() ELSE nextval('tick') END
                 FROM generate_series(1, cardinality(_payloads)) AS place);
    duplicates := '{}';
    IF _dedup THEN
        SELECT * INTO ids, duplicates, _notes FROM _deduplicate(_jobs, _payloads, ids);
    END IF;
    _now := clock_timestamp();  -- now() is as old as the caller's transaction

    WITH added AS (
        INSERT INTO job (
            id, enqueued_at, scheduled_for, priority, max_attempts, queue, type, payload, headers,
            lane, cap, strict, pause_on_dlq, rate_limit, rate_per, timeout, lease_duration,
            dedup_key, dedup_mode, debouncing, parent_id, dependent, on_failure, expires_at, follows,
            hooks_behind, schedule, on_crash)
        SELECT ids[place], _now,
               greatest(coalesce(run_at, _now + _seconds(coalesce(delay, 0))),
                        CASE WHEN dedup_mode = 'debounce' THEN _now + _seconds(dedup_window) END),
               coalesce(priority, 0), max_attempts, coalesce(queue, 'default'), type,
               coalesce(note ->> 'payload', payload)::json, headers::json,
               lane, CASE WHEN lane IS NOT NULL THEN coalesce(cap, 1) END,
               CASE WHEN lane IS NOT NULL THEN coalesce(strict, true) END,
               pause_on_dlq, rate_limit, rate_per, timeout, lease_duration, dedup_key, dedup_mode,
               dedup_mode IS NOT DISTINCT FROM 'debounce',
               _parent, CASE WHEN dependencies IS NOT NULL THEN true END, on_failure,
               coalesce(expires_at, _now + _seconds(expires_in)), (note ->> 'follows')::bigint, hooks_behind, schedule,
               on_crash
        FROM ROWS FROM (json_populate_recordset(NULL::new_job, _jobs), unnest(_payloads))
             WITH ORDINALITY AS new
        CROSS JOIN LATERAL (SELECT ordinality AS place, unnest AS payload) named
        CROSS JOIN LATERAL (
            SELECT CASE WHEN dedup_key IS NOT NULL THEN _notes -> place::text END AS note
        ) noted
        WHERE dedup_key IS NULL OR note IS NOT NULL
        RETURNING id, queue, lane, cap, rate_limit, rate_per, _rank(priority) AS rank, expires_at,
                  dependent IS NOT NULL AS awaiting,
                  strict IS TRUE AND dependent IS NULL AS keeps_place,  -- in its lane, while not due
                  CASE WHEN dependent THEN _never() ELSE greatest(scheduled_for, _now) END AS due_at
    ), made_ready AS (
        INSERT INTO ready (id, rank, turn, due_at, queue)
        SELECT id, rank, id, due_at, queue FROM added WHERE lane IS NULL AND due_at <= _now
    ), lined_up AS (
        INSERT INTO waiting (id, rank, due_at, position, queue, lane)
        SELECT id, rank, due_at, id, queue, lane FROM added
        WHERE lane IS NOT NULL AND (keeps_place OR due_at <= _now)
    ), put_off AS (
        INSERT INTO scheduled (id, rank, due_at, queue, lane, awaiting)
        SELECT id, rank, due_at, queue, lane, awaiting FROM added WHERE NOT keeps_place AND due_at > _now
    ), expiring AS (
        INSERT INTO expiry (expires_at, job_id) SELECT expires_at, id FROM added WHERE expires_at IS NOT NULL
    ), signalled AS (
        INSERT INTO signal (id, queue, lane, set_by, cap, rate_limit, rate_per)
        SELECT DISTINCT ON (queue, lane) id, queue, lane, id, cap, rate_limit, rate_per
        FROM added WHERE lane IS NOT NULL ORDER BY queue, lane, id DESC
    ), tallied AS (
        -- A job that is due later than this is found by a poll or by the scheduler.
        INSERT INTO tally (queue, unfinished, announce)
        SELECT queue, count(*), bool_or(awaiting OR due_at < _now + interval '10 seconds') FROM added GROUP BY queue
        RETURNING queue
    ), named AS (
        INSERT INTO queue_name (name) SELECT queue FROM tallied
        WHERE (SELECT name FROM queue_name WHERE name = queue LIMIT 1) IS NULL
    )
    SELECT queue INTO _queue FROM tallied LIMIT 1;
    PERFORM _tidy_tally(_queue, cardinality(ids));
END $$;

-- Whether a job has only options that _store_one knows. Any other takes the general way.
CREATE OR REPLACE FUNCTION _is_simple(_job json) RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT jsonb_strip_nulls(_job::jsonb) - '{
        type, queue, priority, max_attempts, timeout, lease_duration, headers, allow_failures,
        lane, cap, strict, pause_on_dlq, rate_limit, rate_per}'::text[] = '{}'
$$;

-- A fast path: stores what _store_jobs would for one job that is due now, and returns its id. Starting the
-- general statement, with all of its branches, costs more than these inserts do. With this path the `enqueue`
-- benchmark, one call at a time, is 1.24 times as fast.
CREATE OR REPLACE FUNCTION _store_one(_new new_job, _payload text) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    _id bigint := _first_id();
    _now timestamptz := clock_timestamp();
    _queue text := coalesce(_new.queue, 'default');
    _priority int := coalesce(_new.priority, 0);
    _cap int := CASE WHEN _new.lane IS NOT NULL THEN coalesce(_new.cap, 1) END;
BEGIN
    INSERT INTO job (
        id, enqueued_at, scheduled_for, priority, max_attempts, queue, type, payload, headers,
        lane, cap, strict, pause_on_dlq, rate_limit, rate_per, timeout, lease_duration)
    VALUES (
        _id, _now, _now, _priority, _new.max_attempts, _queue, _new.type, _payload::json,
        _new.headers::json, _new.lane, _cap,
        CASE WHEN _new.lane IS NOT NULL THEN coalesce(_new."strict", true) END,
        _new.pause_on_dlq, _new.rate_limit, _new.rate_per, _new.timeout, _new.lease_duration);
    IF _new.lane IS NULL THEN
        INSERT INTO ready (id, rank, turn, due_at, queue) VALUES (_id, _rank(_priority), _id, _now, _queue);
    ELSE
        INSERT INTO waiting (id, rank, due_at, position, queue, lane)
        VALUES (_id, _rank(_priority), _now, _id, _queue, _new.lane);
        INSERT INTO signal (id, queue, lane, set_by, cap, rate_limit, rate_per)
        VALUES (_id, _queue, _new.lane, _id, _cap, _new.rate_limit, _new.rate_per);
    END IF;
    INSERT INTO tally (queue, unfinished, announce) VALUES (_queue, 1, true);
    IF NOT EXISTS (SELECT FROM queue_name WHERE name = _queue) THEN
        INSERT INTO queue_name (name) VALUES (_queue);
    END IF;
    PERFORM _tidy_tally(_queue, 1);
    RETURN _id;
END $$;

-- Replies as _store_jobs does, or else with a refusal. That is a value, not an error, so as not to
-- abort the caller's transaction.
CREATE OR REPLACE FUNCTION _enqueue(_jobs json, _payloads text, _dedup boolean) RETURNS json
LANGUAGE plpgsql AS $$
DECLARE
    _refusal text := _policy_refusal(_jobs);
BEGIN
    IF _refusal IS NOT NULL THEN
        RETURN json_build_object('refusal', _refusal);
    ELSIF (CASE WHEN _payloads <> '' AND strpos(_payloads, chr(30)) = 0 THEN _is_simple(_jobs -> 0) END) THEN
        RETURN format('{"ids":[%s],"duplicates":[]}',
                      _store_one(json_populate_record(NULL::new_job, _jobs -> 0), _payloads));
    END IF;
    RETURN to_json(_store_jobs(_jobs, _split_payloads(_payloads), _dedup));
END $$;
CALL _entry_point('enqueue_v2', '_payloads');
