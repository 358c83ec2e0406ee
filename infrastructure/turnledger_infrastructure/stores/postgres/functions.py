"""What runs on the server: commits go in parallel, and are given their positions in turn.

Whoever holds the order's lock numbers what has committed, and keeps the lock until that is durable.
Positions therefore become visible in order and without gaps, which a sequence would not ensure.

An append does not wait for that lock. If it is free, the append numbers its own events too.
Otherwise it stores them without positions and joins a queue, for the lock's next holder. A ticket
is drawn after all that its commit could have read, so the queue puts causes before their effects.

They are functions because the server keeps their plans, and prepared statements fail behind
PgBouncer. Give a changed one a new name, so that two releases can run side by side.
"""

APPEND = "turnledger_append_v2"
CATCH_UP = "turnledger_catch_up_v2"
AWAIT = "turnledger_await_v2"

WRONG_ISOLATION = "TL001"
QUEUED = -1

# Numbering rewrites rows, so a commit of many waits for the lock, and leaves no such work to
# others. One of many bytes is slow to store, so it stays clear of the lock.
_MANY_EVENTS, _MANY_BYTES = 256, 2**20

_CONTEXT = "_search_path text, _log_id text, _lock_timeout text, _idle_timeout text"
_LOCK = "hashtextextended(_log_id, 0)"
_DURABLY = """
    CASE WHEN current_setting('synchronous_commit') = 'off'
         THEN set_config('synchronous_commit', 'on', true) ELSE '' END
"""
# The server warns of a cancelled wait for the standby, and the client must hear that.
HEAR = "set_config('client_min_messages', 'warning', true)"

# An assignment is evaluated without the executor that PERFORM would start.
_ENTER = f"""
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        RAISE 'it must see the commits that it waited for' USING ERRCODE = '{WRONG_ISOLATION}';
    END IF;
    _settings := set_config('search_path', _search_path, true)
        || set_config('lock_timeout', _lock_timeout, true)
        || set_config('idle_in_transaction_session_timeout', _idle_timeout, true)
        || {HEAR} || {_DURABLY};
"""
_IS_OURS = "EXISTS (SELECT FROM turnledger_log WHERE log_id = _log_id)"
_NONE_QUEUED = "(SELECT max(ticket) FROM turnledger_queue) IS NULL"
_REQUIRE_OURS = f"""
    IF NOT {_IS_OURS} THEN
        RAISE 'another log has taken the place of the one that this ledger opened';
    END IF;
"""

# The last position is read from the index: a counter row would gather dead versions, and slow
# every append, for as long as any snapshot was open, such as that of a backup.
# A plan that was made while the log was small is kept, so it must not be a scan.
_NUMBER = """
CREATE OR REPLACE FUNCTION turnledger_number_v2() RETURNS bigint
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    _last bigint := (SELECT coalesce(max(position), 0) FROM turnledger_events);
    _event record;
BEGIN
    FOR _event IN
        WITH taken AS (DELETE FROM turnledger_queue WHERE ticket > 0 RETURNING *)
        SELECT stream, version
        FROM taken, unnest(streams, versions) WITH ORDINALITY AS given (stream, version, number)
        ORDER BY ticket, number
    LOOP
        UPDATE turnledger_events SET position = _last + 1
        WHERE stream = _event.stream AND version = _event.version AND position IS NULL;
        _last := _last + FOUND::int;
    END LOOP;
    RETURN _last;
END
$$"""

