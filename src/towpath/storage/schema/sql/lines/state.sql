-- The lines of jobs that a quota or a named lease has turned away: reading and replacing their rows.
--
-- A line has a *tier* for each priority, a tier has a *share* for each lane, and a share has a *ticket* for
-- each job. Shares take turns by stride scheduling: each call adds its cost, divided by the lane's cap, to
-- the share's tag, and the lowest tag is next. calls.sql serves a line, and tickets.sql joins and leaves it.
--
-- All of it is changed only under the advisory lock of the line's kind and name.

CREATE OR REPLACE FUNCTION _line_of(_kind text, _name text) RETURNS line_state LANGUAGE plpgsql STABLE AS $$
DECLARE
    _line line_state;
BEGIN
    SELECT * INTO _line FROM line_state WHERE (kind, name) = (_kind, _name) ORDER BY version DESC LIMIT 1;
    _line.kind := _kind;
    _line.name := _name;
    RETURN _line;
END $$;

CREATE OR REPLACE FUNCTION _store_line(_line line_state) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM line_state WHERE (kind, name, version) = (_line.kind, _line.name, _line.version);
    _line.version := nextval('tick');
    _line.idle_since := CASE WHEN coalesce(_line.priority, _line.call_floor) IS NULL THEN clock_timestamp() END;
    INSERT INTO line_state SELECT (_line).*;
END $$;

-- With null, the workers of the share's queue have been seen to take jobs again.
CREATE OR REPLACE FUNCTION _set_stalled(_share line_share, _until timestamptz) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _line line_state := _line_of(_share.kind, _share.name);
BEGIN
    IF _until IS NOT NULL OR _line.stalled ? _share.queue THEN
        SELECT jsonb_object_agg(key, value) INTO _line.stalled
        FROM jsonb_each_text(coalesce(_line.stalled, '{}') || jsonb_build_object(_share.queue, _until))
        WHERE value::timestamptz > clock_timestamp();
        PERFORM _store_line(_line);
    END IF;
END $$;

CREATE OR REPLACE FUNCTION _tier_of(_share line_share) RETURNS line_tier LANGUAGE plpgsql STABLE AS $$
DECLARE
    _tier line_tier;
BEGIN
    SELECT * INTO _tier FROM line_tier WHERE (kind, name, priority) = (_share.kind, _share.name, _share.priority)
    ORDER BY version DESC LIMIT 1;
    IF NOT FOUND THEN
        SELECT _share.kind, _share.name, _share.priority, 0, 0, 0, clock_timestamp()
        INTO _tier.kind, _tier.name, _tier.priority, _tier.clock, _tier.arrival, _tier.unlaned_tag, _tier.idle_since;
    END IF;
    RETURN _tier;
END $$;

CREATE OR REPLACE FUNCTION _store_tier(_tier line_tier) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM line_tier WHERE (kind, name, priority, version) = (_tier.kind, _tier.name, _tier.priority, _tier.version);
    _tier.version := nextval('tick');
    INSERT INTO line_tier SELECT (_tier).*;
END $$;

CREATE OR REPLACE FUNCTION _share_of(_kind text, _name text, _priority bigint, _queue text, _lane text)
RETURNS line_share LANGUAGE plpgsql STABLE AS $$
DECLARE
    _share line_share;
BEGIN
    SELECT * INTO _share FROM line_share
    WHERE (kind, name, priority, queue, lane) = (_kind, _name, _priority, _queue, _lane) ORDER BY version DESC LIMIT 1;
    IF NOT FOUND THEN
        SELECT _kind, _name, _priority, _queue, _lane, 0, 0, 0, '{}'
        INTO _share.kind, _share.name, _share.priority, _share.queue, _share.lane, _share.tag, _share.stride,
             _share.passed, _share.floors;
    END IF;
    RETURN _share;
END $$;

