-- Granting and settling. One call serves all the requests that a process has waiting, under the locks of
-- their quotas; storage/calls/quotas.py has the shapes.

CREATE OR REPLACE FUNCTION _lock_quotas(_names text[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM _lock_lines('quota', _names);
    INSERT INTO quota (name) SELECT unnest(_names) ON CONFLICT DO NOTHING;
END $$;

-- Stores the limits that the requests declare, and any cool-downs.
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

DROP TYPE IF EXISTS spend_request CASCADE;

-- A request with what it needs to be judged. `slots` and `amounts` go together, with an item for each window
-- that binds it: one that it declares, or that an operator has set. `runs` are those that hold their leases.
CREATE TYPE spend_request AS (request jsonb, runs jsonb, tickets wait[], called text[], slots int[], amounts numeric[]);

CREATE OR REPLACE FUNCTION _read_requests(_requests jsonb[], _windows quota_window[]) RETURNS SETOF spend_request
LANGUAGE sql STABLE AS $$
    SELECT request, held.runs, places.tickets, coalesce(places.called, '{}'), coalesce(slots, '{}'), amounts
    FROM unnest(_requests) AS request
    CROSS JOIN LATERAL (
        SELECT jsonb_agg(run) AS runs FROM jsonb_array_elements(request -> 'runs') AS run
        WHERE (SELECT (token, worker_id) = ((run -> 'token')::bigint, (run -> 'worker_id')::bigint)
               FROM running WHERE id = (run -> 'job_id')::bigint)
    ) held
    CROSS JOIN LATERAL (
        SELECT array_agg(ticket) AS tickets, array_agg((ticket).name) FILTER (WHERE (ticket).turn = 'called') AS called
        FROM jsonb_array_elements(held.runs) AS run CROSS JOIN LATERAL (
            SELECT wait AS ticket FROM wait WHERE job_id = (run -> 'job_id')::bigint AND kind = 'quota' ORDER BY name OFFSET 0
        ) place WHERE request -> 'quotas' ? (ticket).name
    ) places
    CROSS JOIN LATERAL (
        SELECT array_agg(ordinality::int) AS slots,
               array_agg(coalesce((request -> 'amounts' -> unit)::numeric, 0)) AS amounts
        FROM unnest(_windows) WITH ORDINALITY
        WHERE request -> 'quotas' ? quota AND (overridden OR request -> 'quotas' -> quota ? unit)
    ) needs
$$;

-- The answer to a request that does not fit the quotas _short. Its runs join those lines, unless it may
-- not wait for that long. `retry` says that it may be worth judging again once the lines have moved.
CREATE OR REPLACE FUNCTION _turn_away(_ask spend_request, _short text[], _windows quota_window[], _is_retry boolean)
RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := clock_timestamp();
    _since timestamptz := least(_now, _now - _seconds((_ask.request -> 'waited')::float8),
                                (SELECT min(began_at) FROM unnest(_ask.tickets)));
    _need record;
    _ticket wait;
    _lined record;
    _deadline timestamptz;
    _latest timestamptz;
    _is_first boolean := true;
    _retry text := CASE WHEN _ask.runs IS NULL THEN 'always' END;
BEGIN
    _ticket.kind := 'quota';
    _ticket.position := _seniority(_ask.runs);
    FOR _need IN
        SELECT name, _since + _seconds((_ask.request -> 'max_wait' -> name)::float8) AS deadline, estimate.*, cool_until
        FROM quota CROSS JOIN LATERAL (
            SELECT coalesce(jsonb_object_agg(unit, amount), '{}') AS wanted, bool_or(amount > rate_limit) AS is_aside,
                   -- Behind others it is a little late on purpose, so that its call comes first.
                   _seconds(coalesce(max(1.05 * (per + _seconds_in(_margin(per))) * amount / rate_limit), 0)) AS takes,
                   max(_room_at(_windows[slot], amount + promised, 1000)) AS due_at,
                   max(CASE WHEN _ask.request -> 'max_wait' ? name THEN _room_at(_windows[slot], amount) END) AS fits_at
            FROM unnest(_ask.slots, _ask.amounts) AS needs (slot, amount)
            CROSS JOIN LATERAL (SELECT (_windows[slot]).*) known WHERE known.quota = name
        ) estimate WHERE name = ANY (_short) ORDER BY deadline
    LOOP
        _ticket.due_at := greatest(_need.cool_until, _need.due_at, _need.fits_at, _now);
        _latest := greatest(_latest, _ticket.due_at);
        _deadline := least(_deadline, _need.deadline);
        IF _need.deadline IS NOT NULL AND (_need.is_aside OR greatest(_need.fits_at, _need.cool_until, _now) >= _need.deadline) THEN
            RETURN jsonb_build_object('exhausted', _need.name, 'wait', _seconds_in(_ticket.due_at - _now),
                                      'retry', CASE WHEN NOT _is_retry THEN 'always' END);
        ELSIF _ask.runs IS NOT NULL THEN
            _ticket.name := _need.name;
            _ticket.wanted := _need.wanted;
            _ticket.turn := CASE WHEN _need.is_aside THEN 'aside' ELSE coalesce(_ask.request ->> 'turn', 'waiting') END;
            _lined := _line_up(_ask.runs, _ticket, _need.takes, _deadline);
            _latest := greatest(_latest, _lined.due);
            _is_first := _is_first AND _lined.is_first;
            _retry := coalesce(_retry, CASE WHEN _lined.is_new THEN 'if called' END);
        END IF;
    END LOOP;
    -- A job that is about to be called elsewhere keeps the room that it has here. Otherwise two full
    -- quotas could pass it back and forth for ever.
    FOR _ticket IN SELECT * FROM unnest(_ask.tickets) WHERE name <> ALL (_short) AND turn IS NOT NULL LOOP
        UPDATE wait SET awaited = false, promised_until = _latest + interval '2 seconds',
                        token = (SELECT token FROM running WHERE id = _ticket.job_id),
                        turn = CASE WHEN turn = 'called' AND _is_first AND _latest < _now + interval '1 minute' THEN turn END
        WHERE (job_id, kind, name) = (_ticket.job_id, 'quota', _ticket.name);
        PERFORM _hand_in_ticket(_ticket);
    END LOOP;
    RETURN jsonb_build_object('short', _short, 'wait', _seconds_in(_latest - _now), 'retry', _retry);
END $$;

-- Judges the requests in order, and returns an answer for each, and those that were granted.
CREATE OR REPLACE FUNCTION _grant_requests(
    _names text[], _requests jsonb[], _windows quota_window[], _is_retry boolean, OUT answers jsonb[], OUT served jsonb[]
) LANGUAGE plpgsql AS $$
DECLARE
    _id bigint := nextval('tick');  -- under the locks, so that a quota's newest draw has the highest id
    _cooling text[] := ARRAY(SELECT name FROM quota WHERE name = ANY (_names) AND cool_until > clock_timestamp());
    _granted numeric[] := array_fill(0, ARRAY[cardinality(_windows)]);
    _ask spend_request;
    _window quota_window;
    _short text[];
    _lined text[] := '{}';  -- the quotas whose lines an earlier one of these requests has joined
    _answer jsonb;
BEGIN
    FOR _ask IN SELECT * FROM _read_requests(_requests, _windows) LOOP
        _answer := CASE WHEN _ask.runs IS NULL AND _ask.request -> 'runs' <> '[]' THEN '{"fenced": true}' END;
        IF _ask.request -> 'again' = 'true' THEN
            IF (SELECT bool_or(_expire_in_line((run -> 'job_id')::bigint)) FROM jsonb_array_elements(_ask.runs) AS run) THEN
                _answer := '{"fenced": true}';
            END IF;
        END IF;
        _short := '{}';
        IF _cooling <> '{}' THEN
            _short := ARRAY(SELECT name FROM unnest(_cooling) AS name WHERE _ask.request -> 'quotas' ? name);
        END IF;
        FOR _need IN 1 .. cardinality(_ask.slots) LOOP
            _window := _windows[_ask.slots[_need]];
            -- A job waits for an operator to lift an override, but the code's own limit will not change.
            IF _ask.amounts[_need] > _window.rate_limit AND (_ask.runs IS NULL OR _ask.amounts[_need] > _window.declared) THEN
                _answer := jsonb_build_object('too_large', _window);
            ELSIF _window.used + _ask.amounts[_need] > _window.rate_limit OR (_window.quota <> ALL (_ask.called) AND (
                _window.has_line OR _window.quota = ANY (_lined)
                OR _window.used + _window.promised + _ask.amounts[_need] > _window.rate_limit
            )) THEN
                _short := _short || _window.quota;
            END IF;
        END LOOP;

        IF _answer IS NULL AND _short = '{}' THEN
            FOR _need IN 1 .. cardinality(_ask.slots) LOOP
                _windows[_ask.slots[_need]].used := (_windows[_ask.slots[_need]]).used + _ask.amounts[_need];
                _granted[_ask.slots[_need]] := _granted[_ask.slots[_need]] + _ask.amounts[_need];
            END LOOP;
            _answer := jsonb_build_object('draw', _id);
            IF _ask.tickets IS NOT NULL THEN
                _ask.request := _ask.request || jsonb_build_object(
                    'in_line', _seconds_in(clock_timestamp() - (SELECT min(began_at) FROM unnest(_ask.tickets))));
            END IF;
            served := served || _ask.request;
        ELSIF _answer IS NULL THEN
            _answer := _turn_away(_ask, _short, _windows, _is_retry);
            _lined := _lined || CASE WHEN _answer ->> 'retry' = 'if called' THEN _short END;
        END IF;

        -- A ticket that this same run has taken belongs to the request that was turned away.
        IF _ask.tickets IS NOT NULL AND NOT _answer ? 'short' AND _answer ->> 'retry' IS NULL THEN
            PERFORM _drop_ticket(ticket)
            FROM _tickets_of(_ask.runs, 'quota', ARRAY(SELECT name FROM unnest(_ask.tickets))) ticket
            WHERE _ask.request -> 'again' = 'true' OR _answer ? 'exhausted'
               OR NOT _ask.runs @> jsonb_build_array(jsonb_build_object('job_id', job_id, 'token', token));
            _answer := _answer || jsonb_build_object('left', FOUND);
        END IF;
        answers := answers || _answer;
    END LOOP;
    PERFORM _store_windows(_id, _windows, _granted);
    PERFORM _call_line('quota', name) FROM unnest(_names) AS name;
END $$;

CREATE OR REPLACE FUNCTION _windows_of(_names text[]) RETURNS quota_window[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(SELECT unnest(_quota_windows(name)) FROM unnest(_names) AS name);
END $$;

-- Returns an answer for each request. _settled has the same changes as _corrections, by job, and _ended has
-- the amounts of blocks that are over.
CREATE OR REPLACE FUNCTION _spend(
    _names text[], _limits json, _cool_downs json, _corrections json, _settled jsonb, _requests jsonb,
    _ended json = NULL
) RETURNS jsonb[] LANGUAGE plpgsql AS $$
DECLARE
    _asked jsonb[] := ARRAY(SELECT jsonb_array_elements(_requests));
    _windows quota_window[];
    _answers jsonb[];
    _served jsonb[];
    _places int[];
    _retried record;
BEGIN
    PERFORM _lock_quotas(_names);
    PERFORM _declare_quotas(_limits, _cool_downs);
    _windows := _correct_draws(_windows_of(_names), _corrections);
    IF _ended IS NOT NULL THEN
        PERFORM _end_blocks(nextval('tick'), _ended);
    END IF;
    SELECT * INTO _answers, _served FROM _grant_requests(_names, _asked, _windows, false);

    -- Whoever meets a line joins it. One whose turn it is at once is served here, and need not park.
    IF cardinality(_asked) > coalesce(cardinality(_served), 0) THEN
        SELECT array_agg(place), array_agg(request || jsonb_build_object('again', retry = 'if called' OR request -> 'again' = 'true'))
        INTO _places, _asked
        FROM unnest(_asked, _answers) WITH ORDINALITY AS judged (request, answer, place),
             LATERAL (SELECT answer ->> 'retry' AS retry) hinted
        WHERE retry = 'always' OR CASE WHEN retry = 'if called' THEN (
            SELECT bool_and(turn IS NULL OR turn = 'called') AND bool_or(turn = 'called')
            FROM _tickets_of(request -> 'runs', 'quota', ARRAY(SELECT jsonb_array_elements_text(answer -> 'short')))) END;
    END IF;
    IF _places IS NOT NULL THEN
        _retried := _grant_requests(_names, _asked, _windows_of(_names), true);
        _served := _served || _retried.served;
        FOR _nth IN 1 .. cardinality(_places) LOOP
            _answers[_places[_nth]] := _retried.answers[_nth];
        END LOOP;
    END IF;

    _served := _served || ARRAY(SELECT jsonb_array_elements(_settled));
    IF _served <> '{}' THEN
        PERFORM _charge_jobs(_served), _charge_quotas(nextval('tick'), _served);
    END IF;
    RETURN coalesce(_answers, '{}');
END $$;
CALL _entry_point('spend_v1');

-- _rates has a rate for each unit to override, or null to clear its override.
CREATE OR REPLACE FUNCTION _set_quota(_name text, _rates jsonb) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    _aside wait[];
BEGIN
    PERFORM _lock_quotas(ARRAY[_name]);
    INSERT INTO quota_limit (quota, unit, override_limit, override_per)
    SELECT _name, key, (value ->> 'rate_limit')::int, (value ->> 'rate_per')::float8 FROM jsonb_each(_rates)
    ON CONFLICT (quota, unit) DO UPDATE
    SET override_limit = excluded.override_limit, override_per = excluded.override_per;
    DELETE FROM quota_limit WHERE quota = _name AND coalesce(override_limit, rate_limit) IS NULL;
    PERFORM _store_windows(nextval('tick'), _quota_windows(_name), '{}');
    _aside := ARRAY(SELECT ticket FROM _set_aside(_name) ticket);
    UPDATE wait SET turn = NULL WHERE (kind, name, priority, queue, lane, turn) = ('quota', _name, 0, '', '', 'aside');
    PERFORM _wake_holders(ARRAY(SELECT unnest(job_id || _release_party(ticket)) FROM unnest(_aside) ticket));
    PERFORM _ring_now('quota', _name);
    RETURN true;
END $$;
CALL _entry_point('set_quota_v1');
