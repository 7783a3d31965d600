-- Named leases. A grant is a row, owned by its token.

-- Returns the token, or else null and how long the name is cooling down. _id, _token and _worker
-- name the run that asks, if a run does.
CREATE OR REPLACE FUNCTION _acquire_lease(
    _name text, _limit int, _ttl float8, _id bigint, _token bigint, _worker bigint
) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz;
    _holders int;
    _cool_until timestamptz;
    _granted bigint;
BEGIN
    IF _id IS NOT NULL AND NOT _owns(_id, _token, _worker) THEN
        PERFORM _refuse_fenced(_id);
    END IF;
    PERFORM pg_advisory_xact_lock(_lock_key('lease', _name));
    _now := clock_timestamp();
    -- Deleting settles the race with a late renewal: only one of the two finds the row as it was.
    DELETE FROM lease WHERE name = _name AND expires_at <= _now;
    SELECT count(*) FILTER (WHERE NOT cooling), max(expires_at) FILTER (WHERE cooling)
    INTO _holders, _cool_until FROM lease WHERE name = _name;
    IF (CASE WHEN _holders < _limit AND _cool_until IS NULL THEN _id IS NULL OR NOT _expire_in_line(_id) END) THEN
        INSERT INTO lease (name, token, granted_at, expires_at, cooling, job_id)
        VALUES (_name, nextval('tick'), _now, _now + _seconds(_ttl), false, _id)
        RETURNING token INTO _granted;
        DELETE FROM wait WHERE (job_id, kind, name) = (_id, 'lease', _name);
    END IF;
    RETURN json_build_object('token', _granted, 'cooling_for', _seconds_in(_cool_until - _now));
END $$;
CALL _entry_point('acquire_lease_v1');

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
    PERFORM pg_advisory_xact_lock(_lock_key('lease', _name));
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
    PERFORM pg_advisory_xact_lock(_lock_key('lease', _name));
    DELETE FROM lease WHERE name = _name AND token = _token;
    _owned := FOUND;
    PERFORM _call_for_lease(_name) WHERE _first_waiter('lease', _name) IS NOT NULL;
    RETURN _owned;
END $$;
CALL _entry_point('release_lease_v1');

-- Puts runs that were refused a lease in its line (quotas/lines.sql). Their due times are only a
-- safeguard, and grow with the time that they have waited.
CREATE OR REPLACE FUNCTION _wait_for_leases(_requests json) RETURNS boolean[] LANGUAGE plpgsql AS $$
DECLARE
    _name text;
    _ask record;
    _old wait;
    _now timestamptz;
BEGIN
    FOR _name IN SELECT DISTINCT name COLLATE "C" FROM json_to_recordset(_requests) AS (name text) ORDER BY 1 LOOP
        PERFORM pg_advisory_xact_lock(_lock_key('lease', _name));
        _now := clock_timestamp();
        FOR _ask IN
            SELECT * FROM json_to_recordset(_requests) AS (job_id bigint, token bigint, worker_id bigint, name text, "limit" int)
            WHERE name = _name AND _owns(job_id, token, worker_id)
        LOOP
            SELECT * INTO _old FROM wait WHERE (job_id, kind, name) = (_ask.job_id, 'lease', _name);
            _old.position := coalesce(_old.position, nextval('tick'));
            PERFORM _line_up(
                _ask.job_id, _ask.token, 'lease', _name, _old.position, to_jsonb(_ask."limit"), interval '1 second' + greatest(
                    _now + 4 * coalesce(_now - _old.began_at, '0'), _due_ahead('lease', _name, _old.position),
                    (SELECT max(expires_at) FROM lease WHERE name = _name AND cooling)));
        END LOOP;
        PERFORM _call_for_lease(_name);
    END LOOP;
    RETURN array_fill(true, ARRAY[json_array_length(_requests)]);
END $$;
CALL _entry_point('wait_for_leases_v1');

-- Wakes one waiting job for each free grant of a lease whose lock the caller holds. The grant is not
-- reserved, so another job can take it if the woken one is slow to ask.
CREATE OR REPLACE FUNCTION _call_for_lease(_name text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _out record := _lapse_calls('lease', _name);
    _held record;
    _place record;
    _called tid[] := '{}';
    _gone tid[] := '{}';
BEGIN
    SELECT count(*) FILTER (WHERE NOT cooling) AS grants, bool_or(cooling) AS cooling, min(expires_at) AS expires_at
    INTO _held FROM lease WHERE name = _name AND expires_at > clock_timestamp();
    FOR _place IN SELECT * FROM _line('lease', _name, 100) WHERE _held.cooling IS NOT TRUE LOOP
        IF _place.is_there THEN
            EXIT WHEN _held.grants + _out.calls + cardinality(_called) >= _place.wanted::int;
            _called := _called || _place.wait_row;
        ELSE
            _gone := _gone || _place.wait_row;
        END IF;
    END LOOP;
    PERFORM _move_line('lease', _name, _called, _gone, least(_held.expires_at, _out.lapses_at));
END $$;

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
