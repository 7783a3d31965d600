-- The one filter that listings, counts and changes to many jobs go by.
--
-- No index serves payloads or text, so that an enqueue pays nothing for being searchable. A search
-- reads jobs newest first, a bounded number in each call, and says where to go on from.

DROP TYPE IF EXISTS job_filter CASCADE;

-- As model/filters.py builds it. A null field matches every job.
CREATE TYPE job_filter AS (
    queue text COLLATE "C", type text COLLATE "C", lane text COLLATE "C", dedup text COLLATE "C",
    parent bigint, worker bigint, since timestamptz, until timestamptz,
    statuses text[], error text COLLATE "C",
    ended_by timestamptz,  -- leaves out a job that ended later than this
    payload jsonb, headers jsonb,
    search text COLLATE "C",  -- a regular expression
    -- Plain text that a match must hold, which rules out most jobs far more cheaply than the two above.
    payload_hint text COLLATE "C", search_hint text COLLATE "C"
);

-- The payload and the headers come as strings, since they may hold what jsonb cannot.
CREATE OR REPLACE FUNCTION _job_filter(_given jsonb) RETURNS job_filter LANGUAGE plpgsql STABLE AS $$
DECLARE
    _only job_filter := jsonb_populate_record(NULL::job_filter, _given - '{payload, headers}'::text[]);
BEGIN
    _only.payload := _comparable(_given ->> 'payload');
    _only.headers := _comparable(_given ->> 'headers');
    RETURN _only;
END $$;

-- Answering that nothing matches would be untrue.
CREATE OR REPLACE FUNCTION _refuse_sealed(_only job_filter) RETURNS void LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF (_only.payload IS NOT NULL OR _only.search IS NOT NULL OR _only.error ~ ':(?! sealed$)')
       AND EXISTS (SELECT FROM sealing)
       -- What towpath itself says of a job is in clear, as is an error from before the cipher.
       AND NOT EXISTS (SELECT FROM ended WHERE status = 'dlq' AND cause = _only.error
                       AND coalesce(_only.payload::text, _only.search) IS NULL) THEN
        PERFORM _refuse('input',
            'Payloads and error messages are sealed here, so they cannot be searched. Filter by a header, a dedup key, '
            'a lane or an error''s class.');
    END IF;
END $$;

-- JSON as jsonb, which has no NUL, no lone surrogate and no number past its range. For a document that
-- holds one, the first two become private-use characters, and the number null.
CREATE OR REPLACE FUNCTION _comparable(_document text) RETURNS jsonb LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN _document::jsonb;
EXCEPTION WHEN data_exception THEN
    _document := replace(_document, '\\', '\u005c');  -- so that every backslash left starts an escape
    _document := replace(_document, '\u0000', '\uf8fe');
    _document := regexp_replace(_document, '\\ud[89ab]..(?!\\ud[c-f])|(?<!\\ud[89ab]..)\\ud[c-f]..', '\\uf8ff', 'gi');
    RETURN regexp_replace(_document, '(?<=[:,[]\s*)-?[\d.]+e[+-]?\d{5,}(?=\s*[],}])', 'null', 'gi')::jsonb;
END $$;

-- Whether a document has these fields, at any depth. A list must be equal, where @> would take any order.
CREATE OR REPLACE FUNCTION _has_fields(_document jsonb, _fields jsonb) RETURNS boolean LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF NOT _document @> _fields THEN
        RETURN false;
    END IF;
    RETURN NOT EXISTS (SELECT FROM jsonb_each(_fields) WHERE CASE jsonb_typeof(value)
        WHEN 'object' THEN NOT _has_fields(_document -> key, value) ELSE _document -> key <> value END);
END $$;

CREATE OR REPLACE FUNCTION _mentions(_text text, _only job_filter) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN strpos(lower(_text COLLATE "C"), _only.search_hint) > 0
                THEN _text COLLATE "C" ~ _only.search ELSE false END
$$;

