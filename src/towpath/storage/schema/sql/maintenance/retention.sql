-- How long completed and cancelled jobs are kept. It is stored, so that no process deletes jobs
-- sooner than the program that runs them has asked. All of these times are in seconds.

-- Stores a program's retention for the queues that it serves, or for all if _queues is null.
-- A value that was given is never replaced by a default.
CREATE OR REPLACE FUNCTION _store_retention(_queues text[], _seconds float8, _given boolean)
RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(_lock_key('retention', ''));
    INSERT INTO retention AS old (queue, seconds, given)
    SELECT queue, _seconds, _given FROM unnest(coalesce(_queues, '{""}')) AS queue
    ON CONFLICT (queue) DO UPDATE SET seconds = _seconds, given = _given
    WHERE _given >= old.given AND (old.seconds, old.given) <> (_seconds, _given);
    IF _queues IS NULL THEN
        -- What a worker of one queue once stored must not undercut a later word on all of them.
        DELETE FROM retention WHERE queue <> '' AND seconds <= _seconds AND given <= _given;
    END IF;
    RETURN true;
END $$;
CALL _entry_point('store_retention_v1');

-- A queue's retention, for a process whose own is _own. The first of these that there is decides:
--   an operator's;
--   the stored one, or the process's own if that is longer;
--   the process's own, if it was given and is no mere default;
--   for good.
CREATE OR REPLACE FUNCTION _retention_of(_queue text, _own float8, _given boolean) RETURNS float8
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce(
        (SELECT q.retention FROM queue q WHERE name = _queue),
        (SELECT greatest(seconds, _own) FROM retention WHERE queue = ANY (ARRAY[_queue, ''])
         ORDER BY given DESC, queue DESC LIMIT 1),
        CASE WHEN _given THEN _own END,
        'infinity');
END $$;

CREATE OR REPLACE FUNCTION _shortest_retention(_own float8, _given boolean) RETURNS float8
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN least(
        (SELECT min(q.retention) FROM queue q),
        (SELECT min(_retention_of(queue, _own, _given)) FROM retention),
        _retention_of('', _own, _given));
END $$;

-- Jobs that ended before this have outlived _retention.
CREATE OR REPLACE FUNCTION _retained_since(_now timestamptz, _retention float8) RETURNS timestamptz
LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN _retention = 'infinity' THEN '-infinity' ELSE _now - _seconds(_retention) END
$$;
