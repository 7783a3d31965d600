-- What operators call. protocol.sql has the rules.

CALL _define_entry_point('cancel_v1', '_id bigint', '_cancel(_id)');
CALL _define_entry_point('run_now_v1', '_id bigint', '_run_now(_id)');
CALL _define_entry_point('replay_v1', '_id bigint', '_replay(_id)');
CALL _define_entry_point('purge_v1', '_id bigint', '_purge(_id)');
CALL _define_entry_point('change_jobs_v1',
    '_action text, _ids bigint[], _filter jsonb, _changes jsonb',
    '_change_jobs(_action, _ids, _filter, _changes)');
CALL _define_entry_point('set_queue_v1',
    '_queue text, _changes jsonb',
    '_set_queue(_queue, _changes)');
CALL _define_entry_point('set_lane_v1',
    '_queue text, _key text, _changes jsonb',
    '_set_lane(_queue, _key, _changes)');
CALL _define_entry_point('cancel_at_commit_v1', '_id bigint', '_cancel_at_commit(_id)');

CALL _define_entry_point('as_if_alone_v1',
    '_statement text, _arguments text[], _series text, _number int',
    '_as_if_alone(_statement, _arguments, _series, _number)');
CALL _define_entry_point('foreign_job_v1', '_queues text[], _age float8', '_foreign_job(_queues, _age)');
CALL _define_entry_point('has_other_work_v1', '_ids bigint[], _skips_delays boolean',
    '_has_other_work(_ids, _skips_delays)');
