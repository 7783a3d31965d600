-- Granting and settling. One call serves all the requests that a process has waiting, under the locks of
-- their quotas; storage/calls/quotas.py has the shapes.

CREATE OR REPLACE FUNCTION _lock_quotas(_names text[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _name text;
BEGIN
    FOR _name IN SELECT name FROM unnest(_names) AS name ORDER BY name COLLATE "C" LOOP
        PERFORM pg_advisory_xact_lock(_lock_key('quota', _name));
    END LOOP;
    INSERT INTO quota (name) SELECT unnest(_names) ON CONFLICT DO NOTHING;
END $$;

-- Step 1: store the limits that the requests declare, and any cool-downs.
CREATE OR REPLACE FUNCTION _declare_quotas(_limits json, _cool_downs json) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    WITH declared AS (
        INSERT INTO quota_limit (quota, unit, rate_limit, rate_per)
        SELECT * FROM json_to_recordset(_limits) AS given (quota text, unit text, rate_limit int, rate_per float8)
        WHERE (SELECT (rate_limit, rate_per) = (given.rate_limit, given.rate_per) FROM quota_limit
               WHERE (quota, unit) = (given.quota, given.unit)) IS NOT TRUE
        ON CONFLICT (quota, unit) DO UPDATE SET rate_limit = excluded.rate_limit, rate_per = excluded.rate_per
    )
    UPDATE quota SET cool_until = greatest(cool_until, clock_timestamp() + _seconds((_cool_downs ->> name)::float8))
    WHERE name = ANY (ARRAY(SELECT json_object_keys(_cool_downs)));
END $$;

-- Step 2: correct earlier grants. A correction counts in a window as long as its grant does.
CREATE OR REPLACE FUNCTION _correct_draws(_windows quota_window[], _corrections json) RETURNS quota_window[]
LANGUAGE plpgsql AS $$
DECLARE
    _change record;
BEGIN
    FOR _change IN
        SELECT ordinality AS slot, given.* FROM unnest(_windows) WITH ORDINALITY AS known
        JOIN json_to_recordset(_corrections) AS given (quota text, unit text, draw bigint, amount numeric)
          ON (given.quota, given.unit) = (known.quota, known.unit)
    LOOP
        UPDATE draw SET amount = amount + _change.amount
        WHERE (quota, unit, id) = (_change.quota, _change.unit, _change.draw);
        IF FOUND AND _change.draw > (_windows[_change.slot]).counted_to THEN
            _windows[_change.slot].used := (_windows[_change.slot]).used + _change.amount;
        END IF;
    END LOOP;
    RETURN _windows;
END $$;

-- Each request with what it needs to be judged. Its arrays go together, with an item for each window that
-- binds it: one that it declares, or that an operator has set. `runs` are those that hold their leases.
CREATE OR REPLACE FUNCTION _read_requests(_requests jsonb, _windows quota_window[]) RETURNS TABLE (
    request jsonb, runs jsonb, "position" bigint, called text[], slots int[], amounts numeric[]
) LANGUAGE sql STABLE AS $$
    SELECT request, held.runs, places.position, places.called, coalesce(slots, '{}'), amounts
    FROM jsonb_array_elements(_requests) AS request
    CROSS JOIN LATERAL (
        SELECT jsonb_agg(run) AS runs FROM jsonb_array_elements(request -> 'runs') AS run
        WHERE (SELECT (token, worker_id) = ((run -> 'token')::bigint, (run -> 'worker_id')::bigint)
               FROM running WHERE id = (run -> 'job_id')::bigint)
    ) held
    CROSS JOIN LATERAL (
        SELECT min(position) AS position, array_agg(name) FILTER (WHERE turn = 'called') AS called
        FROM jsonb_array_elements(held.runs) AS run CROSS JOIN LATERAL (
            SELECT * FROM wait WHERE job_id = (run -> 'job_id')::bigint AND kind = 'quota' ORDER BY name OFFSET 0
        ) place WHERE request -> 'quotas' ? name
    ) places
    CROSS JOIN LATERAL (
        SELECT array_agg(ordinality::int) AS slots,
               array_agg(coalesce((request -> 'amounts' -> unit)::numeric, 0)) AS amounts
        FROM unnest(_windows) WITH ORDINALITY
        WHERE request -> 'quotas' ? quota AND (overridden OR request -> 'quotas' -> quota ? unit)
    ) needs
$$;

-- Step 4, for a request that does not fit: puts its runs in the lines of the quotas _short, and returns
-- about when it will fit. With no runs it is only an estimate.
CREATE OR REPLACE FUNCTION _turn_away(
    _runs jsonb, _position bigint, _short text[], _called text[], _windows quota_window[], _slots int[],
    _amounts numeric[]
) RETURNS timestamptz LANGUAGE plpgsql AS $$
DECLARE
    _line record;
    _latest timestamptz;
    _is_first boolean := true;
BEGIN
    FOR _line IN
        SELECT name, ahead, coalesce(wanted, '{}') AS wanted, greatest(cool_until, due_at) AS due_at
        FROM (SELECT *, _due_ahead('quota', name, _position) AS ahead FROM quota WHERE name = ANY (_short) OFFSET 0) short
        CROSS JOIN LATERAL (
            -- Behind others it is a little late on purpose, so that its call comes first.
            SELECT jsonb_object_agg(unit, trunc(amount / coalesce(jsonb_array_length(_runs), 1), 6)) AS wanted,
                   max(CASE WHEN ahead IS NULL THEN _room_at(_windows[slot], amount + promised)
                            ELSE greatest(ahead, cool_until) + _seconds(1.05 * per * amount / rate_limit) END) AS due_at
            FROM unnest(_slots, _amounts) AS needs (slot, amount)
            CROSS JOIN LATERAL (SELECT (_windows[slot]).*) known WHERE known.quota = name
        ) estimate
    LOOP
        _latest := greatest(_latest, _line.due_at);
        _is_first := _is_first AND _line.ahead IS NULL;
        PERFORM _line_up((run -> 'job_id')::bigint, (run -> 'token')::bigint, 'quota', _line.name, _position,
                         _line.wanted, _line.due_at)
        FROM jsonb_array_elements(_runs) AS run;
    END LOOP;
    -- A job that is about to be called elsewhere keeps the room that it has here. Otherwise two full
    -- quotas could pass it back and forth for ever.
    IF NOT _called <@ _short THEN
        UPDATE wait SET awaited = false, promised_until = _latest + interval '2 seconds',
                        turn = CASE WHEN _is_first AND _latest < clock_timestamp() + interval '1 minute' THEN turn END
        WHERE job_id = ANY (ARRAY(SELECT (run -> 'job_id')::bigint FROM jsonb_array_elements(_runs) AS run))
          AND kind = 'quota' AND name = ANY (_called) AND name <> ALL (_short);
    END IF;
    RETURN _latest;
END $$;

-- Step 3: judge the requests in order. Returns an answer for each, and the windows with what was granted.
CREATE OR REPLACE FUNCTION _grant_requests(
    _id bigint, _names text[], _requests jsonb, INOUT windows quota_window[], OUT granted numeric[],
    OUT answers json[], OUT served jsonb[]
) LANGUAGE plpgsql AS $$
DECLARE
    _cooling text[] := ARRAY(SELECT name FROM quota WHERE name = ANY (_names) AND cool_until > clock_timestamp());
    _with_line text[] := ARRAY(SELECT name FROM unnest(_names) AS name WHERE _first_waiter('quota', name) IS NOT NULL);
    _ask record;
    _window quota_window;
    _position bigint;
    _short text[];
    _answer json;
BEGIN
    granted := array_fill(0, ARRAY[cardinality(windows)]);
    FOR _ask IN SELECT * FROM _read_requests(_requests, windows) LOOP
        _answer := CASE WHEN _ask.runs IS NULL AND _ask.request -> 'runs' <> '[]' THEN '{"fenced": true}' END;
        IF _ask.request -> 'again' = 'true' AND (
            SELECT bool_or(_expire_in_line((run -> 'job_id')::bigint)) FROM jsonb_array_elements(_ask.runs) AS run
        ) THEN
            _answer := '{"fenced": true}';
        END IF;
        _short := '{}';
        IF _cooling <> '{}' THEN
            _short := ARRAY(SELECT name FROM unnest(_cooling) AS name WHERE _ask.request -> 'quotas' ? name);
        END IF;
        FOR _need IN 1 .. cardinality(_ask.slots) LOOP
            _window := windows[_ask.slots[_need]];
            IF _ask.amounts[_need] > _window.rate_limit THEN
                _answer := json_build_object('too_large', _window);
            ELSIF _window.used + _ask.amounts[_need] > _window.rate_limit
               OR ((_window.quota = ANY (_ask.called)) IS NOT TRUE AND (
                   _window.used + _window.promised + _ask.amounts[_need] > _window.rate_limit
                   OR CASE WHEN _window.quota = ANY (_with_line) THEN
                       _first_waiter('quota', _window.quota) < coalesce(_ask.position, 9223372036854775807) END)) THEN
                _short := _short || _window.quota;
            END IF;
        END LOOP;

        IF _answer IS NULL AND _short = '{}' THEN
            FOR _need IN 1 .. cardinality(_ask.slots) LOOP
                windows[_ask.slots[_need]].used := (windows[_ask.slots[_need]]).used + _ask.amounts[_need];
                granted[_ask.slots[_need]] := granted[_ask.slots[_need]] + _ask.amounts[_need];
            END LOOP;
            _answer := json_build_object('draw', _id);
            served := served || _ask.request;
        ELSIF _answer IS NULL THEN
            _position := coalesce(_ask.position, nextval('tick'));
            _answer := json_build_object('short', _short, 'wait', _seconds_in(
                _turn_away(_ask.runs, _position, _short, _ask.called, windows, _ask.slots, _ask.amounts)
                - clock_timestamp()));
            _with_line := ARRAY(SELECT DISTINCT unnest(_with_line || _short));
        END IF;
        IF _ask.position IS NOT NULL AND _answer -> 'short' IS NULL THEN
            PERFORM _leave_lines(_ask.runs, _ask.request -> 'quotas', (_ask.request -> 'again')::boolean IS TRUE);
        END IF;
        answers := answers || _answer;
    END LOOP;
END $$;

-- Takes these runs' jobs out of the quotas' lines. A place that the current run has taken belongs to the
-- request that was turned away, so it is removed only when that same request is served (_again).
CREATE OR REPLACE FUNCTION _leave_lines(_runs jsonb, _quotas jsonb, _again boolean) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM wait WHERE ctid = ANY (ARRAY(
        SELECT place.ctid FROM jsonb_array_elements(_runs) AS run CROSS JOIN LATERAL (
            SELECT ctid FROM wait WHERE job_id = (run -> 'job_id')::bigint AND kind = 'quota' AND _quotas ? name
            AND (_again OR token <> (run -> 'token')::bigint) ORDER BY name
        ) place));
END $$;

-- Returns an answer for each request. _settled has the same changes as _corrections, by job.
CREATE OR REPLACE FUNCTION _spend(
    _names text[], _limits json, _cool_downs json, _corrections json, _settled jsonb, _requests jsonb
) RETURNS json[] LANGUAGE plpgsql AS $$
DECLARE
    _id bigint;
    _windows quota_window[];
    _judged record;
    _charges jsonb[];
BEGIN
    PERFORM _lock_quotas(_names);
    _id := nextval('tick');  -- under the locks, so that a quota's draws are in the order of their times
    PERFORM _declare_quotas(_limits, _cool_downs);
    _windows := ARRAY(SELECT unnest(_quota_windows(name)) FROM unnest(_names) AS name);
    _judged := _grant_requests(_id, _names, _requests, _correct_draws(_windows, _corrections));
    PERFORM _store_windows(_id, _judged.windows, _judged.granted);
    _charges := _judged.served || ARRAY(SELECT jsonb_array_elements(_settled));
    PERFORM _charge_jobs(_charges), _charge_quotas(_id, _charges);
    PERFORM _call_for_quota(name, _quota_windows(name)) FROM unnest(_names) AS name
    WHERE _first_waiter('quota', name) IS NOT NULL;
    RETURN coalesce(_judged.answers, '{}');
END $$;
CALL _entry_point('spend_v1');

-- _rates has a rate for each unit to override, or null to clear its override.
CREATE OR REPLACE FUNCTION _set_quota(_name text, _rates jsonb) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM _lock_quotas(ARRAY[_name]);
    INSERT INTO quota_limit (quota, unit, override_limit, override_per)
    SELECT _name, key, (value ->> 'rate_limit')::int, (value ->> 'rate_per')::float8 FROM jsonb_each(_rates)
    ON CONFLICT (quota, unit) DO UPDATE
    SET override_limit = excluded.override_limit, override_per = excluded.override_per;
    DELETE FROM quota_limit WHERE quota = _name AND coalesce(override_limit, rate_limit) IS NULL;
    PERFORM _store_windows(nextval('tick'), known, array_fill(0, ARRAY[cardinality(known)]))
    FROM _quota_windows(_name) AS known;
    PERFORM _call_for_quota(_name, _quota_windows(_name));
    RETURN true;
END $$;
CALL _entry_point('set_quota_v1');
