import random

import pytest

from support.conversation import assistant, user
from support.facts import note
from turnledger import Ledger
from turnledger_projections.search import analyzer, bm25, inverted_index, memory_index, stemming

pytestmark = pytest.mark.every_store

WORDS = ["zebra", "zebras", "yak", "pony", "train", "getUserName", "user_name", "退款", "the", "…"]


def chatter(seed, count):
    chance = random.Random(seed)
    return [user(" ".join(chance.choices(WORDS, k=chance.randint(1, 9)))) for _ in range(count)]


def scores(ledger, query, **options):
    return [(hit.text, hit.score) for hit in ledger.search(query, **options)]


@pytest.fixture
def tightly(as_if_many, monkeypatch):
    """Two spare candidates, and only the rarest phrase brings any."""
    monkeypatch.setattr(memory_index, "_SPARE_CANDIDATES", 2)
    monkeypatch.setattr(inverted_index, "ENOUGH_HOLDERS", 1)


def test_the_inverted_index_finds_and_scores_as_reading_every_passage_does(ledger, monkeypatch):
    ledger.create().append(*chatter(1, 40))
    queries = [*WORDS, "zebra yak", "user name", "yak-pony train", "unheard of yak"]
    read = [scores(ledger, query, limit=40) for query in queries]
    monkeypatch.setattr(memory_index, "FEW_PASSAGES", 0)
    monkeypatch.setattr(memory_index, "_ROWS_AT_ONCE", 16)
    assert [scores(ledger, query, limit=40) for query in queries] == read


@pytest.mark.usefixtures("either_way")
def test_another_tenants_text_changes_no_score(ledger):
    ledger.create().append(*chatter(1, 20))
    before = scores(ledger, "zebra yak")
    ledger.for_tenant("other").create().append(*[user("zebra " * 30)] * 20)
    assert scores(ledger, "zebra yak") == before


def test_a_user_with_few_passages_is_scored_as_if_alone(ledger, monkeypatch):
    monkeypatch.setattr(memory_index, "FEW_PASSAGES", 20)
    ledger.create(user="ann").append(*chatter(1, 20))
    alone = scores(ledger, "zebra yak", user="ann")
    ledger.create(user="bob").append(*[user("zebra")] * 20)
    assert scores(ledger, "zebra yak", user="ann") == alone


@pytest.mark.usefixtures("tightly")
def test_candidates_are_picked_by_how_rare_a_word_is_in_their_own_tenant(ledger, monkeypatch):
    monkeypatch.setattr(inverted_index, "ENOUGH_HOLDERS", 100)
    ledger.create().append(user("zebra crossing"), *[user("yak pony")] * 6)
    ledger.for_tenant("other").create().append(*[user("nothing much")] * 200)
    assert ledger.search("zebra yak pony", limit=1)[0].text == "zebra crossing"


@pytest.mark.usefixtures("tightly")
def test_a_common_word_counts_for_the_candidates_of_a_rare_one(ledger):
    for text in ["zebra yak", *["zebra pony"] * 4, *["yak and yak and yak"] * 30]:
        ledger.create().append(user(text))
    found = [hit.text for hit in ledger.search("zebra yak", limit=2)]
    assert found == ["zebra yak", "zebra pony"]


@pytest.mark.usefixtures("tightly")
def test_common_words_bring_candidates_when_together_they_could_win(ledger):
    for text in ["postgres vacuum", *["explain it", "postgres it", "vacuum it"] * 5]:
        ledger.create().append(user(text))
    assert ledger.search("explain postgres vacuum", limit=1)[0].text == "postgres vacuum"


def test_passing_over_common_words_loses_none_of_the_best_by_bm25(as_if_many, monkeypatch):
    monkeypatch.setattr(bm25, "_PAIR", 0)
    chance, words = random.Random(3), [f"word{letter}" for letter in "abcdefghijkl"]
    often = [1 / rank for rank in range(1, len(words) + 1)]
    ledger = Ledger("memory://")
    for _ in range(150):
        ledger.create().append(user(" ".join(chance.choices(words, often, k=4))))
    queries = [" ".join(chance.sample(words, chance.randint(2, 5))) for _ in range(40)]
    monkeypatch.setattr(memory_index, "_SPARE_CANDIDATES", 10)
    whole = [[score for _, score in scores(ledger, query, limit=3)] for query in queries]
    monkeypatch.setattr(inverted_index, "ENOUGH_HOLDERS", 1)
    assert [[score for _, score in scores(ledger, query, limit=3)] for query in queries] == whole