# It returns the position before the commit's first, QUEUED, or NULL if the head has moved.
_APPEND = f"""
CREATE OR REPLACE FUNCTION {APPEND}(
    {_CONTEXT},
    _stream text, _old_version bigint, _old_hash bytea, _version bigint, _hash bytea,
    _streams text[], _versions bigint[], _topics text[], _headers bytea[], _bodies bytea[]
) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    _settings text;
    _last bigint;
    _has_lock boolean := true;
BEGIN
    {_ENTER}
    IF _old_version IS NOT NULL THEN
        UPDATE turnledger_stream_heads SET version = _version, hash = _hash
        WHERE stream = _stream AND version = _old_version AND hash = _old_hash;
    ELSIF _stream IS NOT NULL THEN
        INSERT INTO turnledger_stream_heads VALUES (_stream, _version, _hash)
        ON CONFLICT DO NOTHING;
    END IF;
    IF _stream IS NOT NULL AND NOT FOUND THEN
        {_REQUIRE_OURS}
        RETURN NULL;
    END IF;

    IF cardinality(_streams) > {_MANY_EVENTS} THEN
        PERFORM pg_advisory_xact_lock({_LOCK});
    ELSE
        _has_lock := pg_column_size(_bodies) <= {_MANY_BYTES}
            AND pg_try_advisory_xact_lock({_LOCK});
    END IF;
    -- A lone writer's usual commit takes this one statement, as each costs more than its work.
    IF _has_lock AND cardinality(_streams) = 1 THEN
        INSERT INTO turnledger_events (position, stream, version, topic, header, body)
        SELECT (SELECT coalesce(max(position), 0) + 1 FROM turnledger_events),
               _streams[1], _versions[1], _topics[1], _headers[1], _bodies[1]
        WHERE {_IS_OURS} AND {_NONE_QUEUED}
        RETURNING position - 1 INTO _last;
        IF FOUND THEN
            RETURN _last;
        END IF;
    ELSIF _has_lock THEN
        SELECT (SELECT coalesce(max(position), 0) FROM turnledger_events) INTO _last
        WHERE {_IS_OURS} AND {_NONE_QUEUED};
    END IF;
    IF _last IS NULL THEN
        {_REQUIRE_OURS}
        IF _has_lock THEN
            _last := turnledger_number_v2();
        ELSE
            INSERT INTO turnledger_queue (streams, versions) VALUES (_streams, _versions);
        END IF;
    END IF;
    INSERT INTO turnledger_events (position, stream, version, topic, header, body)
    SELECT _last + number, stream, version, topic, header, body
    FROM unnest(_streams, _versions, _topics, _headers, _bodies)
        WITH ORDINALITY AS given (stream, version, topic, header, body, number);
    RETURN coalesce(_last, {QUEUED});
END
$$"""

# If the last holder did the job, this one writes nothing, or readers would each wait for a flush
# in turn.
_CATCH_UP = f"""
CREATE OR REPLACE FUNCTION {CATCH_UP}({_CONTEXT}) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _settings text;
    _ticket bigint;
BEGIN
    {_ENTER}
    {_REQUIRE_OURS}
    _ticket := (SELECT max(ticket) FROM turnledger_queue);
    IF _ticket IS NOT NULL THEN
        PERFORM pg_advisory_xact_lock({_LOCK});
        IF (SELECT min(ticket) FROM turnledger_queue) <= _ticket THEN
            PERFORM turnledger_number_v2();
        END IF;
    END IF;
END
$$"""

# It writes to the WAL, so that the statement's commit waits for all that came before it. The row
# lock holds up no append. A message would reach a team's change feed, so it is the second choice.
_AWAIT = f"""
CREATE OR REPLACE FUNCTION {AWAIT}(_search_path text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF current_setting('synchronous_standby_names') = '' OR pg_is_in_recovery() THEN
        RETURN;
    END IF;
    PERFORM set_config('search_path', _search_path, true), {HEAR}, {_DURABLY};
    IF current_setting('transaction_read_only') = 'off'
       AND has_table_privilege('turnledger_stream_heads', 'UPDATE') THEN
        PERFORM FROM turnledger_stream_heads LIMIT 1 FOR KEY SHARE;
    ELSE
        PERFORM pg_logical_emit_message(true, 'turnledger', '');
    END IF;
END
$$"""

DEFINITIONS = ";".join([_NUMBER, _APPEND, _CATCH_UP, _AWAIT])
