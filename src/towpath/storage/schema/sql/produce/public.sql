-- What producers call from SQL. docs/reference/sql.md is the promise.

CREATE OR REPLACE FUNCTION _require(_holds boolean, _name text, _rule text)
RETURNS void LANGUAGE sql AS $$
    SELECT _refuse('input', format('towpath.enqueue: %s must be %s.', _name, _rule)) WHERE NOT _holds
$$;

-- The payload may be json, jsonb or JSON text.
-- Returns the job's id, or the existing job's for a duplicate.
CREATE OR REPLACE FUNCTION enqueue(
    type text,
    payload anycompatible = NULL::text,
    queue text = 'default',
    priority int = 0,
    delay interval = NULL,
    run_at timestamptz = NULL,
    max_attempts int = NULL,
    timeout interval = NULL,
    lease_duration interval = NULL,
    lane text = NULL,
    concurrency int = 1,
    strict boolean = true,
    on_dlq text = 'continue',
    rate_limit int = NULL,
    rate_per interval = NULL,
    dedup text = NULL,
    dedup_mode text = 'unfinished',
    dedup_window interval = NULL,
    dedup_max_wait interval = NULL,
    after bigint[] = NULL,
    allow_failures boolean = false,
    on_failure text = NULL,
    expires interval = NULL,
    expires_at timestamptz = NULL,
    on_crash text = NULL
) RETURNS bigint LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    _payload text := coalesce(payload::text::json::text, 'null');
    _century interval := '36500 days';
    _name text := 'between 1 and 512 bytes long';
    _span text := 'positive and at most 100 years';
    _jobs json;
    _reply json;
