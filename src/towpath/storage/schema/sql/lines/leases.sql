-- Named leases. A grant is a row, owned by its token.

-- A lease's grants as a window, and the end of its cool-down if it has one.
CREATE OR REPLACE FUNCTION _lease_room(_line line_state, OUT holders quota_window, OUT cool_until timestamptz)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _now timestamptz := clock_timestamp();
BEGIN
    SELECT 'holders', 1, count(*) FILTER (WHERE NOT cooling), coalesce(min(expires_at), _now + interval '1 minute'),
           max(expires_at) FILTER (WHERE cooling), (SELECT count(*) FROM _calls_out(_line) WHERE promised_until > _now)
    INTO holders.unit, holders.per, holders.used, holders.frees_at, cool_until, holders.promised
    FROM lease WHERE name = _line.name AND token > coalesce(_line.grant_floor, 0) AND expires_at > _now;
END $$;

-- Returns the token, or else null and how long the name is cooling down. _id, _token and _worker name the
-- run that asks, if a run does. If it is refused, it joins the line as _turn says, with the _others of its batch.
CREATE OR REPLACE FUNCTION _acquire_lease(
    _name text, _limit int, _ttl float8, _id bigint, _token bigint, _worker bigint, _others jsonb = '[]',
    _turn text = 'waiting'
) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    _runs jsonb := CASE WHEN _id IS NOT NULL THEN jsonb_build_object('job_id', _id, 'token', _token) || _others END;
    _now timestamptz;
    _line line_state;
    _room record;
    _is_called boolean;
    _has_ticket boolean;
    _called_at bigint;
    _ticket wait;
    _granted bigint;
BEGIN
    IF _id IS NOT NULL AND NOT _owns(_id, _token, _worker) THEN
        PERFORM _refuse_fenced(_id);
    END IF;
    PERFORM _lock_lines('lease', ARRAY[_name]);
    -- Whoever meets a line joins it. One whose turn it is at once gets the lease in the second round.
    FOR _round IN 1..2 LOOP
        _line := _line_of('lease', _name);
        _room := _lease_room(_line);
        _now := clock_timestamp();
        SELECT bool_or(turn = 'called' AND (kind, name) = ('lease', _name)) IS TRUE, bool_or((kind, name) = ('lease', _name)),
               min(position) FILTER (WHERE turn = 'called')
        INTO _is_called, _has_ticket, _called_at
        FROM jsonb_to_recordset(_runs) AS run (job_id bigint) CROSS JOIN LATERAL (
            SELECT * FROM wait WHERE job_id = run.job_id AND kind IN ('quota', 'lease') OFFSET 0) tickets;
        -- Two jobs that take two leases in opposite orders are each called for the one that the other needs
        -- first. So a job whose turn has come elsewhere may take what is kept for a later one.
        IF _room.cool_until IS NULL AND (_room.holders).used + (CASE
            WHEN _is_called THEN 0
            WHEN _called_at IS NOT NULL THEN (SELECT count(*) FROM _calls_out(_line) WHERE position < _called_at)
            WHEN _line.priority IS NULL THEN (_room.holders).promised
        END) < _limit THEN
            EXIT WHEN _id IS NOT NULL AND _expire_in_line(_id);
            _granted := _grant_lease(_line, _limit, _ttl, _id);
        END IF;
        EXIT WHEN _granted IS NOT NULL OR _round = 2;
        IF _id IS NOT NULL THEN
            SELECT 'lease', _name, _turn, _seniority(_runs),
                   jsonb_build_object('holders', 1, 'limit', _limit), greatest(_room.cool_until, _now) + interval '1 second'
            INTO _ticket.kind, _ticket.name, _ticket.turn, _ticket.position, _ticket.wanted, _ticket.due_at;
            PERFORM _line_up(_runs, _ticket, interval '1 second', NULL);
        END IF;
        PERFORM _call_line('lease', _name);
    END LOOP;
    IF _granted IS NOT NULL AND _has_ticket THEN
        PERFORM _drop_ticket(ticket) FROM _tickets_of(_runs, 'lease', ARRAY[_name]) ticket;
        PERFORM _call_line('lease', _name);
    END IF;
    RETURN json_build_object('token', _granted, 'cooling_for', _seconds_in(_room.cool_until - _now));
END $$;
CALL _entry_point('acquire_lease_v1');

-- Returns the new token, or null if a grant that had expired has been renewed just now.
CREATE OR REPLACE FUNCTION _grant_lease(_line line_state, _limit int, _ttl float8, _id bigint) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    _floor bigint := coalesce(_line.grant_floor, 0);
    _token bigint := nextval('tick');
    _now timestamptz := clock_timestamp();
    _holders int;
BEGIN
    -- Deleting settles the race with a late renewal: only one of the two finds the row as it was.
    DELETE FROM lease WHERE name = _line.name AND token > _floor AND expires_at <= _now;
    SELECT count(*) FILTER (WHERE NOT cooling), least(min(token), _token) - 1 INTO _holders, _line.grant_floor
    FROM lease WHERE name = _line.name AND token > _floor;
    IF _holders >= _limit THEN
        RETURN NULL;
    END IF;
    INSERT INTO lease (name, token, granted_at, expires_at, cooling, job_id)
    VALUES (_line.name, _token, _now, _now + _seconds(_ttl), false, _id);
    -- A lease that nobody waits for stores its floor only now and then.
    IF _line.grant_floor > _floor AND (_line.idle_since IS NULL AND _line.version IS NOT NULL OR _token % 17 = 0) THEN
        PERFORM _store_line(_line);
    END IF;
    RETURN _token;
END $$;

CREATE OR REPLACE FUNCTION _renew_lease(_name text, _token bigint, _ttl float8) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE lease SET expires_at = clock_timestamp() + _seconds(_ttl)
    WHERE name = _name AND token = _token;
    RETURN FOUND;
END $$;
CALL _entry_point('renew_lease_v1');

-- It needs no token, since a provider's request to slow down stands even if the lease has been lost.
CREATE OR REPLACE FUNCTION _cool_down(_name text, _duration float8) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM _lock_lines('lease', ARRAY[_name]);
    INSERT INTO lease (name, token, granted_at, expires_at, cooling) VALUES (
        _name, nextval('tick'), clock_timestamp(), clock_timestamp() + _seconds(_duration), true);
    RETURN true;
END $$;
CALL _entry_point('cool_down_v1');

-- Returns whether the token still owned the lease.
CREATE OR REPLACE FUNCTION _release_lease(_name text, _token bigint) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    _owned boolean;
BEGIN
    PERFORM _lock_lines('lease', ARRAY[_name]);
    DELETE FROM lease WHERE name = _name AND token = _token;
    _owned := FOUND;
    PERFORM _call_line('lease', _name);
    RETURN _owned;
END $$;
CALL _entry_point('release_lease_v1');

CREATE OR REPLACE FUNCTION _get_leases(_after jsonb, _limit int) RETURNS json LANGUAGE plpgsql AS $$
BEGIN
    RETURN _page(ARRAY(
        SELECT json_build_object('key', json_build_array(name, token), 'item', to_json(lease))
        FROM lease
        WHERE (name, token) > (coalesce(_after ->> 0, ''), coalesce((_after ->> 1)::bigint, 0))
          AND expires_at > clock_timestamp() AND name <> 'towpath:pruner'  -- the scheduler's own
        ORDER BY name, token LIMIT _limit + 1), _limit);
END $$;
CALL _entry_point('get_leases_v1');
