"""Finds the log in its schema, makes it, or migrates it.

A new log starts as schema 1 and takes the same steps as an old one, so the two cannot differ. All
the steps are one transaction, so a process that is killed among them has changed nothing.
"""

from typing import NamedTuple
from uuid import uuid4

from sqlalchemy import Connection, inspect, text

from turnledger_domain.errors import NewerFormat, StoreError, StoreNotFound, Unsupported
from turnledger_infrastructure.stores.base import OWNER_TOPICS, is_only_looking
from turnledger_infrastructure.stores.postgres import failures, functions
from turnledger_infrastructure.stores.postgres.database import Database, execute
from turnledger_infrastructure.stores.postgres.transactions import guarded_engine, run_verbatim

VERSION = 2

TENANT = "split_part(stream, '/', 1)"
"""A query must spell it just so, to use the indexes."""

_SURVEY = """
    SELECT current_setting('server_encoding'),
           EXISTS (SELECT FROM pg_class WHERE relnamespace = home.oid AND relname = %s),
           EXISTS (SELECT FROM pg_proc WHERE pronamespace = home.oid AND proname = %s)
    FROM (SELECT (SELECT oid FROM pg_namespace WHERE nspname = %s) AS oid) AS home
"""

# Under any collation but C, an upgrade of the server's C library can corrupt an index.
# The planner's statistics would keep samples of bodies after their erasure.
_SCHEMA_1 = """
    CREATE TABLE turnledger_log (log_id text NOT NULL, schema_version integer NOT NULL);
    CREATE TABLE turnledger_events (
        position bigint PRIMARY KEY,
        stream text COLLATE "C" NOT NULL,
        version bigint NOT NULL,
        topic text NOT NULL,
        header bytea NOT NULL,
        body bytea,
        UNIQUE (stream, version)
    );
    ALTER TABLE turnledger_events ALTER body SET STATISTICS 0;
    CREATE TABLE turnledger_heads (
        stream text COLLATE "C" PRIMARY KEY, version bigint NOT NULL, hash bytea NOT NULL
    )
"""

# The tables are locked in the order in which an append of schema 1 takes them.
_TO_SCHEMA_2 = f"""
    SET LOCAL statement_timeout = 0;
    LOCK turnledger_log, turnledger_heads, turnledger_events;
    ALTER TABLE turnledger_log ADD PRIMARY KEY (log_id);
    ALTER TABLE turnledger_heads RENAME TO turnledger_stream_heads;
    ALTER TABLE turnledger_events
        DROP CONSTRAINT turnledger_events_pkey,
        DROP CONSTRAINT turnledger_events_stream_version_key;
    ALTER TABLE turnledger_events ALTER position DROP NOT NULL, ADD PRIMARY KEY (stream, version);
    CREATE UNIQUE INDEX turnledger_events_order ON turnledger_events (position)
        WHERE position IS NOT NULL;
    CREATE INDEX turnledger_events_tenants ON turnledger_events ({TENANT}, position)
        WHERE position IS NOT NULL;
    CREATE INDEX turnledger_events_owners ON turnledger_events ({TENANT}, position)
        WHERE position IS NOT NULL AND topic IN {OWNER_TOPICS};
    CREATE TABLE turnledger_queue (
        ticket bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
        streams text[] COLLATE "C" NOT NULL,
        versions bigint[] NOT NULL
    ) WITH (vacuum_truncate = false);
    UPDATE turnledger_log SET schema_version = 2
"""

