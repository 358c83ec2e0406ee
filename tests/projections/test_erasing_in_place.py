import random
import struct
from hashlib import sha256

import pytest
from sqlalchemy import BigInteger, Column, select

from support.conversation import assistant, user
from support.embedder import Topics
from support.facts import note
from support.traces import SECRET, stored_bytes, traces
from turnledger import Ledger, SessionErased
from turnledger.extend import AnyText, Projection, message_of

WORDS = ["zebra", "pony", "train", "refund", "money", "yak"]


def answers(ledger):
    filters = [{}, {"user": "ann"}, {"user": "bob"}, {"labels": {"tier": "1"}}, {"labels": ["x"]}]
    return [
        ledger.search("zebra train yak", limit=30, catch_up=False, **chosen) for chosen in filters
    ]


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
