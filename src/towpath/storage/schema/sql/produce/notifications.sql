-- Telling workers of new jobs without making the application's transactions commit one at a time.
--
-- NOTIFY holds a lock on the whole server until its commit has been flushed. So of the transactions that are
-- committing jobs of one queue, only one notifies. The others are still committing when its notification arrives, or
-- have committed by then. A worker that finds any still at it therefore looks again.

-- Every deferred trigger runs as the owner. Before PostgreSQL 18 it would otherwise run as whoever commits, who
-- may have called through a SECURITY DEFINER function, and have no right to this schema.
CREATE OR REPLACE FUNCTION _announce() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT AS $$
DECLARE
    _count int := coalesce(nullif(current_setting('towpath.announced', true), '')::int, 0);
BEGIN
    IF NOT _may_notify() THEN
        RETURN NULL;
    END IF;
    PERFORM set_config('towpath.announced', (_count + 1)::text, true);
    -- A lock for each of thousands of queues could fill the server's table of locks.
    IF (CASE WHEN _count >= 32 OR NOT pg_try_advisory_xact_lock_shared(_lock_key('notify', '')) THEN true
             ELSE pg_try_advisory_xact_lock(_lock_key('notify', NEW.queue)) END) THEN
        PERFORM _notify('work', NEW.queue);
    END IF;
    RETURN NULL;
END $$;

DO $$
BEGIN
    IF NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = 'tally'::regclass) THEN
        CREATE CONSTRAINT TRIGGER announce AFTER INSERT ON tally DEFERRABLE INITIALLY DEFERRED
        FOR EACH ROW WHEN (NEW.announce) EXECUTE FUNCTION _announce();
    END IF;
END $$;

-- Whether a transaction is committing jobs just now. Ask before looking for jobs.
CREATE OR REPLACE FUNCTION _is_any_committing() RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    _key bigint := _lock_key('notify', '');
BEGIN
    -- A lock of the session, since one of the transaction could not be let go at once.
    RETURN CASE WHEN pg_try_advisory_lock(_key) THEN NOT pg_advisory_unlock(_key) ELSE true END;
END $$;

-- Passes on notifications that a worker was to act on, and cannot.
CREATE OR REPLACE FUNCTION _notify_work(_queues text[]) RETURNS bigint LANGUAGE sql AS $$
    SELECT count(_notify('work', queue)) FROM unnest(_queues) AS queue
$$;
CALL _entry_point('notify_work_v1');

-- Lets a listener learn whether notifications can reach it at all.
CREATE OR REPLACE FUNCTION _probe(_channel text) RETURNS boolean LANGUAGE sql AS $$
    SELECT pg_notify(_channel, '') IS NULL
$$;
CALL _entry_point('probe_v1');
