-- The shapes that a pass over a line uses. The name sorts first in this folder.

DROP TYPE IF EXISTS leeway, line_pass CASCADE;

-- What lets the parked jobs of a queue and lane start; _leeway builds it.
CREATE TYPE leeway AS (
    is_served boolean,  -- by an online worker, which has not just let a call lapse
    is_paused boolean,
    starts bigint,  -- that the queue's cap, its rate and the lane's rate allow now
    slots int,  -- the lane's free ones; null for jobs with no lane
    is_moving boolean,  -- its jobs have just been coming and going, so a slot is likely to be free soon
    weight int
);

-- One pass over a line, as it goes from share to share.
CREATE TYPE line_pass AS (
    windows quota_window[],
    calls jsonb,  -- how many are out, by queue and lane
    budget int,  -- how many more tickets it may look at
    woken bigint[],
    stopped_until timestamptz
);
