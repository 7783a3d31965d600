-- A quota's sliding windows: how full each is, and when it will have room.

-- A provider counts a call when it arrives, which is some time after its grant. So a grant counts as if it
-- were made at the end of its block, or this much later if the block lasts longer.
CREATE OR REPLACE FUNCTION _margin(_per float8) RETURNS interval
LANGUAGE sql IMMUTABLE AS $$ SELECT _seconds(least(_per / 4, 2)) $$;

CREATE OR REPLACE FUNCTION _quota_windows(_quota text) RETURNS quota_window[] LANGUAGE plpgsql STABLE AS $$
DECLARE
    _now timestamptz := clock_timestamp();
    _line line_state := _line_of('quota', _quota);
    _window quota_window;
    _windows quota_window[] := '{}';
    _last draw;
BEGIN
    FOR _window IN
        SELECT quota, unit, coalesce(override_limit, rate_limit), coalesce(override_per, rate_per),
               rate_limit, override_limit IS NOT NULL, 0, _now - _seconds(coalesce(override_per, rate_per)),
               CASE WHEN _line.call_floor IS NULL THEN 0 ELSE (
                   SELECT coalesce(sum((wanted -> unit)::numeric), 0) FROM _calls_out(_line) WHERE promised_until > _now) END,
               _line.priority IS NOT NULL
        FROM quota_limit WHERE quota = _quota ORDER BY unit
    LOOP
        SELECT * INTO _last FROM draw WHERE (quota, unit) = (_quota, _window.unit) ORDER BY id DESC LIMIT 1;
        IF _last.at > _window.left_by THEN
            -- Only the rows that have left since the last call are read, unless the span or the clock has
            -- changed, or some of those rows may be gone.
            _window.used := CASE WHEN _last.per = _window.per AND _last.left_by <= _window.left_by
                                      AND _draw_expiry(_last.left_by, _last.per) > _now THEN _last.used - (
                SELECT coalesce(sum(amount), 0) FROM (
                    SELECT amount FROM draw WHERE (quota, unit) = (_quota, _window.unit)
                    AND at > _last.left_by AND at <= _window.left_by ORDER BY at) gone
            ) ELSE (SELECT sum(amount) FROM draw WHERE (quota, unit) = (_quota, _window.unit) AND at > _window.left_by) END;
        END IF;
        _windows := _windows || _window;
    END LOOP;
    RETURN _windows;
END $$;

-- By then a later row has taken this one out of `used`, or the whole window is empty.
CREATE OR REPLACE FUNCTION _draw_expiry(_at timestamptz, _per float8) RETURNS timestamptz
LANGUAGE sql STABLE AS $$ SELECT _at + _seconds(2 * _per) + _margin(_per) $$;

-- Appends a row with the new sum for each window. _granted is what this call has added to them.
CREATE OR REPLACE FUNCTION _store_windows(_id bigint, _windows quota_window[], _granted numeric[])
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := clock_timestamp();
    _window quota_window;
BEGIN
    -- After a change of span, or a clock that stepped back, the rows must last just as long as they count.
    FOR _window IN
        SELECT given.* FROM unnest(_windows) given CROSS JOIN LATERAL (
            SELECT per, at FROM draw WHERE (quota, unit) = (given.quota, given.unit) ORDER BY id DESC LIMIT 1
        ) last WHERE last.per <> given.per OR last.at > _now + _margin(given.per)
    LOOP
        UPDATE draw SET at = least(at, _now + _margin(_window.per)),
                        expires_at = _draw_expiry(least(at, _now + _margin(_window.per)), _window.per)
        WHERE (quota, unit) = (_window.quota, _window.unit) AND at > _window.left_by;
    END LOOP;
    INSERT INTO draw (quota, unit, id, at, expires_at, per, amount, used, left_by)
    SELECT quota, unit, _id, _now + _margin(per), _draw_expiry(_now + _margin(per), per), per,
           coalesce(_granted[ordinality], 0), used, left_by
    FROM unnest(_windows) WITH ORDINALITY;
END $$;

-- Corrects earlier grants. A correction counts in a window as long as its grant does.
CREATE OR REPLACE FUNCTION _correct_draws(_windows quota_window[], _corrections json) RETURNS quota_window[]
LANGUAGE plpgsql AS $$
DECLARE
    _change record;
    _at timestamptz;
BEGIN
    FOR _change IN
        SELECT ordinality AS slot, given.* FROM unnest(_windows) WITH ORDINALITY AS known
        JOIN json_to_recordset(_corrections) AS given (quota text, unit text, draw bigint, amount numeric)
          ON (given.quota, given.unit) = (known.quota, known.unit)
    LOOP
        UPDATE draw SET amount = amount + _change.amount
        WHERE (quota, unit, id) = (_change.quota, _change.unit, _change.draw) RETURNING at INTO _at;
        IF _at > (_windows[_change.slot]).left_by THEN
            _windows[_change.slot].used := (_windows[_change.slot]).used + _change.amount;
        END IF;
    END LOOP;
    RETURN _windows;
END $$;

-- Moves the amounts of blocks that have ended within their margin to a row that counts from now. Call
-- _store_windows afterwards, since the newest row must have the sum.
CREATE OR REPLACE FUNCTION _end_blocks(_id bigint, _ended json) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := clock_timestamp();
BEGIN
    WITH moved AS (
        UPDATE draw SET amount = amount - part FROM (
            SELECT early.ctid AS draw_row, greatest(least(given.amount, early.amount), 0) AS part
            FROM json_to_recordset(_ended) AS given (quota text, unit text, draw bigint, amount numeric)
            CROSS JOIN LATERAL (
                SELECT ctid, amount, at FROM draw WHERE (quota, unit, id) = (given.quota, given.unit, given.draw) LIMIT 1
            ) early WHERE at > _now OFFSET 0
        ) ended WHERE ctid = draw_row RETURNING quota, unit, per, expires_at, part
    )
    INSERT INTO draw (quota, unit, id, at, expires_at, per, amount, used)
    SELECT quota, unit, _id, _now, max(expires_at), max(per), sum(part), 0 FROM moved GROUP BY quota, unit;
END $$;

-- When enough will have left the window for _amount to fit. After _most rows it settles for an earlier time.
CREATE OR REPLACE FUNCTION _room_at(_window quota_window, _amount numeric, _most int = NULL)
RETURNS timestamptz LANGUAGE plpgsql STABLE AS $$
DECLARE
    _excess numeric := _window.used + _amount - _window.rate_limit;
    _at timestamptz;
    _freed numeric;
BEGIN
    IF _excess <= 0 THEN
        RETURN clock_timestamp();
    END IF;
    FOR _at, _freed IN
        SELECT at, amount FROM draw WHERE (quota, unit) = (_window.quota, _window.unit) AND at > _window.left_by
        ORDER BY at LIMIT _most
    LOOP
        _excess := _excess - _freed;
        IF _excess <= 0 THEN
            RETURN _at + _seconds(_window.per);
        END IF;
    END LOOP;
    -- Otherwise it needs room that has only just been granted, or promised.
    RETURN coalesce(CASE WHEN _most IS NOT NULL THEN _at END, clock_timestamp()) + _seconds(_window.per);
END $$;