BEGIN
    PERFORM _require(holds, name, rule) FROM (VALUES
        (coalesce(octet_length(type), 0) BETWEEN 1 AND 512, 'type', _name),
        (coalesce(octet_length(queue), 0) BETWEEN 1 AND 512, 'queue', _name),
        (octet_length(lane) BETWEEN 1 AND 512, 'lane', _name),
        (octet_length(dedup) BETWEEN 1 AND 512, 'dedup', _name),
        (octet_length(_payload) <= 16 * 1024 * 1024, 'payload', 'at most 16 MiB'),
        (delay BETWEEN '0' AND _century, 'delay', 'between zero and 100 years'),
        (delay IS NULL OR run_at IS NULL, 'delay', 'left out when run_at is given'),
        (run_at BETWEEN '1970-01-01Z' AND '9999-01-01Z', 'run_at', 'between the years 1970 and 9999'),
        (max_attempts >= 1, 'max_attempts', 'at least 1'),
        (timeout > '0' AND timeout <= _century, 'timeout', _span),
        (lease_duration BETWEEN '0.1 s' AND _century, 'lease_duration', 'at least 0.1 seconds'),
        (concurrency >= 1, 'concurrency', 'at least 1'),
        (lane IS NOT NULL OR (concurrency = 1 AND strict AND on_dlq = 'continue' AND rate_limit IS NULL),
         'lane', 'given with concurrency, strict, on_dlq or rate_limit'),
        (on_dlq IN ('continue', 'pause'), 'on_dlq', '''continue'' or ''pause'''),
        (rate_limit >= 1, 'rate_limit', 'at least 1'),
        (rate_per > '0' AND rate_per <= _century, 'rate_per', _span),
        ((rate_limit IS NULL) = (rate_per IS NULL), 'rate_limit and rate_per', 'given together'),
        (coalesce(dedup_mode, '') IN ('unfinished', 'retained', 'throttle', 'debounce'),
         'dedup_mode', '''unfinished'', ''retained'', ''throttle'' or ''debounce'''),
        (dedup IS NOT NULL OR dedup_mode = 'unfinished', 'dedup', 'given with dedup_mode'),
        ((dedup_mode IN ('throttle', 'debounce')) = (dedup_window IS NOT NULL),
         'dedup_window', 'given for throttle and debounce, and only for those'),
        (dedup_window > '0' AND dedup_window <= _century, 'dedup_window', _span),
        (dedup_max_wait IS NULL
         OR (dedup_mode = 'debounce' AND dedup_max_wait BETWEEN dedup_window AND _century),
         'dedup_max_wait', 'given only for debounce, and no shorter than dedup_window'),
        ((0 < ALL (after)) IS TRUE OR after IS NULL, 'after', 'an array of ids of jobs, none of them null'),
        (array_ndims(after) = 1, 'after', 'a flat array'),
        (after IS NULL OR dedup_mode <> 'debounce', 'after', 'left out with debounce'),
        (on_crash IN ('retry', 'dlq'), 'on_crash', '''retry'' or ''dlq'''),
        (cardinality(after) <= 100000, 'after', 'at most 100,000 jobs'),
        (octet_length(on_failure) BETWEEN 1 AND 512, 'on_failure', _name),
        (expires > '0' AND expires <= _century, 'expires', _span),
        (expires IS NULL OR expires_at IS NULL, 'expires', 'left out when expires_at is given'),
        (expires_at BETWEEN '1970-01-01Z' AND '9999-01-01Z', 'expires_at', 'between the years 1970 and 9999')
    ) AS rules (holds, name, rule) WHERE NOT holds;

    _jobs := json_build_array(json_build_object(
        'type', type, 'queue', queue, 'priority', priority,
        'delay', _seconds_in(delay), 'run_at', run_at, 'max_attempts', max_attempts,
        'timeout', _seconds_in(timeout), 'lease_duration', _seconds_in(lease_duration),
        'lane', lane, 'cap', concurrency, 'strict', strict, 'pause_on_dlq', on_dlq = 'pause',
        'rate_limit', rate_limit, 'rate_per', _seconds_in(rate_per),
        'dedup_key', dedup, 'dedup_mode', CASE WHEN dedup IS NOT NULL THEN dedup_mode END,
        'dedup_window', _seconds_in(dedup_window), 'dedup_max_wait', _seconds_in(dedup_max_wait),
        'dependencies', nullif(after, '{}'), 'allow_failures', allow_failures,
        'on_failure', CASE WHEN on_failure IS NOT NULL THEN json_build_object('type', on_failure) END,
        'expires_in', _seconds_in(expires), 'expires_at', expires_at, 'on_crash', on_crash));
    _reply := CASE WHEN cardinality(after) > 0
        THEN _enqueue_after(_jobs, _payload, dedup IS NOT NULL)
        ELSE _enqueue(_jobs, _payload, dedup IS NOT NULL) END;
    IF _reply ->> 'refusal' IS NOT NULL THEN
        PERFORM _refuse('input', _reply ->> 'refusal');
    END IF;
    RETURN _reply -> 'ids' ->> 0;
END $$;

-- Returns whether this was the first event of its name. The value is taken as enqueue's payload is.
CREATE OR REPLACE FUNCTION send_event(job_id bigint, name text, value anycompatible = NULL::text)
RETURNS boolean LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    _value text := coalesce(value::text::json::text, 'null');
    _reply json;
BEGIN
    IF coalesce(octet_length(name), 0) NOT BETWEEN 1 AND 512 THEN
        PERFORM _refuse('input', 'towpath.send_event: name must be between 1 and 512 bytes long.');
    ELSIF octet_length(_value) > 16 * 1024 * 1024 THEN
        PERFORM _refuse('input', 'towpath.send_event: value must be at most 16 MiB.');
    END IF;
    _reply := _send_event(job_id, name, _value);
    IF _reply ->> 'status' IS NULL THEN
        PERFORM _refuse_unknown(job_id);
    ELSIF _reply ->> 'first' IS NULL THEN
        PERFORM _refuse('status', format(
            'Job %s is %s, so it can take no event.', job_id, _reply ->> 'status'));
    END IF;
    RETURN _reply ->> 'first';
END $$;
