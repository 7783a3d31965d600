-- For `drain`, and for a test whose transaction will be rolled back; see storage/transport/lent.py.

-- Makes one call as if it were a transaction of its own: what would have happened at earlier commits happens
-- first, and an error is a value, which leaves the test's transaction whole.
--
-- Calls are numbered, in a setting that a rollback undoes along with them. If it does not stand at
-- _number - 1, nothing is done, and the reply says where it stands.
CREATE OR REPLACE FUNCTION _as_if_alone(_statement text, _arguments text[], _series text, _number int)
RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    _standing bigint := coalesce((_noted(_series))[1], 0);
    _triggers text := format('%1$I.at_commit, %1$I.announce', current_schema());
    _reply text;
BEGIN
    IF _standing <> _number - 1 THEN
        RETURN json_build_object('standing', _standing);
    END IF;
    EXECUTE format('SET CONSTRAINTS %1$s IMMEDIATE; SET CONSTRAINTS %1$s DEFERRED', _triggers);
    EXECUTE _statement INTO _reply USING _arguments;
    PERFORM _note(_series, ARRAY[_number]) WHERE _number IS NOT NULL;
    RETURN json_build_object('reply', _reply);
EXCEPTION WHEN OTHERS THEN
    RETURN json_build_object('error', ARRAY[SQLSTATE, SQLERRM]);
END $$;
CALL _entry_point('as_if_alone_v1');

-- An unfinished job that is older than the tests, unless the database's name says that it is for tests.
CREATE OR REPLACE FUNCTION _foreign_job(_queues text[], _age float8) RETURNS bigint LANGUAGE plpgsql AS $$
BEGIN
    IF current_database() ~* '(^|[^a-z])test(s|ing)?([^a-z]|$)' THEN
        RETURN NULL;
    END IF;
    RETURN (
        SELECT id FROM job WHERE enqueued_at < clock_timestamp() - _seconds(_age) AND id = (
            SELECT min(id) FROM (
                SELECT id, queue FROM scheduled UNION ALL SELECT id, queue FROM waiting
                UNION ALL SELECT id, queue FROM ready UNION ALL SELECT id, queue FROM running
            ) unfinished WHERE _queues IS NULL OR queue = ANY (_queues)));
END $$;
CALL _entry_point('foreign_job_v1');

-- Whether a drain would run any job besides these.
CREATE OR REPLACE FUNCTION _has_other_work(_ids bigint[], _skips_delays boolean) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    RETURN EXISTS (SELECT FROM ready WHERE id <> ALL (_ids)) OR EXISTS (
        SELECT FROM scheduled WHERE id <> ALL (_ids) AND (_skips_delays OR due_at <= clock_timestamp()));
END $$;
CALL _entry_point('has_other_work_v1');
