import random
import struct
from hashlib import sha256

import pytest
from sqlalchemy import BigInteger, Column, select

from support.conversation import assistant, user
from support.embedder import Topics
from support.facts import note
from support.traces import SECRET, stored_bytes, traces
from turnledger import Ledger, SessionErased, Usage
from turnledger.extend import AnyText, Projection, message_of
from turnledger_infrastructure.record.feed import LogFeed

pytestmark = pytest.mark.every_store

WORDS = ["zebra", "pony", "train", "refund", "money", "yak"]


def answers(ledger):
    filters = [{}, {"user": "ann"}, {"user": "bob"}, {"labels": {"tier": "1"}}, {"labels": ["x"]}]
    return [
        ledger.search("zebra train yak", limit=30, catch_up=False, **chosen) for chosen in filters
    ]


@pytest.mark.long
@pytest.mark.usefixtures("as_if_many")
def test_erasing_in_place_equals_a_rebuild_and_embeds_nothing_again(any_url):
    chance, embedder = random.Random(3), Topics()

    def text():
        return " ".join(chance.choices(WORDS, k=chance.randint(1, 5)))

    with Ledger(any_url, embedder=embedder) as ledger:
        for id in "abc":
            session = ledger.create(id, user=chance.choice(["ann", "bob"]), labels={"tier": "1"})
            for tier in "23":
                session.append(user(text()), assistant(text()))
                fact, old = chance.sample("fgh", 2)
                note(session, text(), id=fact, replaces=(old,), shared=tier == "2")
                session.label({"tier": tier, "x": ""})
        session.fork("fork").append(user(text()))
        ledger.create("other", user="eve").append(user(text()))
        ledger.project()
        parts = {"a": [1, 3], "b": [5, 8, 9], "c": [1, 4]}
        some = [{"session_id": id, "versions": versions} for id, versions in parts.items()]
        for selectors in [*some, {"session_id": "c"}, {"user": "eve"}]:
            embedder.seen.clear()
            ledger.erase(**selectors)
            ledger.project()
            assert embedder.seen == []
            in_place = answers(ledger), ledger.transcript("fork")
            ledger.rebuild()
            assert (answers(ledger), ledger.transcript("fork")) == in_place
        with pytest.raises(SessionErased):
            ledger.search("zebra", session_id="c")


class Signs:
    """Gives each text a vector of length 1 whose bytes are stored as they are."""

    name = "signs"

    def embed(self, texts):
        return [[(byte % 2 - 0.5) / 4 for byte in sha256(t.encode()).digest() * 2] for t in texts]


@pytest.mark.long
def test_no_term_or_vector_of_an_erased_message_stays_in_the_files(durable_url, tmp_path):
    texts = [f"{SECRET}{n:03}qwqwqwq " * (n % 7 + 1) for n in range(240)]

    def left(numbers):
        stored = stored_bytes(durable_url, tmp_path)
        vectors = [struct.pack("<64f", *Signs().embed([texts[n]])[0]) for n in numbers]
        signs = [
            *vectors,
            *(v.hex().encode() for v in vectors),
            *(b"%03dqwqwqwq" % n for n in numbers),
        ]
        return [sign for sign in signs if sign in stored]

    with Ledger(durable_url, embedder=Signs()) as ledger:
        session = ledger.create("s", user=SECRET, labels={SECRET: SECRET})
        for start in range(0, len(texts), 60):
            session.append(*(user(text, name=SECRET) for text in texts[start : start + 60]))
            ledger.project()
        for start in range(2):
            numbers = range(start, len(texts), 3)
            assert len(left(numbers)) >= 2 * len(numbers)
            ledger.erase(session_id="s", versions=[n + 2 for n in numbers])
            assert left(numbers) == []
        ledger.erase(user=SECRET)
        assert (traces(durable_url, tmp_path), left(range(len(texts)))) == (0, [])
        assert ledger.search(SECRET) == []


def test_no_excerpt_or_start_of_a_hash_of_an_erased_message_stays(durable_url, tmp_path):
    with Ledger(durable_url) as ledger:
        session = ledger.create("s")
        session.append(user("kept"), assistant(f"{SECRET}_id in C# at fedcba9876543. " * 90))
        assert len(ledger.search("fedcba9")) == 1
        ledger.erase(session_id="s", versions=[3])
        assert traces(durable_url, tmp_path) == traces(durable_url, tmp_path, "fedcba") == 0
        assert len(ledger.search("kept")) == 1


def test_views_kept_elsewhere_remove_what_was_erased_when_next_queried(durable_url):
    embedder = Topics()
    with (
        Ledger(durable_url) as ledger,
        Ledger(durable_url, views="memory://", embedder=embedder) as far,
    ):
        ledger.create("s").append(user("zebra"), assistant("pony"), user("horse"))
        far.project()
        embedder.seen.clear()
        for version in (2, 4):
            ledger.erase(session_id="s", versions=[version])
        assert [hit.text for hit in far.search("zebra", limit=1)] == ["pony"]
        assert embedder.seen == ["zebra"]


