-- A worker's one round trip: record the runs that have finished, stage due jobs, and fetch new ones.
--
-- Locks are taken in this order, here and everywhere: a run's row, its job's row, lanes (by queue,
-- then key) with their waiting and ready rows, queues (by name). Scheduled rows and signals are
-- taken with SKIP LOCKED by whoever goes on to wait. A claim then takes its ready rows, and last of
-- all the locks on its rates' totals.

-- The common case, a whole batch in one statement. `refused` has the places of the fenced runs, and `released` is
-- as _end_jobs returns it.
CREATE OR REPLACE FUNCTION _complete_runs(
    _worker bigint, _completed json, OUT accepted bigint, OUT refused bigint[], OUT freed signal[], OUT released text
) LANGUAGE plpgsql AS $$
DECLARE
    _endings ending[];
BEGIN
    WITH finished AS (
        DELETE FROM running USING (
            SELECT held.ctid AS row, result FROM (
                SELECT unnest(ids) AS id, unnest(tokens) AS token, unnest(results) AS result
                FROM json_to_record(_completed) AS (ids bigint[], tokens bigint[], results text[])
            ) run
            CROSS JOIN LATERAL (SELECT ctid, token, worker_id FROM running WHERE id = run.id LIMIT 1) held
            WHERE held.token = run.token AND held.worker_id = _worker OFFSET 0
        ) owned
        WHERE running.ctid = owned.row RETURNING id, queue, lane, token, started_at, result
    )
    SELECT array_agg(_ending(id, queue, 'completed', result => result::json, token => token,
                             worker_id => _worker, started_at => started_at)),
           array_agg(_lane_signal(queue, lane, 1)) FILTER (WHERE lane IS NOT NULL), count(*)
    INTO _endings, freed, accepted FROM finished;
    released := _end_jobs(_endings, _may_release => true);
    IF accepted < json_array_length(_completed -> 'ids') THEN
        refused := ARRAY(
            SELECT place FROM json_to_record(_completed) AS done (ids bigint[], tokens bigint[]),
                              unnest(ids, tokens) WITH ORDINALITY AS run (id, token, place)
            WHERE _recorded_status(id, token, _worker) IS NULL);
    END IF;
END $$;

-- Claims up to _want jobs from _queues, which are sorted. `more` says that some were chosen and not started.
CREATE OR REPLACE FUNCTION _claim(
    _worker bigint, _queues text[], _floors jsonb, _want int, _lease float8, _round bigint, _cutoff bigint
) RETURNS claim LANGUAGE plpgsql AS $$
DECLARE
    _chosen record := _choose(_queues, _floors, _want, _round, _cutoff);
    _claim claim;
BEGIN
    _claim.claimed := 0;
    IF _chosen.rows <> '{}' THEN
        _claim := _start_runs(_chosen.rows, _worker, _lease, _chosen.is_rated);
    END IF;
    _claim.wake_at := _chosen.wake_at;
    _claim.contended := _chosen.contended;
    _claim.more := _claim.claimed < cardinality(_chosen.rows);
    RETURN _claim;
END $$;

-- The same among many queues, of which it locks only the _width best. At equal rank, those that come
-- first in _queues are preferred. It also reports what each queue has next afterwards.
CREATE OR REPLACE FUNCTION _claim_among(
    _worker bigint, _queues text[], _floors jsonb, _want int, _lease float8, _round bigint, _cutoff bigint,
    _width int
) RETURNS claim LANGUAGE plpgsql AS $$
DECLARE
    _upcoming next_up[] := _upcoming_in(_queues, _floors, _worker);
    _best record := _shortlist(_upcoming, least(_want, _width), _cutoff);
    _claim claim := _claim(_worker, _best.queues, _floors, _want, _lease, _round, _best.cutoff);
BEGIN
    _claim.upcoming := ARRAY(
        SELECT head FROM unnest(_upcoming) head WHERE queue <> ALL (_best.queues)
        UNION ALL
        -- It is looked at again soon. Until then, jobs that others are taking must not hold back other queues.
        SELECT CASE WHEN queue = ANY (_claim.contended) AND rank IS NOT NULL
                    THEN ROW(queue, NULL, clock_timestamp())::next_up ELSE head END
        FROM unnest(_upcoming_in(_best.queues, _floors, _worker)) head);
    _claim.more := _claim.more OR (_claim.claimed BETWEEN 1 AND _want - 1 AND _best.cutoff IS NOT NULL);
    IF _claim.claimed < _want THEN
        SELECT least(_claim.wake_at, min(due_at)) INTO _claim.wake_at FROM unnest(_claim.upcoming);
    END IF;
    RETURN _claim;
END $$;

