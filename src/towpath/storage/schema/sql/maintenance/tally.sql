-- Keeping `tally` short, since stats() reads all of it.

-- Adds up to _limit rows to the totals, and returns whether more remain.
CREATE OR REPLACE FUNCTION _fold_tally(_limit int) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    _count int;
BEGIN
    WITH folded AS (
        DELETE FROM tally WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM tally ORDER BY queue LIMIT _limit FOR UPDATE SKIP LOCKED
        )) RETURNING *
    ), totals AS (
        INSERT INTO total AS old (queue, unfinished, retrying, dlq, completed, cancelled)
        SELECT queue, sum(unfinished), sum(retrying), sum(dlq), sum(completed), sum(cancelled)
        FROM folded GROUP BY queue ORDER BY queue
        ON CONFLICT (queue) DO UPDATE
        SET unfinished = old.unfinished + excluded.unfinished, dlq = old.dlq + excluded.dlq,
            retrying = old.retrying + excluded.retrying,
            completed = old.completed + excluded.completed,
            cancelled = old.cancelled + excluded.cancelled, changed_at = excluded.changed_at
    ), named AS (
        -- An enqueue may have seen a name that _drop_unused has deleted since.
        INSERT INTO queue_name (name) SELECT queue FROM folded GROUP BY queue
        HAVING (SELECT name FROM queue_name WHERE name = queue LIMIT 1) IS NULL
    ), minutes AS (
        INSERT INTO activity AS old (minute, queue, started, completed, failures, waited)
        SELECT date_trunc('minute', at), queue, sum(started), sum(completed), sum(failures), sum(waited)
        FROM folded WHERE started + completed + failures > 0 GROUP BY 1, 2 ORDER BY 1, 2
        ON CONFLICT (minute, queue) DO UPDATE
        SET started = old.started + excluded.started, completed = old.completed + excluded.completed,
            failures = old.failures + excluded.failures, waited = old.waited + excluded.waited
    )
    SELECT count(*) INTO _count FROM folded;
    RETURN _count = _limit;
END $$;
CALL _entry_point('fold_tally_v1');

-- With no worker or scheduler running, nothing folds. So about one enqueue in a thousand merges the
-- rows that the last ones have left. It reads only the pages around its own row, and passes over
-- locked rows as folding does, so nobody waits. It runs as the owner, as producers cannot delete.
CREATE OR REPLACE FUNCTION _merge_enqueue_tallies(_queue text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT AS $$
DECLARE
    _page bigint;
    _first tid;
    _last tid;
BEGIN
    -- Under an older snapshot, meeting a folded row would fail the caller's transaction.
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        RETURN;
    END IF;
    INSERT INTO tally (queue) VALUES (_queue) RETURNING (ctid::text::point)[0] INTO _page;
    _first := format('(%s,0)', greatest(_page - 64, 0));
    _last := format('(%s,0)', _page + 64);
    WITH merged AS (
        DELETE FROM tally WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM tally
            WHERE ctid >= _first AND ctid < _last AND unfinished >= 0
              AND (retrying, dlq, completed, cancelled, started, failures) = (0, 0, 0, 0, 0, 0)
            FOR UPDATE SKIP LOCKED
        )) RETURNING queue, unfinished
    )
    INSERT INTO tally (queue, unfinished) SELECT queue, sum(unfinished) FROM merged GROUP BY queue;
END $$;

-- Called after an enqueue that has stored _count jobs, among them one in _queue.
CREATE OR REPLACE FUNCTION _tidy_tally(_queue text, _count int) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    -- A prime, so that no regular pattern of enqueues always misses it.
    IF _queue IS NOT NULL AND currval('tick') % 1009 < _count THEN
        PERFORM _merge_enqueue_tallies(_queue);
    END IF;
END $$;