def test_a_batch_read_before_an_erasure_is_not_applied_after_it(durable_url, tmp_path):
    class Overtaken(Topics):
        def embed(self, texts):
            if SECRET in texts:
                other.erase(session_id="s", versions=[2])
            return super().embed(texts)

    with (
        Ledger(durable_url, embedder=Overtaken()) as ledger,
        Ledger(durable_url, embedder=Topics()) as other,
    ):
        ledger.create("s").append(user(SECRET, name=SECRET))
        assert not any(view.error for view in ledger.project())
        assert traces(durable_url, tmp_path) == 0


class Said(Projection):
    name = "said"

    def __init__(self, outcome):
        self.outcome, self.applied = outcome, 0
        self.rows = self.table("rows", Column("version", BigInteger), Column("text", AnyText))

    def apply(self, connection, events):
        for event in events:
            if (message := message_of(event)) and not event.erased:
                self.applied += 1
                connection.execute(self.rows.insert().values((event.version, message.text)))

    def erase(self, connection, erased):
        if self.outcome is True:
            for run in (run for runs in erased.values() for run in runs):
                connection.execute(self.rows.delete().where(self.rows.c.version.between(*run)))
        return self.outcome() if callable(self.outcome) else self.outcome


@pytest.mark.parametrize(("outcome", "applied"), [(True, 2), (None, 3), (lambda: 1 / 0, 3)])
def test_a_teams_view_is_rebuilt_unless_it_says_that_it_has_erased(any_url, outcome, applied):
    said = Said(outcome)
    with Ledger(any_url, projections=[said]) as ledger:
        ledger.create("s").append(user(SECRET), assistant("kept"))
        ledger.project()
        ledger.erase(session_id="s", versions=[2])
        assert ledger.query(said, lambda db: db.scalars(select(said.rows.c.text)).all()) == ["kept"]
        assert said.applied == applied


@pytest.fixture
def reads(monkeypatch):
    """The position from which each batch of the log is read."""
    found, read = [], LogFeed.read
    monkeypatch.setattr(LogFeed, "read", lambda *given: found.append(given[1]) or read(*given))
    return found


def listed(ledger):
    labels = [{}, ["tier"], *({"tier": tier} for tier in "123")]
    return [ledger.sessions(labels=chosen) for chosen in labels], ledger.sessions(user="ann")


@pytest.mark.long
@pytest.mark.parametrize("seed", range(3))
def test_the_catalog_is_not_rebuilt_by_an_erasure_and_equals_a_rebuild(ledger, reads, seed):
    chance, ids = random.Random(seed), ["a", "b"]
    for id in ids:
        ledger.create(id, user="ann", title=chance.choice([None, id]), labels={"tier": "1"})
    for step in range(24):
        session, spent = ledger.resume(chance.choice(ids)), Usage(input_tokens=step)
        session.append(user(f"request {step}"), assistant("reply", usage=spent))
        if step % 3 == 0:
            ids.append(session.fork(f"fork {step}", version=chance.randint(1, session.version)).id)
        elif step % 3 == 1:
            session.label({"tier": chance.choice("23")})
        elif step % 4 == 0:
            session.retitle(f"title {step}")
    listed(ledger)
    for step in range(8):
        id, reads[:] = chance.choice(ids[: 3 + step]), []
        if step % 3 == 2:
            ledger.erase(session_id=id)
            ids.remove(id)
        else:
            last = ledger.info(id).version
            ledger.erase(session_id=id, versions={min(step + 2, last), chance.randint(1, last)})
        in_place = listed(ledger)
        assert 0 not in reads
        ledger.rebuild("catalog")
        assert listed(ledger) == in_place


def test_an_erased_request_leaves_the_titles_of_forks_however_deep(durable_url, tmp_path):
    with Ledger(durable_url) as ledger:
        session = ledger.create("s")
        session.append(user(SECRET), assistant("ok"), user("second"))
        session.fork("child").fork("grandchild").fork("early", version=3)
        ledger.erase(session_id="child")
        assert {info.title for info in ledger.sessions()} == {SECRET}
        ledger.erase(session_id="s", versions=[2])
        assert traces(durable_url, tmp_path) == 0
        titles = {info.id: info.title for info in ledger.sessions()}
        assert titles == {"s": "second", "grandchild": "second", "early": ""}


def test_a_fork_listed_while_the_catalog_prepares_an_erasure_keeps_no_erased_title(
    durable_url, tmp_path, monkeypatch
):
    with Ledger(durable_url) as ledger, Ledger(durable_url) as other:
        ledger.create("s").append(user(SECRET), assistant("ok"))
        ledger.sessions()
        store, feed = ledger._scope.log.store, ledger._scope.log.feed
        blank, events_of = store.blank, feed.events_of

        def list_then_blank(*arguments):
            other.sessions()
            blank(*arguments)

        def be_overtaken(*arguments):
            monkeypatch.setattr(feed, "events_of", events_of)
            other.resume("s").fork("f")
            other.sessions()
            return events_of(*arguments)

        monkeypatch.setattr(store, "blank", list_then_blank)
        monkeypatch.setattr(feed, "events_of", be_overtaken)
        ledger.erase(session_id="s", versions=[2])
        assert traces(durable_url, tmp_path) == 0
        assert {info.id: info.title for info in ledger.sessions()} == {"s": "", "f": ""}
