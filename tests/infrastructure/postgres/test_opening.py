import logging
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from threading import Barrier

import pytest
from sqlalchemy import create_engine, text

from support.conversation import user
from support.postgres import HOST, with_options
from turnledger import InvalidArgument, Ledger, NewerFormat, StoreError, StoreNotFound
from turnledger_infrastructure.stores.postgres.store import PostgresStore


def schemas(admin):
    return {name for (name,) in admin.execute("SELECT nspname FROM pg_namespace")}


@pytest.mark.long
def test_first_starts_at_once_make_one_store(url):
    together = Barrier(12)

    def start(number):
        together.wait()
        with closing(PostgresStore(url)) as store, Ledger(store) as ledger:
            ledger.create(f"s{number}").append(user("zebra"))
            assert ledger.search("zebra", session_id=f"s{number}")
            return store.log_id

    with ThreadPoolExecutor(12) as pool:
        assert len(set(pool.map(start, range(12)))) == 1
    with Ledger(url) as ledger:
        assert len(ledger.sessions()) == 12


def test_a_first_start_needs_only_the_right_to_create_a_schema(url, schema, admin):
    admin.execute(f"CREATE ROLE {schema} LOGIN PASSWORD 'secret'")
    admin.execute(f"CREATE DATABASE {schema}")
    admin.execute(f"REVOKE ALL ON DATABASE {schema} FROM PUBLIC")
    admin.execute(f"GRANT CONNECT, CREATE ON DATABASE {schema} TO {schema}")
    with Ledger(with_options(url, dbname=schema, user=schema, password="secret")) as ledger:
        ledger.create("s").append(user("zebra"))
        assert len(ledger.search("zebra")) == 1


def test_a_store_is_created_only_when_allowed(url, schema, admin):
    with pytest.raises(StoreNotFound, match="turnledger migrate"):
        Ledger(url, create=False)
    assert schema not in schemas(admin)
    with pytest.raises(StoreNotFound, match="no database"):
        Ledger(with_options(url, dbname="absent"))


@pytest.mark.parametrize("name", ['x"; DROP TABLE y; --', "100% {} :a %s $$ \\'", "Ünï, code"])
def test_any_text_names_a_schema(url, admin, name):
    with Ledger(with_options(url, schema=name)) as ledger:
        ledger.create("s").append(user("zebra"), user("yak"))
        ledger.erase(session_id="s", versions=[3])
        assert [hit.text for hit in ledger.search("zebra yak")] == ["zebra"]
    assert name in schemas(admin)


def test_a_renamed_store_is_its_own_and_no_open_ledger_writes_to_its_successor(url, schema, admin):
    with Ledger(url) as before:
        before.create("old")
        admin.execute(f"ALTER SCHEMA {schema} RENAME TO {schema}_old")
        with Ledger(url) as successor, Ledger(f"{url}_old") as renamed:
            renamed.create("older")
            with pytest.raises(StoreError, match="another log"):
                before.create("astray")
            assert (len(renamed.sessions()), len(successor.sessions())) == (2, 0)


def test_a_store_from_a_later_release_is_not_opened(url, admin):
    Ledger(url).close()
    admin.execute("UPDATE turnledger_log SET schema_version = schema_version + 1")
    with pytest.raises(NewerFormat):
        Ledger(url)


@pytest.mark.parametrize(
    "option",
    [
        {"pool_size": 0},
        {"pool_size": "many"},
        {"lock_timeout": "nan"},
        {"idle_timeout": -1},
        {"pool_sise": 3},
        {"schema": ""},
        {"schema": "é" * 32},
        {"schema": "pg_mine"},
    ],
)
def test_a_bad_option_is_refused_by_name(url, option):
    [name] = option
    with pytest.raises(InvalidArgument, match=name):
        Ledger(with_options(url, **option))
    with pytest.raises(InvalidArgument, match=name):
        PostgresStore(url, **option)


