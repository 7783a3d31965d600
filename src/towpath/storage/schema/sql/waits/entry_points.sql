-- What the handlers and producers of jobs that wait call. protocol.sql has the rules.

CALL _define_entry_point('enqueue_after_v1',
    '_jobs json, _payloads text, _dedup boolean',
    '_enqueue_after(_jobs, _split_payloads(_payloads), _dedup)');
CALL _define_entry_point('send_event_v1',
    '_id bigint, _name text, _value text, _type text = NULL',
    '_send_event(_id, _name, _value, _type)');

CALL _define_entry_point('checkpoint_after_v1',
    '_id bigint, _token bigint, _worker bigint, _cursor json, _jobs json, _payloads text, _dedup boolean',
    '_store_cursor(_id, _token, _worker, _cursor, _enqueue_after(_jobs, _split_payloads(_payloads), _dedup))');
CALL _define_entry_point('checkpoint_group_v1',
    '_id bigint, _token bigint, _worker bigint, _cursor json, _name text, _jobs json, _payloads text, _dedup boolean, _dependent boolean',
    '_store_cursor(_id, _token, _worker, _cursor, _add_children(
        _id, _token, _worker, _name, false, _jobs, _split_payloads(_payloads), _dedup, _dependent))');
CALL _define_entry_point('add_children_v1',
    '_id bigint, _token bigint, _worker bigint, _name text, _jobs json, _payloads text, _dedup boolean, _dependent boolean',
    '_add_children(_id, _token, _worker, _name, true, _jobs, _split_payloads(_payloads), _dedup, _dependent)');
CALL _define_entry_point('dependencies_v1', '_id bigint', '_dependencies(_id)');
CALL _define_entry_point('joined_page_v1',
    '_id bigint, _name text, _after int, _whole boolean',
    '_joined_page(_id, _name, _after, _whole)');
CALL _define_entry_point('record_v1',
    '_runs json, _entries json, _values text',
    '_record(_runs, _entries, _split_payloads(_values))');
CALL _define_entry_point('read_values_v1', '_id bigint, _keys json', '_read_values(_id, _keys)');
CALL _define_entry_point('news_of_waits_v1', '_runs json', '_news_of_waits(_runs)');
CALL _define_entry_point('refuse_parked_v1',
    '_id bigint, _token bigint, _error text',
    '_refuse_parked(_id, _token, _error)');

CALL _define_entry_point('before_pledge_v1',
    '_id bigint, _token bigint, _worker bigint, _name text, _occurrence int',
    '_before_pledge(_id, _token, _worker, _name, _occurrence)');
CALL _define_entry_point('pledge_step_v1',
    '_id bigint, _token bigint, _worker bigint, _entry json, _value text',
    '_pledge_step(_id, _token, _worker, _entry, _value)');
CALL _define_entry_point('pledge_checkpoint_v1',
    '_id bigint, _token bigint, _worker bigint, _cursor json, _name text, _jobs json, _payloads text, _dedup boolean, _dependent boolean',
    '_pledge_checkpoint(_id, _token, _worker, _cursor, _name, _jobs, _split_payloads(_payloads), _dedup, _dependent)');
CALL _define_entry_point('open_transactions_v1', '_ids text[]', '_open_transactions(_ids)');

CALL _define_entry_point('follow_up_v1', '_limit int', '_follow_up(0, _limit)');
CALL _define_entry_point('expire_v1', '_limit int', '_expire(_limit)');
CALL _define_entry_point('on_family_v1', '_action text, _id bigint', '_on_family(_action, _id)');
CALL _define_entry_point('get_family_v1', '_id bigint, _most int', '_get_family(_id, _most)');
CALL _define_entry_point('get_steps_v1', '_id bigint, _most int', '_get_steps(_id, _most)');
CALL _define_entry_point('time_out_next_v1', '_queues text[]', '_time_out_next(_queues)');
CALL _define_entry_point('hurry_waits_v1', '_ids bigint[], _kinds text[]', '_hurry_waits(_ids, _kinds)');
