-- What workers and their handlers call. protocol.sql has the rules.

CALL _define_entry_point('register_worker_v2',
    '_id bigint, _worker json',
    '_register_worker(_id, _worker)');
CALL _define_entry_point('stop_worker_v1', '_worker bigint', '_stop_worker(_worker)');
CALL _define_entry_point('heartbeat_v2',
    '_worker bigint, _beat bigint, _ids bigint[], _tokens bigint[], _on_trial bigint[]',
    '_heartbeat(_worker, _beat, _ids, _tokens, _on_trial)');
CALL _define_entry_point('exchange_v2',
    '_worker bigint, _queues text[], _want int, _lease float8, _round bigint, _completed json, _outcomes json, _bookmark jsonb',
    '_exchange(_worker, _queues, _want, _lease, _round, _completed, _outcomes, _bookmark)');
CALL _define_entry_point('exchange_by_rota_v2',
    '_worker bigint, _queues text[], _want int, _lease float8, _round bigint, _completed json, _outcomes json, _bookmark jsonb, _bar bigint',
    '_exchange(_worker, _queues, _want, _lease, _round, _completed, _outcomes, _bookmark, true, _bar)');
CALL _define_entry_point('poll_v1',
    '_worker bigint, _queues text[], _bookmark jsonb',
    '_poll(_worker, _queues, _bookmark)');
CALL _define_entry_point('due_queues_v1', '', '_due_queues()');
CALL _define_entry_point('follow_clock_v1', '', '_follow_clock()');
CALL _define_entry_point('survey_v1',
    '_bookmark jsonb, _ranks jsonb',
    '_next_bookmark(_bookmark, _ranks)');
CALL _define_entry_point('runs_of_v1', '_worker bigint', '_runs_of(_worker)');
CALL _define_entry_point('has_work_v1',
    '_queues text[], _lookahead float8',
    '_has_work(_queues, _lookahead)');
CALL _define_entry_point('body_v1', '_id bigint', '_body(_id)');
CALL _define_entry_point('give_notice_v1',
    '_worker bigint, _queues text[]',
    '_give_notice(_worker, _queues)');
CALL _define_entry_point('hint_v1',
    '_queues text[]',
    '(SELECT count(_notify(''work'', queue)) FROM unnest(_queues) AS queue)');
CALL _define_entry_point('probe_v1', '_channel text', 'pg_notify(_channel, '''') IS NULL');

CALL _define_entry_point('checkpoint_v2',
    '_id bigint, _token bigint, _worker bigint, _cursor json, _jobs json, _payloads text, _dedup boolean',
    '_checkpoint(_id, _token, _worker, _cursor, _jobs, _split_payloads(_payloads), _dedup)');
CALL _define_entry_point('set_progress_v1',
    '_id bigint, _token bigint, _worker bigint, _progress json',
    '_set_progress(_id, _token, _worker, _progress)');
CALL _define_entry_point('complete_at_commit_v1',
    '_id bigint, _token bigint, _worker bigint, _result json',
    '_complete_at_commit(_id, _token, _worker, _result)');

CALL _define_entry_point('acquire_lease_v1',
    '_name text, _limit int, _ttl float8, _id bigint, _token bigint, _worker bigint',
    '_acquire_lease(_name, _limit, _ttl, _id, _token, _worker)');
CALL _define_entry_point('renew_lease_v1',
    '_name text, _token bigint, _ttl float8',
    '_renew_lease(_name, _token, _ttl)');
CALL _define_entry_point('cool_down_v1',
    '_name text, _duration float8',
    '_cool_down(_name, _duration)');
CALL _define_entry_point('release_lease_v1',
    '_name text, _token bigint',
    '_release_lease(_name, _token)');

CALL _define_entry_point('forget_limits_v1', '', '_forget_limits()');
CALL _define_entry_point('next_wait_v1', '_queues text[]', '_next_wait(_queues)');