# An index forgets a row that someone deletes, so one tenant's `verify` would see no gap. A gap that
# is there already could have been any tenant's, and is noted under the empty name.
_REMOVALS = """
    CREATE TABLE turnledger_removed (
        tenant text COLLATE "C", position bigint, PRIMARY KEY (tenant, position)
    );
    INSERT INTO turnledger_removed
    SELECT '', before + 1 FROM (
        SELECT position, lag(position, 1, 0::bigint) OVER (ORDER BY position) AS before
        FROM turnledger_events
    ) AS neighbours WHERE position <> before + 1;
    CREATE FUNCTION turnledger_note_removal_v2() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        EXECUTE format(
            'INSERT INTO %I.turnledger_removed VALUES ($1, $2) ON CONFLICT DO NOTHING',
            TG_TABLE_SCHEMA
        ) USING split_part(old.stream, '/', 1), old.position;
        RETURN NULL;
    END $$;
    CREATE TRIGGER turnledger_removal AFTER DELETE ON turnledger_events FOR EACH ROW
        WHEN (old.position IS NOT NULL) EXECUTE FUNCTION turnledger_note_removal_v2();
    ALTER TABLE turnledger_events ENABLE ALWAYS TRIGGER turnledger_removal
"""

# A stream that is deleted from the end of the log leaves no gap, so its end is noted. The head is
# preferred, because a damaged row may be deleted so that a backup's can replace it.
_REMOVED_HEADS = """
    CREATE TABLE turnledger_removed_heads (
        stream text COLLATE "C", version bigint, hash bytea, header bytea,
        PRIMARY KEY (stream, version)
    );
    CREATE FUNCTION turnledger_note_head_v2() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        EXECUTE format(
            'INSERT INTO %1$I.turnledger_removed_heads
             SELECT stream, coalesce(head.version, gone.version), hash,
                    CASE WHEN hash IS NULL THEN header END
             FROM (%2$s) AS gone LEFT JOIN LATERAL (
                 SELECT version, hash FROM %1$I.turnledger_stream_heads
                 WHERE stream = gone.stream AND version >= gone.version
             ) AS head ON true ON CONFLICT DO NOTHING',
            TG_TABLE_SCHEMA,
            CASE TG_OP WHEN 'DELETE' THEN 'SELECT ($1).*'
                ELSE format('SELECT * FROM %I.turnledger_events', TG_TABLE_SCHEMA) END
        ) USING old;
        RETURN NULL;
    END $$;
    CREATE TRIGGER turnledger_head_removal AFTER DELETE ON turnledger_events
        FOR EACH ROW EXECUTE FUNCTION turnledger_note_head_v2();
    CREATE TRIGGER turnledger_truncation BEFORE TRUNCATE ON turnledger_events
        EXECUTE FUNCTION turnledger_note_head_v2();
    ALTER TABLE turnledger_events ENABLE ALWAYS TRIGGER turnledger_head_removal,
        ENABLE ALWAYS TRIGGER turnledger_truncation
"""

# A process of schema 1 would take an event without a position for damage, or miss it in an
# erasure. Whatever it does, it first asks for a head, so that is where it is told to stop.
_STOP = "RAISE 'it was migrated to schema 2. Upgrade Turnledger, and restart this process'"
_REFUSAL = f"""
    CREATE FUNCTION turnledger_refuse_v1() RETURNS TABLE (stream text, version bigint, hash bytea)
    LANGUAGE plpgsql AS $$ BEGIN {_STOP}; END $$;
    CREATE VIEW turnledger_heads AS SELECT * FROM turnledger_refuse_v1();
    CREATE OR REPLACE FUNCTION turnledger_append_v1(
        _search_path text, _log_id text, _lock_timeout text, _idle_timeout text,
        _stream text, _old_version bigint, _old_hash bytea, _version bigint, _hash bytea,
        _streams text[], _versions bigint[], _topics text[], _headers bytea[], _bodies bytea[]
    ) RETURNS bigint LANGUAGE plpgsql AS $$ BEGIN {_STOP}; END $$
"""