@pytest.mark.parametrize("isolation", ["AUTOCOMMIT", "READ COMMITTED", "SERIALIZABLE"])
def test_a_teams_engine_is_used_and_left_as_it_was(postgres_server, schema, isolation):
    engine = create_engine(
        postgres_server.url.replace("postgresql", "postgresql+psycopg"),
        isolation_level=isolation,
        pool_size=1,
        max_overflow=0,
    )

    def state():
        with engine.connect() as connection:
            driver = connection.connection.driver_connection
            query = "SELECT array_agg(setting ORDER BY name) FROM pg_settings WHERE name !~ '^plp'"
            return (
                driver,
                driver.autocommit,
                driver.prepare_threshold,
                connection.scalar(text(query)),
            )

    before = state()
    with pytest.raises(InvalidArgument, match="your own engine"):
        PostgresStore(engine, pool_size=3)
    with Ledger(PostgresStore(engine, schema=schema)) as ledger:
        ledger.create("s").append(user("zebra"))
        assert len(ledger.search("zebra")) == len(ledger.sessions()) == 1
    assert state() == before
    engine.dispose()


def test_a_full_pool_is_a_retryable_error(url):
    small = with_options(url, pool_size=1, max_overflow=0, pool_timeout=0.05)
    with Ledger(small) as ledger, pytest.raises(StoreError, match="pool_size") as error:
        ledger.query(ledger._scope.runner.named("catalog"), lambda _: ledger.sessions())
    assert error.value.retryable


def chain(error):
    while error:
        yield error
        error = error.__cause__ or error.__context__


@pytest.mark.parametrize(
    "place",
    [
        "me:hunter2@{host}/postgres",
        "me:hunter2@{host}/postgres?sslmode=sometimes",
        "me:hunter2%zz@{host}/postgres",
        "me:x@hunter2@{host}/postgres",
        "me:x/hunter2@{host}/postgres",
        "me:x?hunter2@{host}/postgres",
        f"{HOST}:hunter2/postgres",
        "{host}/postgres?user=me&password=hunter2",
        "{host}/postgres?password=x&hunter2",
    ],
)
@pytest.mark.parametrize("used_for", ["log", "views"])
def test_a_password_is_in_no_error_or_log(postgres_server, caplog, place, used_for):
    url = "postgresql://" + place.format(host=f"{HOST}:{postgres_server.port}")
    store, views = (url, None) if used_for == "log" else ("memory://", url)
    caplog.set_level(logging.DEBUG)
    with (
        pytest.raises((StoreError, InvalidArgument)) as error,
        Ledger(store, views=views) as ledger,
    ):
        ledger.sessions()
    assert not error.value.retryable
    assert list(chain(error.value)) == [error.value]
    assert "hunter2" not in f"{error.value!r} {caplog.text}"


def test_neither_a_refused_record_nor_the_password_is_quoted(url, admin, postgres_server, caplog):
    caplog.set_level(logging.DEBUG, "sqlalchemy")
    store = PostgresStore(url)
    with Ledger(store) as ledger:
        session = ledger.create("s", title="private")
        ledger.sessions()
        admin.execute("ALTER TABLE turnledger_events ADD CHECK (version < 2)")
        with pytest.raises(StoreError, match="check constraint") as error:
            session.append(user("private"))
    told = f"{list(chain(error.value))!r} {store!r} {caplog.text}"
    assert not [s for s in ("private", "Failing row", postgres_server.password) if s in told]


def test_a_missing_driver_is_answered_with_its_install_command():
    program = """if True:
        import sys
        sys.modules["psycopg"] = None
        from turnledger import Ledger, MissingExtra
        Ledger("sqlite:///ledger.db").sessions()
        assert "pydantic" not in sys.modules
        for store, views in ((sys.argv[1], None), ("memory://", sys.argv[1])):
            try:
                Ledger(store, views=views)
            except MissingExtra as error:
                print(error)
    """
    printed = subprocess.check_output([sys.executable, "-c", program, "postgresql://"], text=True)
    assert printed.count("pip install 'turnledger[postgres]'") == 2
