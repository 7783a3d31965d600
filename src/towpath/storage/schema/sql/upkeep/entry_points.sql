-- What the background duties call. protocol.sql has the rules.

CALL _define_entry_point('recover_v1', '_limit int', '_recover(_limit)');
CALL _define_entry_point('queue_names_v1', '', '_queue_names()');
CALL _define_entry_point('advance_alone_v1', '_queue text', '_advance_alone(_queue)');
CALL _define_entry_point('missing_schedules_v1', '_declared text[]', '_missing_schedules(_declared)');
CALL _define_entry_point('claim_schedules_v1',
    '_declared text[], _passed text[], _limit int',
    '_claim_schedules(_declared, _passed, _limit)');
CALL _define_entry_point('fire_schedules_v1', '_firings json', '_fire_schedules(_firings)');
CALL _define_entry_point('store_retention_v1',
    '_queues text[], _seconds float8, _given boolean',
    '_store_retention(_queues, _seconds, _given)');
CALL _define_entry_point('prune_jobs_v2',
    '_own float8, _given boolean, _limit int',
    '_prune(_own, _given, _limit)');
CALL _define_entry_point('fold_tally_v1', '_limit int', '_fold_tally(_limit)');
CALL _define_entry_point('drop_idle_lanes_v1',
    '_grace float8, _limit int',
    '_drop_idle_lanes(_grace, _limit)');
CALL _define_entry_point('drop_expired_v1', '_limit int', '_drop_expired(_limit)');
CALL _define_entry_point('check_copy_v1', '', '_check_copy()');
