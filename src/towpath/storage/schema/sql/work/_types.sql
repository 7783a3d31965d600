-- The shapes that the steps of an exchange hand to each other. The name sorts first in this folder.

DROP TYPE IF EXISTS lane_plan, admission, recall, next_up, claim CASCADE;

-- What one lane may admit; _plan_lanes builds it.
CREATE TYPE lane_plan AS (
    key text,
    state_row tid,  -- the lane_state that this replaces
    floor bigint, ready_floor bigint, set_by bigint, asked limits,
    rate_limit int, rate_per float8,  -- the rate in force
    -- Of the jobs that it has ready already: whether there are any, their worst rank, and so on.
    has_ready boolean, last_rank bigint, last_ordinal bigint, demoted int,
    slots int,  -- the cap in force, which is 0 while the lane is paused
    held int, free int,
    room int,  -- the free slots that its rate lets it fill
    wake_at timestamptz,  -- when its rate lets more through
    reorder boolean,  -- its ready jobs must queue up again
    rejoined boolean,  -- a job that is ahead of them has come back
    heads tid[], found int, last_position bigint  -- the waiting jobs that get those slots
);

-- What one lane did admit; _move_heads builds it.
CREATE TYPE admission AS (admitted int, readied int, newly_demoted int, worst_rank bigint);

-- How many of a lane's ready jobs are called back, from the last. Null is all of them.
CREATE TYPE recall AS (key text, ready_floor bigint, jobs int);

-- The rank of the best job that a queue could start now, and when it next needs a visit.
CREATE TYPE next_up AS (queue text, rank bigint, due_at timestamptz);

-- What a claim took; _claim builds it.
CREATE TYPE claim AS (
    token bigint, jobs json, ranks json, claimed bigint,
    claimed_from jsonb,  -- how many from each queue
    more boolean, wake_at timestamptz, contended text[], upcoming next_up[]
);

-- Up to this many of a lane's ready jobs are cheap enough to count, or to call back, at any time.
CREATE OR REPLACE FUNCTION _few_ready() RETURNS int LANGUAGE sql IMMUTABLE AS $$ SELECT 32 $$;

-- A signal that is passed to _admit at once, instead of being stored.
CREATE OR REPLACE FUNCTION _lane_signal(
    _queue text, _lane text, _freed int, _reorder boolean = false, _rejoined boolean = false
) RETURNS signal LANGUAGE sql IMMUTABLE AS $$
    SELECT ROW(/* id */ NULL, _queue, _lane, _freed, _reorder,
               /* set_by */ NULL, /* cap */ NULL, /* rate_limit */ NULL, /* rate_per */ NULL, _rejoined)::signal
$$;
