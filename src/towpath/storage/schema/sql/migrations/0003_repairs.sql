-- Following a job and repairing it; sql/repair has the rules.

-- What a job has emitted, numbered from 1 with no gap.
CREATE TABLE output (
    job_id bigint NOT NULL,
    number int NOT NULL,
    size   int,  -- of its value, in clear
    digest bigint,  -- of a value from outside steps, by which a later run knows it again
    step   text COLLATE "C",
    value  text,  -- null for a restart, which makes the step's earlier output void
    PRIMARY KEY (job_id, number)
);

ALTER TABLE journal
    ADD undo json;  -- empty while its step runs; then the job that undoes it; and once that is enqueued, its id

ALTER TABLE job
    ADD output_kept int,  -- the last number that it had emitted when its cursor was stored
    ADD undo_ids    bigint[],
    ADD undo_of     bigint,
    ADD rerun_ids   bigint[],
    ADD rerun_of    bigint,
    ADD barred      text,  -- why an ancestor that has been deleted forbids it to run again
    ADD past_hooks  bigint[];  -- the jobs of its failure hook, from before it was replayed

-- Each ancestor of a job whose steps were undone, and the child through which it is that.
-- A pair may be there twice, since no ending may wait for another.
CREATE TABLE undone_below (
    key      uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    job_id   bigint NOT NULL,
    child_id bigint NOT NULL
);
CREATE INDEX undone_below_by_job ON undone_below (job_id);

-- A job that is being erased. It is deleted once it has stopped, and once its relatives are.
CREATE TABLE erasure (job_id bigint PRIMARY KEY);

CREATE INDEX job_by_key ON job (dedup_key, id) WHERE dedup_key IS NOT NULL;

-- It has a row once a process with a cipher has written to this schema. Two that come together each add one, since
-- neither may wait for the other's transaction.
CREATE TABLE sealing (id uuid PRIMARY KEY DEFAULT gen_random_uuid());

-- It gains an argument.
DROP PROCEDURE IF EXISTS _entry_point(text);
