-- Takes every lock that this format needs before it changes anything, in the way that
-- 0002_all_locks.sql explains. The name sorts first.
--
-- The views come first, since they are replaced too, and a reader takes a view before its tables.
DO $$
DECLARE
    _views text[] := ARRAY(SELECT relname FROM pg_class WHERE relnamespace = to_regnamespace('@schema@') AND relkind = 'v'
                           ORDER BY starts_with(relname, '_'), relname);
    _tables text[] := _views || ARRAY[
        'job', 'scheduled', 'event', 'wait', 'step', 'dedup', 'worker', 'alarm', 'lane_state', 'tally', 'total', 'quota', 'draw',
        'quota_total', 'spent', 'lane', 'note', 'schema_version'];
    _table text;
BEGIN
    FOR _round IN 1..10 LOOP
        BEGIN
            FOREACH _table IN ARRAY _tables LOOP
                -- LOCK would also take all of a view's tables. This changes nothing, and takes the view alone.
                EXECUTE format(CASE WHEN _table = ANY (_views) THEN 'ALTER VIEW %I RESET (check_option)'
                                    ELSE 'LOCK TABLE %I' END, _table);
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