@pytest.mark.usefixtures("tightly")
def test_a_common_word_brings_candidates_when_a_rare_one_has_too_few_that_pass(ledger):
    ledger.create().append(*[user("zebra")] * 5, *[assistant("yak")] * 6)
    assert [hit.text for hit in ledger.search("zebra yak", role="assistant", limit=1)] == ["yak"]
    assert len(ledger.search("zebra yak", limit=8)) == 8


@pytest.mark.usefixtures("tightly")
def test_replaced_facts_do_not_crowd_out_what_can_be_seen(ledger):
    session = ledger.create()
    session.append(user("zebra in a longer message"))
    for _ in range(5):
        note(session, "zebra", id="old")
    note(session, "yak", replaces=("old",))
    assert [hit.role for hit in ledger.search("zebra", limit=1)] == ["user"]


def test_stems_do_not_depend_on_what_the_stemmer_remembers(monkeypatch):
    def answers():
        with Ledger("memory://") as ledger:
            ledger.create().append(*chatter(2, 30))
            return [scores(ledger, word) for word in WORDS]

    remembering = answers()
    monkeypatch.setattr(analyzer, "_MOST_CHARACTERS_REMEMBERED", 10)
    assert answers() == remembering


def test_a_user_with_many_passages_is_scored_as_if_alone(ledger, monkeypatch):
    monkeypatch.setattr(memory_index, "_SPARE_CANDIDATES", 5)
    ann, queries = ledger.for_user("ann"), [*WORDS, "zebra yak", "pony or train", "user name"]
    ann.create().append(*chatter(1, 40))
    every = [scores(ann, query, limit=40) for query in queries]
    monkeypatch.setattr(memory_index, "FEW_PASSAGES", 0)
    assert [scores(ann, query, limit=40) for query in queries] == every
    alone = [scores(ann, query, limit=3) for query in queries]
    ledger.for_user("bob").create().append(*[user("zebra yak " * 300)] * 20, *chatter(2, 20))
    assert [scores(ann, query, limit=3) for query in queries] == alone


@pytest.mark.usefixtures("tightly")
def test_a_users_candidates_are_picked_by_how_often_they_hold_a_word(ledger):
    ann = ledger.for_user("ann")
    for times in (9, 1, 2, 3, 4, 5):
        ann.create().append(user("zebra " * times + "yak " * (9 - times)))
    assert ann.search("zebra", limit=1)[0].text == "zebra " * 9


@pytest.mark.usefixtures("tightly")
@pytest.mark.parametrize("who", [None, "ann"])
def test_a_long_reply_leads_for_a_phrase_that_only_it_holds(ledger, who):
    reply = "Nothing of note. " * 300 + "Then rotate the backup key. " + "Nothing more. " * 300
    ledger.create(user="ann").append(assistant(reply), *[user("the key backup: rotate")] * 30)
    ledger.create(user="ann").append(user("rotate a backup key"), user("rotate the backup"))
    assert ledger.search("rotate the backup key", user=who, limit=1)[0].text == reply


def test_two_releases_of_the_stemmer_keep_their_indexes_apart(durable_url, monkeypatch):
    with Ledger(durable_url) as ours:
        ours.create("s").append(user("ponies"))
        assert len(ours.search("pony")) == 1
        with monkeypatch.context() as patch:
            patch.setattr(stemming, "_stemmed", lambda word, _: word[::-1])
            patch.setattr(memory_index.MemoryIndex, "version", 6_001 + stemming.RELEASE)
            with Ledger(durable_url) as theirs:
                theirs.session("s").append(user("ponies again"))
                assert len(theirs.search("ponies")) == 2
        assert len(ours.search("pony")) == 2
        assert {view.name: view.version for view in ours.views()}[
            "memory"
        ] % 1_000 == stemming.RELEASE
