-- The small pieces that every topic uses. Names that begin with an underscore are private, like the
-- tables. docs/explanation/tables.md shows the tables, and architecture.md beside it has a glossary.
--
-- Two habits recur in all of these files. `LATERAL (... LIMIT 1)` looks rows up one by one through
-- an index, whatever the statistics say. `OFFSET 0` keeps the planner from merging a subquery into
-- its parent, which would repeat its expressions or change the order of a join.
--
-- Where every job passes, there is a third. A function is called in an assignment or a condition, even for no
-- value, since PERFORM and SELECT start the executor, which costs more than a small function does.

-- A cap and a rate, as a lane or a queue has them. Either may be null.
DROP TYPE IF EXISTS limits CASCADE;
CREATE TYPE limits AS (cap int, rate_limit int, rate_per float8);

CREATE OR REPLACE FUNCTION _limits(cap int, rate_limit int, rate_per float8) RETURNS limits
LANGUAGE sql IMMUTABLE AS $$ SELECT ROW(cap, rate_limit, rate_per)::limits $$;

-- An operator's cap and rate each win over the one that a job or a worker asked for.
CREATE OR REPLACE FUNCTION _overridden(_asked limits, _override limits) RETURNS limits
LANGUAGE sql IMMUTABLE AS $$
    SELECT _limits(cap => coalesce(_override.cap, _asked.cap),
                   rate_limit => coalesce(_override.rate_limit, _asked.rate_limit),
                   rate_per => coalesce(_override.rate_per, _asked.rate_per))
$$;

CREATE OR REPLACE FUNCTION _queue_limits(_settings queue) RETURNS limits LANGUAGE sql IMMUTABLE AS $$
    SELECT _limits(cap => coalesce(_settings.cap, _settings.worker_cap),
                   rate_limit => _settings.rate_limit, rate_per => _settings.rate_per)
$$;

CREATE OR REPLACE FUNCTION _seconds(_count float8) RETURNS interval
LANGUAGE sql IMMUTABLE AS $$ SELECT _count * interval '1 second' $$;

CREATE OR REPLACE FUNCTION _seconds_in(_span interval) RETURNS float8
LANGUAGE sql IMMUTABLE AS $$ SELECT date_part('epoch', _span) $$;

-- Lower ranks start first. A job whose run was cut short goes ahead of others of its priority.
CREATE OR REPLACE FUNCTION _rank(_priority int, _cut_short boolean = false) RETURNS bigint
LANGUAGE sql IMMUTABLE AS $$ SELECT _priority::bigint * -2 - _cut_short::int $$;

-- The same place in line, but ahead of every job that has not had a slot yet.
CREATE OR REPLACE FUNCTION _front(_position bigint) RETURNS bigint LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN _position > 0 THEN _position - (1::bigint << 62) ELSE _position END
$$;

CREATE OR REPLACE FUNCTION _lock_key(_kind text, _name text) RETURNS bigint
LANGUAGE sql STABLE AS $$ SELECT hashtextextended(current_schema() || '/' || _kind || '/' || _name, 0) $$;

CREATE OR REPLACE FUNCTION _may_notify() RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT coalesce(nullif(current_setting('towpath.notify', true), '')::boolean, true)
$$;

-- Whether this call is all that its transaction does (protocol.sql), and not part of a caller's.
CREATE OR REPLACE FUNCTION _is_own_transaction() RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT current_setting('towpath.own', true) IS NOT DISTINCT FROM 'on'
$$;

-- Lists of jobs that last as long as the transaction. They are kept in settings, since serializable
-- transactions that read a table where others insert would fail each other.
CREATE OR REPLACE FUNCTION _list_name(_list text) RETURNS text
LANGUAGE sql STABLE AS $$ SELECT 'towpath.' || _list || md5(current_schema()) $$;

CREATE OR REPLACE FUNCTION _noted(_list text) RETURNS bigint[] LANGUAGE sql STABLE AS $$
    SELECT coalesce(nullif(current_setting(_list_name(_list), true), ''), '{}')::bigint[]
$$;

CREATE OR REPLACE FUNCTION _note(_list text, _ids bigint[]) RETURNS void
LANGUAGE sql AS $$ SELECT set_config(_list_name(_list), _ids::text, true) $$;

-- A run's token rises with `tick`, and its last bits are random. So one that a worker still holds is not
-- given out again after a restore has set the sequence back.
CREATE OR REPLACE FUNCTION _token_at(_tick bigint) RETURNS bigint
LANGUAGE sql IMMUTABLE AS $$ SELECT _tick * 65536 $$;

CREATE OR REPLACE FUNCTION _new_token() RETURNS bigint
LANGUAGE sql AS $$ SELECT _token_at(nextval('tick')) + floor(random() * 65536)::int $$;

-- It had not begun its work by its `expires_at`.
CREATE OR REPLACE FUNCTION _has_expired(_job job, _now timestamptz) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$ SELECT _job.expires_at <= _now AND _job.runs = coalesce(_job.queued_runs, 0) $$;

CREATE OR REPLACE FUNCTION _now() RETURNS timestamptz LANGUAGE sql AS $$ SELECT clock_timestamp() $$;
CALL _entry_point('now_v1');

-- A notification only saves time: workers also poll.
CREATE OR REPLACE FUNCTION _notify(_kind text, _subject text) RETURNS void LANGUAGE sql AS $$
    SELECT CASE WHEN _may_notify() THEN pg_notify(current_schema(), _kind || ':' || _subject) END
$$;

CREATE OR REPLACE FUNCTION _signal(_queue text, _lane text, _freed int) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF _lane IS NOT NULL THEN
        INSERT INTO signal (id, queue, lane, freed) VALUES (nextval('tick'), _queue, _lane, _freed);
    END IF;
    PERFORM _notify('work', _queue);
END $$;

CREATE OR REPLACE FUNCTION _is_unfinished(_id bigint) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN EXISTS (SELECT FROM job WHERE id = _id) AND NOT EXISTS (SELECT FROM ended WHERE id = _id);
END $$;

-- The client turns these SQLSTATEs into its own exceptions.
CREATE OR REPLACE FUNCTION _refuse(_kind text, _message text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    RAISE EXCEPTION USING MESSAGE = _message, ERRCODE = CASE _kind
        WHEN 'input' THEN 'TP001' WHEN 'not found' THEN 'TP002'
        WHEN 'status' THEN 'TP003' WHEN 'lease lost' THEN 'TP004' END;
END $$;

CREATE OR REPLACE FUNCTION _refuse_unknown(_id bigint) RETURNS void LANGUAGE sql AS $$
    SELECT _refuse('not found', format(
        'There is no job %s. Check the id and the database; ended jobs are pruned after a time.', _id))
$$;

CREATE OR REPLACE FUNCTION _refuse_fenced(_id bigint) RETURNS void LANGUAGE sql AS $$
    SELECT _refuse('lease lost', format(
        'This run of job %s no longer holds its lease, so its write was refused.', _id))
$$;