CREATE OR REPLACE FUNCTION _share_of(_ticket wait) RETURNS line_share LANGUAGE sql STABLE AS $$
    SELECT _share_of(_ticket.kind, _ticket.name, _ticket.priority, _ticket.queue, _ticket.lane)
$$;

-- A share that is not awake and has work left sleeps, until its nap is over or until _wake_at.
CREATE OR REPLACE FUNCTION _store_share(_share line_share, _wake_at timestamptz = NULL) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM line_share WHERE (kind, name, priority, queue, lane, version)
        = (_share.kind, _share.name, _share.priority, _share.queue, _share.lane, _share.version);
    IF _share.alarm_id IS NOT NULL THEN
        DELETE FROM alarm WHERE id = _share.alarm_id;
    END IF;
    SELECT nextval('tick'), NULL, NULL INTO _share.version, _share.alarm_id, _share.idle_since;
    IF _share.arrival IS NULL AND _share.floors = '{}' AND _share.passed = 0 THEN
        _share.idle_since := clock_timestamp();
    ELSIF _share.arrival IS NULL THEN
        _share.nap := coalesce(_share.nap, 1);
        _share.alarm_id := _share.version;
        INSERT INTO alarm (id, ring_at, kind, name, priority, queue, lane) VALUES (
            _share.version, greatest(least(clock_timestamp() + _seconds(_share.nap), _wake_at), clock_timestamp()),
            _share.kind, _share.name, _share.priority, _share.queue, _share.lane);
    END IF;
    INSERT INTO line_share SELECT (_share).*;
END $$;

-- The awake shares of a tier, in the order in which they are served.
CREATE OR REPLACE FUNCTION _shares_in(_tier line_tier, _count int) RETURNS line_share[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT line_share FROM line_share
        WHERE (kind, name, priority) = (_tier.kind, _tier.name, _tier.priority) AND arrival IS NOT NULL
          AND (tag, arrival) >= (_tier.clock, _tier.arrival)
        ORDER BY tag, arrival LIMIT _count);
END $$;

-- Stores a share as awake. One that was served lately pays for that with its own tag. Any other has saved
-- up no credit, and goes just before the first share that is past the tier's clock. So a newcomer does
-- not wait for a flood, and since it moves the clock on, a stream of newcomers cannot starve anyone.
CREATE OR REPLACE FUNCTION _wake_share(_share line_share) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _tier line_tier := _tier_of(_share);
    _line line_state := _line_of(_share.kind, _share.name);
    _next_tag float8;
BEGIN
    _share.arrival := nextval('tick');
    _share.tag := greatest(_tier.clock, CASE WHEN _share.lane = '' THEN _tier.unlaned_tag
                                             ELSE least(_share.tag, _tier.clock + _share.stride) END);
    IF _share.tag = _tier.clock THEN
        SELECT tag INTO _next_tag FROM line_share
        WHERE (kind, name, priority) = (_tier.kind, _tier.name, _tier.priority) AND arrival IS NOT NULL
          AND tag > _tier.clock
        ORDER BY tag, arrival LIMIT 1;
        IF FOUND THEN
            _share.tag := least(_next_tag, nullif(_tier.clock + _share.stride, _tier.clock));
            _share.arrival := _front(_share.arrival);
        END IF;
    END IF;
    PERFORM _store_share(_share);
    IF _tier.idle_since IS NOT NULL THEN
        _tier.idle_since := NULL;
        PERFORM _store_tier(_tier);
    END IF;
    IF (_line.priority >= _share.priority) IS NOT TRUE THEN
        _line.priority := _share.priority;
        PERFORM _store_line(_line);
    END IF;
END $$;

-- The tickets that have room kept for them.
CREATE OR REPLACE FUNCTION _calls_out(_line line_state) RETURNS SETOF wait LANGUAGE sql STABLE AS $$
    SELECT * FROM wait WHERE (kind, name) = (_line.kind, _line.name) AND turn = 'called' AND call > _line.call_floor
    ORDER BY call
$$;
