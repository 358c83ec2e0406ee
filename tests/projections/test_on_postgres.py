import random
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import parse_qs, urlsplit

import pytest
from sqlalchemy import Column, ForeignKey, Integer, create_engine, text

from support.conversation import turns, user
from support.postgres import impatient, with_options
from turnledger import Ledger, ProjectionFailed
from turnledger.extend import Projection
from turnledger_projections.search.memory_index import MemoryIndex

MEMORY = f"turnledger_view_memory_v{MemoryIndex.version}_"

pytestmark = pytest.mark.every_store

WORDS = """refund refunds refunded running ran café CAFE naïve getUserName user_name get name
    src/billing/totals.py billing totals 退款 申请退款 キャンセル the a of it's 17 ΣΟΦΊΑ straße
    agreed generalization go go go हिन्दी""".split()  # noqa: SIM905


class Linked(Projection):
    """Has a foreign key, and a table that it makes by hand."""

    name = "linked"
    pause = 0

    def __init__(self):
        self.a = self.table("a", Column("id", Integer, primary_key=True))
        self.b = self.table("b", Column("id", ForeignKey(self.a.c.id)))

    def create(self, connection):
        super().create(connection)
        connection.execute(text(f"CREATE TABLE {self.table_name('c')} (id int)"))

    def apply(self, connection, events):
        time.sleep(self.pause)
        for name in map(self.table_name, "abc"):
            rows = [{"id": event.position} for event in events]
            connection.execute(text(f"INSERT INTO {name} VALUES (:id)"), rows)

    def counts(self, connection):
        names = map(self.table_name, "abc")
        return [connection.scalar(text(f"SELECT count(*) FROM {name}")) for name in names]


def behind_the_back(url, statement):
    [schema] = parse_qs(urlsplit(url).query)["schema"]
    server = url.partition("schema=")[0][:-1].replace("postgresql:", "postgresql+psycopg:")
    engine = create_engine(server, isolation_level="AUTOCOMMIT")
    with engine.connect() as connection:
        connection.execute(text(f"SET search_path = {schema}"))
        connection.execute(text(statement.format(schema=schema)))
    engine.dispose()


def answers(ledger):
    return ledger.sessions(), ledger.transcript("s"), ledger.search("q1")


@pytest.mark.long
@pytest.mark.usefixtures("either_way")
def test_postgres_and_sqlite_give_the_same_hits_and_scores(url, postgres_url):
    chance = random.Random(7)

    def phrase(most):
        return " ".join(chance.choices(WORDS, k=chance.randint(1, most)))

    with Ledger(url) as sqlite, Ledger(url, views=postgres_url) as postgres:
        for _ in range(3):
            sqlite.create().append(user("…"), *(user(phrase(12)) for _ in range(30)))
            postgres.search("batch")
        for query in [*WORDS, "go-go", "go/go/go", "__", *(phrase(4) for _ in range(30))]:
            expected, found = (
                {(hit.session_id, hit.version): hit.score for hit in ledger.search(query, limit=99)}
                for ledger in (sqlite, postgres)
            )
            assert found == pytest.approx(expected, rel=1e-9), query


@pytest.mark.usefixtures("as_if_many")
def test_any_text_can_name_a_tenant_a_user_a_session_or_a_label(ledger):
    widest = "".join(map(chr, random.Random(1).sample(range(0x20000, 0x2A000), 256)))
    names = ["\0", "\1", "\1\1", "\1\2", "a\0b", widest]
    for name in names:
        session = ledger.for_tenant(name).create(name, user=name, labels={name: name})
        session.fork(name[1:] + "f").append(user("zebra\0"))
    for name in names:
        tenant, filters = ledger.for_tenant(name), {"user": name, "labels": {name: name}}
        assert [info.id for info in tenant.sessions(parent=name, **filters)] == [name[1:] + "f"]
        assert [info.id for info in tenant.sessions(prefix=name)] == [name]
        assert [hit.text for hit in tenant.search("zebra", **filters)] == ["zebra\0"]


