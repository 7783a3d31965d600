-- What producers call. protocol.sql has the rules.

CALL _define_entry_point('enqueue_v2',
    '_jobs json, _payloads text, _dedup boolean',
    '_enqueue(_jobs, _split_payloads(_payloads), _dedup)');

CALL _define_entry_point('set_schedules_v1', '_given json', '_set_schedules(_given)');
CALL _define_entry_point('unschedule_v1', '_name text', '_unschedule(_name)');
CALL _define_entry_point('get_schedules_v2',
    '_after jsonb, _limit int',
    '_list_schedules(_after, _limit)');
CALL _define_entry_point('get_timing_v1', '_name text', '_get_timing(_name)');
CALL _define_entry_point('pause_schedule_v1', '_name text', '_pause_schedule(_name)');
CALL _define_entry_point('resume_schedule_v1',
    '_name text, _seen json, _next_at timestamptz',
    '_resume_schedule(_name, _seen, _next_at)');
CALL _define_entry_point('run_schedule_v1', '_name text', '_run_schedule(_name)');
