-- Deleting the jobs that have outlived their retention (retention.sql).
--
-- One walk goes along `ended` by age, as far as the shortest retention. A job that it cannot delete
-- is noted in `kept`, where an index finds it again when its time comes. So a job that is kept
-- longer than others costs one row, and is not read again on every pass.

-- Deletes those of _ids that may go, and notes the rest in `kept`.
CREATE OR REPLACE FUNCTION _prune_or_keep(_ids bigint[], _now timestamptz, _own float8, _given boolean)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _locked bigint[];
    _queues text[];
    _gone bigint[];
    _needed bigint[];
    _to_keep kept[];
    _put_off bigint[];
    _linked bigint[];
BEGIN
    IF cardinality(_ids) = 0 THEN
        RETURN;
    END IF;
    SELECT array_agg(j.id), array_agg(j.queue) INTO _locked, _queues FROM unnest(_ids) AS given (id)
    CROSS JOIN LATERAL (SELECT id, queue FROM job WHERE id = given.id FOR UPDATE SKIP LOCKED) j;
    _linked := _kept_for_edges(_locked);

    -- Read under the locks, since until then a job can be brought back, or come to be needed.
    WITH by_queue AS MATERIALIZED (
        SELECT queue, array_agg(id) AS ids, _retained_since(_now, _retention_of(queue, _own, _given)) AS since
        FROM unnest(_locked, _queues) AS locked (id, queue) GROUP BY queue
    ), judged AS MATERIALIZED (
        SELECT e.id, e.ended_at, queue, CASE
            WHEN e.ended_at >= since THEN 'early'
            WHEN e.id = ANY (_linked) OR _needed_by(e.id) IS NOT NULL THEN 'needed'
            -- Its followers look twice a second, and have yet to see its last output.
            WHEN e.ended_at > _now - interval '2 seconds' AND _last_output(e.id) IS NOT NULL THEN 'needed'
            ELSE 'gone' END AS fate
        FROM by_queue CROSS JOIN LATERAL unnest(ids) AS member (id)
        CROSS JOIN LATERAL (SELECT id, ended_at, status FROM ended WHERE id = member.id LIMIT 1) e
        WHERE e.status <> 'dlq'
    )
    SELECT array_agg(id) FILTER (WHERE fate = 'gone'), array_agg(id) FILTER (WHERE fate = 'needed'),
           array_agg(ROW(id, ended_at, 0, NULL, queue)::kept) FILTER (WHERE fate = 'early')
    INTO _gone, _needed, _to_keep FROM judged;
    IF _gone IS NOT NULL THEN
        PERFORM _forget(_gone);
    END IF;
    IF _needed IS NOT NULL THEN
        -- What they waited for need not stay with them.
        PERFORM _forget_waits(ARRAY(SELECT id FROM unnest(_needed) AS id WHERE NOT _may_run_again(id)));
    END IF;
    IF cardinality(_gone) = cardinality(_ids) THEN
        RETURN;
    END IF;

    _put_off := _needed || ARRAY(SELECT unnest(_ids) EXCEPT SELECT unnest(_locked));
    -- The wait grows fourfold up to a day, so a job that is needed for a week is looked at 15 times.
    _to_keep := _to_keep || ARRAY(
        SELECT ROW(later.id, e.ended_at, tries + 1,
                   _now + _seconds(least(2 * 4 ^ least(tries, 10), 86400)), j.queue)::kept
        FROM unnest(_put_off) AS later (id)
        CROSS JOIN LATERAL (SELECT ended_at FROM ended WHERE id = later.id LIMIT 1) e
        CROSS JOIN LATERAL (SELECT queue FROM job WHERE id = later.id LIMIT 1) j
        CROSS JOIN LATERAL (
            SELECT coalesce((SELECT tries FROM kept WHERE id = later.id), 0) AS tries OFFSET 0
        ) so_far);
    DELETE FROM kept WHERE id = ANY (_ids);
    INSERT INTO kept SELECT * FROM unnest(_to_keep);
END $$;