# Whoever could read or append before can do so afterwards, with no new grant.
_GRANTS = """
    DO $$ DECLARE _role text; _right text; _function regprocedure; BEGIN
        FOR _role, _right IN
            SELECT CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END, privilege_type
            FROM pg_class, aclexplode(relacl) WHERE oid = 'turnledger_events'::regclass
        LOOP
            IF _right = 'INSERT' THEN
                EXECUTE 'GRANT INSERT, DELETE ON turnledger_queue TO ' || _role;
                EXECUTE 'GRANT UPDATE (position) ON turnledger_events TO ' || _role;
            ELSIF _right IN ('DELETE', 'TRUNCATE') THEN
                EXECUTE 'GRANT INSERT ON turnledger_removed_heads TO ' || _role;
                EXECUTE 'GRANT INSERT ON turnledger_removed TO ' || _role;
            ELSIF _right = 'SELECT' THEN
                EXECUTE 'GRANT SELECT ON turnledger_removed, turnledger_removed_heads TO ' || _role;
                EXECUTE 'GRANT SELECT ON turnledger_queue, turnledger_heads TO ' || _role;
                FOR _function IN
                    SELECT oid FROM pg_proc WHERE starts_with(proname, 'turnledger_')
                    AND xmin = pg_current_xact_id()::xid
                LOOP
                    EXECUTE format('GRANT EXECUTE ON FUNCTION %s TO %s', _function, _role);
                END LOOP;
            END IF;
        END LOOP;
    END $$
"""


class _Survey(NamedTuple):
    encoding: str
    has_log: bool
    has_functions: bool


def open_log(database: Database, *, create: bool) -> str:
    """Return the log's id. A server that cannot be reached is reported at once."""
    try:
        return _open(database, create)
    except failures.DRIVER_ERRORS as error:
        failure = failures.failure(f"The store at {database} could not be opened", error)
        if failures.is_missing_database(error):
            failure = StoreNotFound(
                f"There is no database at {database}. Check the URL, or create the database."
            )
    raise failure


def _open(database: Database, create: bool) -> str:
    with database.connection() as driver:
        names = ("turnledger_log", functions.APPEND, database.settings.schema)
        found = _Survey(*execute(driver, _SURVEY, names)[0])
    if not (found.has_log or create):
        raise StoreNotFound(
            f"There is no store at {database}. Check the URL, or make one with "
            "`turnledger migrate`."
        )
    if found.encoding != "UTF8":
        raise StoreError(f"The database at {database} must be created with ENCODING 'UTF8'.")
    if not found.has_log:
        _migrate(database)
    log_id, version = _identify(database)
    if version < VERSION and (is_only_looking() or not database.settings.migrate):
        raise Unsupported(
            f"The store at {database} has schema {version}, and this release needs "
            f"schema {VERSION}. Run `turnledger migrate`."
        )
    if version < VERSION or (create and found.has_log and not found.has_functions):
        _migrate(database)
    return log_id


def _identify(database: Database) -> tuple[str, int]:
    with database.connection() as driver:
        rows = execute(driver, database.sql("SELECT log_id, schema_version FROM {}.turnledger_log"))
    if not rows:
        raise StoreError(f"The store at {database} has lost its log id. Restore a backup.")
    log_id, version = rows[0]
    if version > VERSION:
        raise NewerFormat(
            f"The store at {database} has schema {version}, and this release reads "
            f"schema {VERSION}. Upgrade Turnledger."
        )
    return log_id, version


def _migrate(database: Database) -> None:
    engine = guarded_engine(database)
    try:
        with engine.begin() as connection:
            _take_steps(connection)
    finally:
        engine.dispose()


def _take_steps(connection: Connection) -> None:
    """Another process may have taken them while this one waited for the schema's lock."""
    if is_new := not inspect(connection).has_table("turnledger_log"):
        # A table that is there without its log id is an error, and is never adopted.
        run_verbatim(connection, _SCHEMA_1)
        connection.execute(text("INSERT INTO turnledger_log VALUES (:id, 1)"), {"id": uuid4().hex})
    version = connection.scalar(text("SELECT schema_version FROM turnledger_log"))
    if version == 1:
        run_verbatim(connection, _TO_SCHEMA_2)
        run_verbatim(connection, _REMOVALS)
        run_verbatim(connection, _REMOVED_HEADS)
    run_verbatim(connection, functions.DEFINITIONS)
    if version == 1 and not is_new:
        run_verbatim(connection, _REFUSAL)
        run_verbatim(connection, _GRANTS)