-- _queues is sorted, or null for all. With _by_selector it is instead the worker's own choice, best first, and
-- _cutoff is the best rank among the queues that it left out. The reply is storage/calls/wire.py, Exchanged.
CREATE OR REPLACE FUNCTION _exchange(
    _worker bigint, _queues text[], _want int, _lease float8, _round bigint, _completed json,
    _outcomes json, _bookmark jsonb, _by_selector boolean = false, _cutoff bigint = NULL
) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    _few constant int := 8;
    _floors jsonb;
    _horizon bigint := 0;
    _note_floor bigint := 0;
    _alarm_floor timestamptz := '-infinity';
    _attended record;
    _done record;
    _released text;
    _accepted bigint := 0;
    _freed signal[];
    _freed_here signal[];
    _refused bigint[];
    _fates text[];
    _tick bigint;
    _visited text[];
    _many boolean;
    _first int;
    _queue text;
    _advanced record;
    _with_work text[] := '{}';
    _readied bigint[] := '{}';  -- in each of those
    _backlogs text[] := '{}';
    _more boolean;
    _claim claim;
    _committing boolean := CASE WHEN _want > 0 THEN _is_any_committing() ELSE false END;
BEGIN
    IF _bookmark ->> 'epoch' = _epoch() THEN
        _floors := _bookmark -> 'floors';
        _horizon := _bookmark -> 'horizon';
        _note_floor := coalesce((_bookmark -> 'note')::bigint, 0);
        _alarm_floor := _time_floor(_bookmark, 'alarm');
    END IF;

    IF _completed IS NOT NULL THEN
        _done := _complete_runs(_worker, _completed);
        _accepted := _done.accepted;
        _refused := _done.refused;
        _freed := _done.freed;
        _released := _done.released;
    END IF;
    IF _outcomes IS NOT NULL THEN
        _tick := nextval('tick');
        _fates := _finish_runs(_worker, _outcomes);
        PERFORM _stop_descendants(_tick);
    END IF;
    _attended := _attend_waits(_note_floor, _alarm_floor);  -- first, since it makes jobs due
    _more := (_attended.again_at <= clock_timestamp()) IS TRUE;

    _visited := coalesce(_queues, _queue_names(_few + 1));
    _many := _by_selector OR cardinality(_visited) > _few;
    IF _many THEN
        IF NOT _by_selector THEN
            _queues := _queues_with_work(_queues, _floors);
        END IF;
        _visited := ARRAY(SELECT unnest(_queues) COLLATE "C" UNION SELECT queue FROM unnest(_freed) ORDER BY 1);
    END IF;
    FOREACH _queue IN ARRAY _visited LOOP
        IF _freed IS NOT NULL THEN
            _freed_here := ARRAY(SELECT s FROM unnest(_freed) s WHERE s.queue = _queue);
        END IF;
        _advanced := _advance(_queue, _freed_here, _floors -> _queue, _horizon, _worker, _want);
        _advanced.readied := _advanced.readied + (_queue IS NOT DISTINCT FROM _released)::int;
        _more := _more OR _advanced.more;
        IF _advanced.backlog THEN
            _backlogs := _backlogs || _queue;
        END IF;
        IF _advanced.readied > 0 OR _advanced.more THEN
            _readied := _readied || _advanced.readied;
            _with_work := _with_work || _queue;
        END IF;
    END LOOP;

    IF _want = 0 THEN
        _claim.claimed := 0;
    ELSIF _by_selector THEN
        _claim := _claim_among(_worker, _queues, _floors, _want, _lease, _round, _cutoff, _few);
    ELSIF _many THEN
        _first := _round * least(_want, 64) % greatest(cardinality(_visited), 1) + 1;
        _claim := _claim_among(
            _worker, _visited[_first:] || _visited[:_first - 1], _floors, _want, _lease, _round, NULL, 64);
    ELSE
        _claim := _claim(_worker, _visited, _floors, _want, _lease, _round, NULL);
        IF _claim.claimed < _want THEN
            FOREACH _queue IN ARRAY _visited LOOP
                _claim.wake_at := least(_claim.wake_at, _next_due(_queue, _floors -> _queue));
            END LOOP;
        END IF;
    END IF;
    _more := _more OR _claim.more IS TRUE;

    -- Other workers hear of whatever this one made possible and did not take itself.
    FOREACH _queue IN ARRAY array_remove(_with_work || _attended.woken || _released, NULL) LOOP
        IF (_more OR _readied[array_position(_with_work, _queue)] > coalesce((_claim.claimed_from -> _queue)::bigint, 0))
           IS NOT FALSE THEN
            PERFORM _notify('work', _queue);
        END IF;
    END LOOP;
    IF _accepted > _claim.claimed THEN
        PERFORM _notify('work', name) FROM queue
        WHERE name = ANY (_visited) AND (_queue_limits(queue)).cap IS NOT NULL;
    END IF;

    RETURN json_build_object(
        'refused', _refused, 'fates', _fates, 'token', _claim.token, 'jobs', _claim.jobs,
        'ranks', _claim.ranks, 'more', _more, 'backlogs', _backlogs,
        'due_in', _seconds_in(least(_claim.wake_at, _attended.again_at) - clock_timestamp()),
        'committing', _committing, 'many_queues', _many, 'upcoming', CASE WHEN _by_selector THEN _describe_upcoming(_claim.upcoming) END);
END $$;
CALL _entry_point('exchange_v2');
