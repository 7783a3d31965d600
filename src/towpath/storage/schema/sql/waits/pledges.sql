-- Steps and checkpoints that commit with a handler's own transaction. As with a completion
-- (work/fenced.sql), the transaction only leaves a note, which a trigger acts on at commit. So a frozen
-- handler holds no lock that its job's next run needs, and once the job is recovered the commit fails.

-- Whether this transaction can see the run, and whether it has the step already, if one is named.
CREATE OR REPLACE FUNCTION _before_pledge(_id bigint, _token bigint, _worker bigint, _name text, _occurrence int)
RETURNS json LANGUAGE plpgsql AS $$
BEGIN
    RETURN json_build_array(
        _owns(_id, _token, _worker),
        CASE WHEN _name = '' THEN false ELSE
            EXISTS (SELECT FROM journal WHERE (job_id, kind, name, occurrence, status) = (_id, 'step', _name, _occurrence, 'ok'))
            OR EXISTS (SELECT FROM pledge WHERE job_id = _id AND entry -> 0 ->> 'name' = _name
                                            AND (entry -> 0 ->> 'occurrence')::int = _occurrence) END);
END $$;
CALL _entry_point('before_pledge_v1');

-- Both return the transaction's id.
CREATE OR REPLACE FUNCTION _pledge_step(_id bigint, _token bigint, _worker bigint, _entry json, _value text)
RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO pledge (job_id, token, worker_id, entry, value) VALUES (_id, _token, _worker, _entry, _value);
    RETURN pg_current_xact_id();
END $$;
CALL _entry_point('pledge_step_v1');

CREATE OR REPLACE FUNCTION _pledge_checkpoint(
    _id bigint, _token bigint, _worker bigint, _cursor json, _group text, _jobs json, _payloads text,
    _dedup boolean, _dependent boolean
) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    _added json;
BEGIN
    _added := to_json(_store_linked(_jobs, _payloads, _dedup, _dependent, CASE WHEN _group IS NOT NULL THEN _id END));
    INSERT INTO pledge (job_id, token, worker_id, cursor, group_name, children)
    VALUES (_id, _token, _worker, _cursor, _group, _added);
    RETURN json_build_array(pg_current_xact_id()::text, _added);
EXCEPTION WHEN SQLSTATE 'TP001' THEN
    RETURN json_build_array('', json_build_object('refusal', SQLERRM));
END $$;
CALL _entry_point('pledge_checkpoint_v1', '_cursor::text');

CREATE OR REPLACE FUNCTION _commit_pledge() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT AS $$
DECLARE
    _added record;
BEGIN
    DELETE FROM pledge WHERE ctid = NEW.ctid;
    IF NEW.job_id = ANY (_noted('completed')) THEN
        RETURN NULL;
    END IF;
    PERFORM _fence(NEW.job_id, NEW.token, NEW.worker_id);
    IF NEW.entry IS NOT NULL THEN
        PERFORM _write_entries(ARRAY[NEW.job_id], NEW.entry, ARRAY[NEW.value]);
        RETURN NULL;
    ELSIF NEW.group_name IS NOT NULL THEN
        SELECT * INTO _added FROM json_to_record(NEW.children) AS (ids bigint[], duplicates int[]);
        PERFORM _link_children(NEW.job_id, NEW.group_name, false, _added.ids, _added.duplicates, true, true);
    END IF;
    PERFORM _store_cursor(NEW.job_id, NEW.token, NEW.worker_id, NEW.cursor, NEW.children);
    RETURN NULL;
END $$;

DO $$
BEGIN
    IF NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = 'pledge'::regclass) THEN
        CREATE CONSTRAINT TRIGGER at_commit AFTER INSERT ON pledge
        DEFERRABLE INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION _commit_pledge();
    END IF;
END $$;

-- The caller's own is left out. That is a test's, in which `drain` runs the job.
CREATE OR REPLACE FUNCTION _open_transactions(_ids text[]) RETURNS text[] LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(SELECT id FROM unnest(_ids) AS id
                 WHERE pg_xact_status(id::xid8) = 'in progress' AND id::xid8 IS DISTINCT FROM pg_current_xact_id_if_assigned());
END $$;
CALL _entry_point('open_transactions_v1');
