-- Takes every lock that this format needs before it changes anything, in the way that
-- 0002_all_locks.sql explains. The name sorts first.
DO $$
DECLARE
    _tables text[] := ARRAY[
        'job', 'scheduled', 'event', 'wait', 'step', 'dedup', 'worker', 'alarm', 'lane_state', 'tally', 'total', 'quota', 'draw',
        'quota_total', 'note', 'schema_version'];
    _table text;
BEGIN
    FOR _round IN 1..10 LOOP
        BEGIN
            FOREACH _table IN ARRAY _tables LOOP
                EXECUTE format('LOCK TABLE %I', _table);
            END LOOP;
            RETURN;
        EXCEPTION WHEN lock_not_available THEN
            IF _table = _tables[1] OR _round = 10 THEN
                RAISE;
            END IF;
            _tables := _table || array_remove(_tables, _table);
        END;
    END LOOP;
END $$;