-- For jobs that another has stopped needing: pruning looks at them again on its next pass.
CREATE OR REPLACE FUNCTION _prune_soon(_ids bigint[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE kept SET retry_at = '-infinity' WHERE ctid = ANY (ARRAY(
        SELECT noted.ctid FROM unnest(_ids) AS given (id) CROSS JOIN LATERAL (
            SELECT ctid FROM kept WHERE id = given.id AND tries > 0 FOR UPDATE SKIP LOCKED
        ) noted));
END $$;

-- Moves a walk on by up to _limit jobs that ended before _end, and returns those that are not in
-- `kept`. Once it has got there, it goes back to _restart if it is past that.
CREATE OR REPLACE FUNCTION _walk_ended(
    _walk text, _end timestamptz, _restart timestamptz, _limit int, OUT ids bigint[], OUT more boolean
) LANGUAGE plpgsql AS $$
DECLARE
    _from timestamptz;
    _at timestamptz;
    _row tid;
BEGIN
    -- It starts afresh if the clock has stepped back behind it.
    SELECT ended_at, ended_row INTO _from, _row FROM prune_cursor
    WHERE walk = _walk AND ended_at <= clock_timestamp();
    _from := coalesce(_from, '-infinity');
    SELECT coalesce(array_agg(id) FILTER (WHERE (SELECT true FROM kept WHERE id = step.id) IS NULL), '{}'),
           count(*) = _limit, max(ended_at), (array_agg(ctid))[_limit]
    INTO ids, more, _at, _row
    FROM (
        SELECT ctid, id, ended_at FROM ended
        -- Jobs that end together have the same time, and the index then orders them by their rows.
        WHERE status <> 'dlq' AND ended_at >= _from AND ended_at < _end AND (ended_at > _from OR ctid > _row)
        ORDER BY ended_at LIMIT _limit
    ) step;
    INSERT INTO prune_cursor (walk, ended_at, ended_row)
    -- A process with a longer retention has an earlier _end, and must not undo another's progress.
    VALUES (_walk, CASE WHEN more THEN _at ELSE least(greatest(_from, _end), _restart) END,
            coalesce(_row, '(0,0)'))
    ON CONFLICT (walk) DO UPDATE SET ended_at = excluded.ended_at, ended_row = excluded.ended_row;
END $$;

-- Up to _limit jobs in `kept` whose time has come, by their queues' retentions as they are now.
CREATE OR REPLACE FUNCTION _kept_long_enough(_now timestamptz, _own float8, _given boolean, _limit int)
RETURNS bigint[] LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(
        WITH RECURSIVE queues AS (
            (SELECT queue FROM kept WHERE retry_at IS NULL ORDER BY queue LIMIT 1)
            UNION ALL
            SELECT (SELECT queue FROM kept WHERE retry_at IS NULL AND queue > queues.queue
                    ORDER BY queue LIMIT 1)
            FROM queues WHERE queue IS NOT NULL
        )
        SELECT outlived.id FROM queues CROSS JOIN LATERAL (
            SELECT id FROM kept
            WHERE retry_at IS NULL AND queue = queues.queue
              AND ended_at < (SELECT _retained_since(_now, _retention_of(queues.queue, _own, _given)))
            ORDER BY ended_at LIMIT _limit
        ) outlived
        UNION ALL
        (SELECT id FROM kept WHERE retry_at <= _now ORDER BY retry_at LIMIT _limit)
        LIMIT _limit);
END $$;

-- Returns whether more is left. _own is the caller's own retention, or null if it has none.
CREATE OR REPLACE FUNCTION _prune_jobs(_own float8, _given boolean, _limit int) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := clock_timestamp();
    _end timestamptz := _retained_since(_now, _shortest_retention(_own, _given));
    _settled timestamptz := _now - interval '2 seconds';  -- an ending commits just after its time
    _ids bigint[];
    _walked record;
BEGIN
    IF _end = '-infinity' OR NOT pg_try_advisory_xact_lock(_lock_key('pruning', '')) THEN
        RETURN false;
    END IF;
    _ids := _kept_long_enough(_now, _own, _given, _limit);
    PERFORM _prune_or_keep(_ids, _now, _own, _given);
    IF cardinality(_ids) = _limit THEN
        RETURN true;
    END IF;

    _walked := _walk_ended('ahead', _end, _settled, _limit - cardinality(_ids));
    PERFORM _prune_or_keep(_walked.ids, _now, _own, _given);
    IF _walked.more THEN
        RETURN true;
    END IF;

    -- A long transaction can commit an ending behind that walk. A second one goes round and round
    -- to find those, by a few jobs a pass, and hurries only while it is finding some.
    _walked := _walk_ended('behind', _end, '-infinity', least(_limit, 100));
    PERFORM _prune_or_keep(_walked.ids, _now, _own, _given);
    RETURN _walked.more AND cardinality(_walked.ids) > 0;
END $$;
CALL _entry_point('prune_jobs_v2');
