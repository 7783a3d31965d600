-- Every column here is nullable and has no default, so that no table is rewritten.

ALTER TABLE job
    ALTER max_attempts DROP NOT NULL,  -- null leaves it to the worker's declaration
    ADD held_since   timestamptz,  -- when a claim first found a producer's transaction holding it back
    ADD queued_runs  int,  -- its first runs, which did nothing but join the line for a quota or a lease
    ADD setback      bigint[],  -- as its last run failed: its cursor's hash, attempts, crashes and crashes_alone
    ADD hook_id      bigint,  -- the job of its failure hook
    ADD hooks_behind text[],  -- the types of the failure hooks that it is, or was enqueued by
    ADD schedule     text COLLATE "C";  -- that it is a tick of, if those must not overlap

-- The throttle's job has completed and been pruned.
ALTER TABLE dedup ADD completed boolean;
CREATE INDEX dedup_of_pruned ON dedup (job_id) WHERE completed;

-- For each type that its program knows, even with no handler: its max_attempts and on_failure.
ALTER TABLE worker ADD declared jsonb;

-- How many primary keys and deferred triggers a whole schema has. A restore makes those last.
ALTER TABLE schema_version ADD constraints int;

-- Their results have changed.
DROP FUNCTION IF EXISTS _revive(job, boolean), _end_debounce(ready, tid);