-- The jobs that match, among the ids from _first to _last. The planner inlines it. Cheap tests come
-- first, and those that look into another table last.
CREATE OR REPLACE FUNCTION _matching(_only job_filter, _first bigint, _last bigint)
RETURNS TABLE (id bigint) LANGUAGE sql STABLE AS $$
    SELECT j.id FROM job j WHERE j.id BETWEEN _first AND _last AND CASE
        WHEN ((_only.queue IS NULL OR j.queue = _only.queue)
              AND (_only.type IS NULL OR j.type = _only.type)
              AND (_only.lane IS NULL OR j.lane = _only.lane)
              AND (_only.dedup IS NULL OR j.dedup_key = _only.dedup)
              AND (_only.parent IS NULL OR j.parent_id = _only.parent)
              AND (_only.since IS NULL OR j.enqueued_at >= _only.since)
              AND (_only.until IS NULL OR j.enqueued_at < _only.until)) IS NOT TRUE THEN false
        WHEN _only.headers IS NOT NULL AND (j.headers IS NULL OR NOT _comparable(j.headers::text) @> _only.headers) THEN false
        WHEN _only.payload IS NOT NULL AND (
            strpos(j.payload::text COLLATE "C", _only.payload_hint) = 0
            OR NOT _has_fields(_comparable(j.payload::text), _only.payload)) THEN false
        -- A job with no run can have an error only from its expiry, its parent or a job that it came after.
        WHEN _only.search IS NOT NULL AND NOT (
            _mentions(j.payload::text, _only) OR _mentions(j.lane, _only)
            OR ((j.runs > 0 OR num_nonnulls(j.dependent, j.expires_at, j.parent_id) > 0) AND (
                SELECT _mentions(error, _only) FROM (SELECT coalesce(
                    (SELECT reason FROM ended WHERE ended.id = j.id),
                    (SELECT error FROM run WHERE job_id = j.id AND error IS NOT NULL
                     ORDER BY number DESC LIMIT 1)) AS error OFFSET 0) last))) THEN false
        WHEN _only.worker IS NOT NULL AND NOT (
            _only.worker IS NOT DISTINCT FROM coalesce(
                (SELECT worker_id FROM ended WHERE ended.id = j.id),
                (SELECT worker_id FROM running WHERE running.id = j.id))
            OR (j.runs > 0 AND (_only.statuses = '{processing}') IS NOT TRUE
                AND (SELECT true FROM run WHERE job_id = j.id AND worker_id = _only.worker LIMIT 1) IS TRUE))
            THEN false
        WHEN _only.statuses IS NULL THEN true
        ELSE coalesce(
            (SELECT (status = ANY (_only.statuses)
                     AND (_only.ended_by IS NULL OR ended_at <= _only.ended_by)
                     AND (_only.error IS NULL OR _only.error IN (cause, split_part(cause, ':', 1)))) IS TRUE
             FROM ended WHERE ended.id = j.id),
            CASE WHEN _only.statuses @> '{pending,retrying,processing}' THEN true
                 WHEN NOT _only.statuses && '{pending,retrying,processing}' THEN false
                 ELSE coalesce((SELECT 'processing' FROM running WHERE running.id = j.id),
                               CASE WHEN j.retrying THEN 'retrying' ELSE 'pending' END) = ANY (_only.statuses) END)
    END
$$;

-- Those of _ids that match, in the same order.
CREATE OR REPLACE FUNCTION _matching_among(_only job_filter, _ids bigint[], _limit int = NULL) RETURNS bigint[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT id FROM unnest(_ids) AS candidate
        CROSS JOIN LATERAL (SELECT id FROM _matching(_only, candidate, candidate) LIMIT 1) matched
        LIMIT _limit);
END $$;

