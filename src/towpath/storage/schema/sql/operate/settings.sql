-- What an operator sets on lanes and queues. In _changes, a key that is absent is left as it is,
-- and a null clears it.

-- Once this commits, no claim that went by the old settings is still in flight.
CREATE OR REPLACE FUNCTION _lock_queue(_queue text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(_lock_key('queue', _queue));
    INSERT INTO queue (name) VALUES (_queue) ON CONFLICT DO NOTHING;
    INSERT INTO queue_name (name) SELECT _queue WHERE NOT EXISTS (SELECT FROM queue_name WHERE name = _queue);
    PERFORM _notify('work', _queue);
END $$;

CREATE OR REPLACE FUNCTION _set_queue(_queue text, _changes jsonb) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM _lock_queue(_queue);
    UPDATE queue SET (cap, rate_limit, rate_per, paused, require_ordering, retention) = (
        SELECT cap, rate_limit, rate_per, paused, require_ordering, retention
        FROM jsonb_populate_record(queue, _changes)
    ) WHERE name = _queue;
    -- A worker's cap outlives the worker, so this is also the way to be rid of one.
    UPDATE queue SET worker_cap = NULL
    WHERE name = _queue AND _changes -> 'cap' = 'null' AND NOT EXISTS (
        SELECT FROM _online_worker WHERE global_concurrency IS NOT NULL AND _queue = ANY (queues));
    RETURN true;
END $$;
CALL _entry_point('set_queue_v1');

CREATE OR REPLACE FUNCTION _set_lane(_queue text, _key text, _changes jsonb) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    IF _changes -> 'paused' = 'false' THEN
        DELETE FROM blocker WHERE queue = _queue AND lane = _key;
    END IF;
    PERFORM _lock_lanes(_queue, ARRAY[_key]);
    UPDATE lane SET (cap, rate_limit, rate_per, paused) = (
        SELECT cap, rate_limit, rate_per, paused FROM jsonb_populate_record(lane, _changes)
    ) WHERE queue = _queue AND key = _key;
    PERFORM _admit(_queue, ARRAY[_lane_signal(_queue, _key, 0)], 0);
    PERFORM _notify('work', _queue);
    RETURN true;
END $$;
CALL _entry_point('set_lane_v1');
