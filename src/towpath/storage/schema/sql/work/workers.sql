-- The register of workers, their heartbeats, and the recovery of what they leave behind.

-- _id is given when a worker finds its row gone, as after a failover.
CREATE OR REPLACE FUNCTION _register_worker(_id bigint, _worker json) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    _cap int := _worker ->> 'global_concurrency';
    _queues text[];
    _queue text;
BEGIN
    PERFORM _check_sealing(CASE WHEN (_worker ->> 'has_cipher')::boolean THEN _seal_mark() ELSE 'clear' END);
    IF _id > (SELECT last_value - (NOT is_called)::int FROM worker_id) THEN
        PERFORM setval('worker_id', _id);
    END IF;
    INSERT INTO worker (
        id, host, pid, queues, types, schedules, concurrency, global_concurrency, lease, started_at,
        heartbeat_at, declared)
    SELECT coalesce(_id, nextval('worker_id')), host, pid, queues, types, schedules, concurrency,
           _cap, lease, clock_timestamp(), clock_timestamp(), declared
    FROM json_populate_record(NULL::worker, _worker)
    ON CONFLICT (id) DO UPDATE SET heartbeat_at = excluded.heartbeat_at
    RETURNING id, queues INTO _id, _queues;

    IF _cap IS NOT NULL THEN
        FOR _queue IN SELECT name FROM unnest(_queues) AS name ORDER BY name COLLATE "C" LOOP
            PERFORM _lock_queue(_queue);
            UPDATE queue SET worker_cap = _cap WHERE name = _queue;
        END LOOP;
    END IF;
    RETURN _id;
END $$;
CALL _entry_point('register_worker_v2');

-- Tells the other workers that this one is idle, so that they let it fetch first from these queues
-- (worker/fetching/cooldown.py). That is skipped for a queue with few workers, and for one with jobs that only
-- some workers can run. Returns whether it announced any queue.
CREATE OR REPLACE FUNCTION _announce_idle(_worker bigint, _queues text[]) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM _notify('idle', concat_ws(':', _worker, workers, served))
    FROM unnest(_queues) AS served CROSS JOIN LATERAL (
        SELECT count(*) AS workers FROM _online_worker WHERE queues IS NULL OR served = ANY (queues)
    ) fleet
    WHERE workers > 4 AND (
        SELECT true FROM scheduled WHERE queue = served AND unhandled IS NOT NULL ORDER BY unhandled LIMIT 1
    ) IS NULL;
    RETURN FOUND;
END $$;
CALL _entry_point('announce_idle_v1');

-- The (1-based) places of the runs that were lost or cancelled. It gives up rather than wait for a
-- table, as during CLUSTER or VACUUM FULL: the news can wait for the next beat, and the renewal
-- cannot. A run is not lost while its leases are renewed in time, so no cap rests on this.
CREATE OR REPLACE FUNCTION _news_of_runs(_worker bigint, _ids bigint[], _tokens bigint[]) RETURNS json
LANGUAGE plpgsql SET lock_timeout = '10ms' AS $$
BEGIN
    RETURN (
        SELECT json_build_object(
            'lost', coalesce(array_agg(place) FILTER (WHERE CASE WHEN NOT owned THEN
                _recorded_status(id, token, _worker) IS NULL END), '{}'),
            'cancelled', coalesce(array_agg(place) FILTER (WHERE owned AND cancelled), '{}'))
        FROM (
            SELECT *, _owns(id, token, _worker) AS owned,
                   (SELECT cancel_requested FROM job WHERE job.id = held.id) AS cancelled
            FROM unnest(_ids, _tokens) WITH ORDINALITY AS held (id, token, place) OFFSET 0
        ) checked);
EXCEPTION WHEN lock_not_available THEN
    RETURN '{"lost": [], "cancelled": []}';
END $$;

-- Renews all of a worker's leases by writing one row, its own, so it waits for nobody. Returns the
-- news of its runs, or null if the worker is not registered.
CREATE OR REPLACE FUNCTION _heartbeat(
    _worker bigint, _beat bigint, _ids bigint[], _tokens bigint[], _quarantined bigint[]
) RETURNS json LANGUAGE plpgsql AS $$
BEGIN
    UPDATE worker
    SET heartbeat_at = clock_timestamp(), tokens = ARRAY(SELECT DISTINCT unnest(_tokens)),
        quarantined = _quarantined, beat = _beat
    WHERE id = _worker AND beat <= _beat;  -- one that was held up on its way must not undo a later one
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;
    RETURN _news_of_runs(_worker, _ids, _tokens);
END $$;
CALL _entry_point('heartbeat_v3');

-- The ids and tokens of a worker's runs, among which it finds claims whose reply was lost.
CREATE OR REPLACE FUNCTION _runs_of(_worker bigint) RETURNS json LANGUAGE plpgsql AS $$
BEGIN
    RETURN to_json(ARRAY(SELECT ARRAY[id, token] FROM running WHERE worker_id = _worker));
END $$;
CALL _entry_point('runs_of_v1');

CREATE OR REPLACE FUNCTION _stop_worker(_worker bigint) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    UPDATE worker SET stopped_at = clock_timestamp() WHERE id = _worker;
    RETURN FOUND;
END $$;
CALL _entry_point('stop_worker_v1');

-- Takes back up to _limit runs whose leases have expired, and returns what became of them.
CREATE OR REPLACE FUNCTION _recover(_limit int) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    _rows tid[] := ARRAY(
        SELECT ctid FROM running r WHERE (SELECT expired FROM _run_lease WHERE id = r.id)
        LIMIT _limit FOR UPDATE SKIP LOCKED);
    _stopped stopped_run[];
    _settled settlement[];
    _tick bigint;
BEGIN
    WITH lost AS (
        -- Asked again, as a heartbeat may have come in since.
        DELETE FROM running r
        WHERE ctid = ANY (_rows) AND (SELECT expired FROM _run_lease WHERE id = r.id)
        RETURNING id, _stopped_run(
            r, CASE WHEN (SELECT r.id = ANY (quarantined) FROM worker WHERE id = r.worker_id)
                    THEN 'crashed_alone' ELSE 'crashed' END,
            error => format('Crashed: worker %s stopped renewing its lease', worker_id)) AS stopped
    )
    SELECT array_agg(stopped ORDER BY id) INTO _stopped FROM lost;
    IF _stopped IS NULL THEN
        RETURN '[]';
    END IF;
    _tick := nextval('tick');
    _settled := _settle_runs(_stopped);
    PERFORM _stop_descendants(_tick);
    RETURN to_json(ARRAY(
        SELECT json_build_object(
            'id', id, 'worker_id', (stopped).run.worker_id, 'type', type, 'status', status)
        FROM unnest(_settled)));
END $$;
CALL _entry_point('recover_v1');