@pytest.mark.usefixtures("either_way")
def test_a_limit_may_be_any_size(ledger):
    ledger.create("s").append(user("zebra"))
    huge = {"limit": 2**40}
    pages = ledger.sessions(**huge), ledger.transcript("s", **huge), ledger.search("zebra", **huge)
    assert list(map(len, pages)) == [1, 1, 1]


def test_prefixes_do_not_depend_on_the_databases_collation(postgres_server):
    url = with_options(postgres_server.url, schema="public")
    icu = "TEMPLATE template0 LOCALE_PROVIDER icu ICU_LOCALE 'en-US-u-ka-shifted'"
    behind_the_back(url, f"CREATE DATABASE english {icu}")
    with Ledger(with_options(url, dbname="english")) as ledger:
        for id in ("a-b", "a-c", "ab", "A-b", "á-b"):
            ledger.create(id)
        assert [info.id for info in ledger.sessions(prefix="a-")] == ["a-c", "a-b"]


@pytest.mark.long
@pytest.mark.parametrize(
    "harm",
    [
        "DROP SCHEMA {schema} CASCADE",
        f"DROP TABLE {MEMORY}terms",
        "DROP TABLE turnledger_view_runner_v1_positions",
        "ALTER TABLE turnledger_view_transcript_v4_lines DROP COLUMN hash",
        "UPDATE turnledger_view_catalog_v5_sessions SET entry = 'x'",
    ],
)
@pytest.mark.usefixtures("as_if_many")
def test_a_missing_or_damaged_view_is_rebuilt(postgres_url, harm):
    with Ledger("memory://", views=postgres_url) as ledger:
        ledger.create("s").append(*turns(3))
        expected = answers(ledger)
        behind_the_back(postgres_url, harm)
        assert answers(ledger) == expected


@pytest.mark.long
def test_racing_rebuilds_and_purges_never_show_part_of_a_view(postgres_url, first_position):
    with Ledger(postgres_url) as ledger:
        ledger.create("s").append(*turns(300))

    def work(number):
        linked = Linked()
        with Ledger(postgres_url, projections=[linked]) as ledger:
            for _ in range(3):
                if number == 0:
                    ledger._scope.runner.purge()
                elif number < 3:
                    ledger.rebuild("linked")
                    ledger.rebuild("catalog")
                assert (
                    ledger.query(linked, linked.counts, catch_up=False)
                    == [first_position + 600] * 3
                )
                assert ledger.sessions(catch_up=False)[0].messages == 600

    with ThreadPoolExecutor(5) as pool:
        list(pool.map(work, range(5)))


def test_a_batch_that_is_slower_than_the_idle_timeout_still_gets_through(
    postgres_url, first_position
):
    linked = Linked()
    linked.pause = 0.3
    with Ledger(impatient(postgres_url, idle_timeout=0.2), projections=[linked]) as ledger:
        ledger.create("s")
        assert ledger.query(linked, linked.counts) == [first_position] * 3


def test_a_refused_row_fails_its_own_view_whole_and_is_not_quoted(postgres_url, first_position):
    linked = Linked()
    with Ledger(postgres_url, projections=[linked]) as ledger:
        ledger.create("s")
        ledger.rebuild()
        check = f"ALTER TABLE turnledger_view_linked_v1_c ADD CHECK (id <= {first_position})"
        behind_the_back(postgres_url, check)
        ledger.create("t")
        with pytest.raises(ProjectionFailed, match="check constraint") as error:
            ledger.query(linked, linked.counts)
        assert "Failing row" not in str(error.value)
        assert (error.value.__cause__, error.value.__context__) == (None, None)
        assert ledger.query(linked, linked.counts, catch_up=False) == [first_position] * 3
        assert len(ledger.sessions()) == 2