-- The next _count ids worth a look, newest first, from the narrowest index that the filter allows.
-- Null if there is none narrower than the table of jobs.
CREATE OR REPLACE FUNCTION _narrow_down(_only job_filter, _before bigint, _count int) RETURNS bigint[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _statuses text[] := _only.statuses;
BEGIN
    IF _statuses = '{processing}' THEN
        RETURN ARRAY(SELECT id FROM running WHERE id < _before ORDER BY id DESC LIMIT _count);
    ELSIF _only.parent IS NOT NULL THEN
        RETURN ARRAY(SELECT id FROM job WHERE (parent_id, id) < (_only.parent, _before) AND parent_id >= _only.parent
                     ORDER BY parent_id DESC, id DESC LIMIT _count);
    ELSIF _only.dedup IS NOT NULL THEN
        RETURN ARRAY(SELECT id FROM job WHERE (dedup_key, id) < (_only.dedup, _before) AND dedup_key >= _only.dedup
                     ORDER BY dedup_key DESC, id DESC LIMIT _count);
    ELSIF _only.lane IS NOT NULL THEN
        RETURN ARRAY(SELECT id FROM job WHERE (lane, id) < (_only.lane, _before) AND lane >= _only.lane
                     ORDER BY lane DESC, id DESC LIMIT _count);
    ELSIF _statuses = '{retrying}' THEN
        RETURN ARRAY(SELECT id FROM job WHERE retrying AND id < _before ORDER BY id DESC LIMIT _count);
    ELSIF _statuses IN ('{dlq}', '{cancelled}') THEN
        RETURN ARRAY(SELECT id FROM ended
                     WHERE status <> 'completed' AND (status, id) < (_statuses[1], _before) AND status >= _statuses[1]
                     ORDER BY status DESC, id DESC LIMIT _count);
    ELSIF _statuses = '{completed}' AND _only.payload IS NULL AND _only.search IS NULL THEN
        RETURN ARRAY(SELECT id FROM ended WHERE id < _before ORDER BY id DESC LIMIT _count);
    ELSIF NOT 'completed' = ANY (_statuses) THEN
        RETURN ARRAY(
            (SELECT id FROM scheduled WHERE id < _before ORDER BY id DESC LIMIT _count)
            UNION ALL (SELECT id FROM waiting WHERE id < _before ORDER BY id DESC LIMIT _count)
            UNION ALL (SELECT id FROM ready WHERE id < _before ORDER BY id DESC LIMIT _count)
            UNION ALL (SELECT id FROM running WHERE id < _before ORDER BY id DESC LIMIT _count)
            UNION ALL (SELECT id FROM ended
                       WHERE 'dlq' = ANY (_statuses) AND status <> 'completed'
                         AND (status, id) < ('dlq', _before) AND status >= 'dlq'
                       ORDER BY status DESC, id DESC LIMIT _count)
            ORDER BY id DESC LIMIT _count);
    END IF;
    RETURN NULL;
END $$;

-- The ids of a queue's jobs that have yet to start, newest first, or null if it has _most or more.
CREATE OR REPLACE FUNCTION _small_backlog(_queue text, _before bigint, _most int) RETURNS bigint[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT CASE WHEN count(*) < _most
                    THEN coalesce(array_agg(id ORDER BY id DESC) FILTER (WHERE id < _before), '{}') END
        FROM ((SELECT id FROM scheduled WHERE queue = _queue ORDER BY due_at)
              UNION ALL (SELECT id FROM waiting WHERE queue = _queue ORDER BY due_at)
              UNION ALL (SELECT id FROM ready WHERE queue = _queue ORDER BY rank, turn)
              LIMIT _most) queued);
END $$;

-- Up to _limit matches below the id _before, newest first, and where to go on from: null at the end.
-- _effort is how many jobs it may walk past. Looking one up by its id counts as eight.
CREATE OR REPLACE FUNCTION _search_jobs(
    _only job_filter, _before bigint, _limit int, _effort int, OUT ids bigint[], OUT next bigint
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    _stride int := 128;  -- it starts small, since most listings fill their page at once
    _candidates bigint[];
    _deadline timestamptz := clock_timestamp() + interval '2 seconds';  -- huge payloads are slow to read
BEGIN
    PERFORM _refuse_sealed(_only);
    ids := '{}';
    next := coalesce(_before, 9223372036854775807);
    -- A small queue is read whole, so that another's flood cannot hide its jobs.
    IF _only.statuses = '{pending}' AND _only.queue IS NOT NULL AND num_nonnulls(_only.lane, _only.parent) = 0 THEN
        _candidates := _small_backlog(_only.queue, next, _effort / 4);
        IF _candidates IS NOT NULL THEN
            ids := _matching_among(_only, _candidates, _limit);
            next := ids[_limit];
            RETURN;
        END IF;
    END IF;
    WHILE next IS NOT NULL AND _effort > 0 AND clock_timestamp() < _deadline LOOP
        _before := next;
        _candidates := _narrow_down(_only, _before, _stride);
        IF _candidates IS NULL THEN
            SELECT id INTO next FROM job WHERE id < _before ORDER BY id DESC OFFSET _stride - 1 LIMIT 1;
            ids := ids || ARRAY(SELECT id FROM _matching(_only, coalesce(next, 0), _before - 1)
                                ORDER BY id DESC LIMIT _limit - cardinality(ids));
            _effort := _effort - _stride;
        ELSE
            next := _candidates[_stride];
            ids := ids || _matching_among(_only, _candidates, _limit - cardinality(ids));
            _effort := _effort - 8 * _stride;
        END IF;
        IF cardinality(ids) = _limit THEN
            next := ids[_limit];
            RETURN;
        END IF;
        _stride := least(2 * _stride, 4096);
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION _find_jobs(_filter jsonb, _before bigint, _effort int) RETURNS json
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN to_json(_search_jobs(_job_filter(_filter), _before, NULL, _effort));
END $$;
CALL _entry_point('find_jobs_v1');
