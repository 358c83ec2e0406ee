import pytest

from support.conversation import assistant, user
from turnledger import Ledger
from turnledger_projections.search.ranking import periods_in


@pytest.fixture
def ledger():
    with Ledger("memory://") as ledger:
        ledger.create("filler").append(*[user("nothing much")] * 20)
        yield ledger


def ranked(ledger, query):
    return [(hit.session_id, hit.version) for hit in ledger.search(query)]


def test_an_answer_rises_on_the_words_of_its_question_but_must_match_itself(ledger):
    ledger.create("a").append(user("Which zebra?"), assistant("The striped one"), user("Thanks"))
    ledger.create("b").append(user("Which yak?"), assistant("The striped one"))
    found = ranked(ledger, "striped zebra")
    assert found.index(("a", 3)) < found.index(("b", 3))
    assert ("a", 4) not in found


def test_a_run_of_partial_matches_does_not_outrank_a_whole_one(ledger):
    ledger.create("whole").append(user("zebra crossing"))
    ledger.create("run").append(*[user("zebra here")] * 5)
    assert ranked(ledger, "zebra crossing")[0] == ("whole", 2)


def test_what_a_named_speaker_said_outranks_what_was_said_to_them(ledger):
    ledger.create("by").append(user("zebra", name="Ann"))
    ledger.create("to").append(user("Ann zebra"))
    assert ranked(ledger, "Ann's zebra") == [("by", 2), ("to", 2)]


def test_i_and_you_say_whose_words_are_meant(ledger):
    for id, say in (("user", user), ("assistant", assistant), ("user again", user)):
        ledger.create(id).append(say("zebra"))
    assert ranked(ledger, "What did you say of my zebra?")[0][0] == "assistant"
    assert ranked(ledger, "Where is my zebra?")[-1][0] == "assistant"
    assert ranked(ledger, "How do I zebra?")[1][0] == "assistant"


def test_a_long_reply_that_repeats_the_words_does_not_bury_a_short_statement(ledger):
    ledger.create("short").append(user("The sprint has a deadline of Friday."))
    for _ in range(12):
        ledger.create().append(assistant("Plan each sprint well. Note any deadline. " * 80))
    assert ranked(ledger, "deadline for this sprint")[0] == ("short", 2)


def test_words_count_for_more_in_one_excerpt_than_scattered(ledger):
    filler = "Plain words fill this. " * 100
    ledger.create("close").append(assistant(f"{filler} A yak met one zebra. {filler}"))
    ledger.create("apart").append(assistant(f"A yak met {filler} {filler} one zebra."))
    assert ranked(ledger, "zebra yak") == [("close", 2), ("apart", 2)]


def test_two_words_count_for_more_side_by_side(ledger):
    ledger.create("paired").append(user("zebra crossing here"))
    ledger.create("apart").append(user("crossing here zebra"))
    assert ranked(ledger, "nearest zebra crossing") == [("paired", 2), ("apart", 2)]


@pytest.mark.parametrize("name", ["zebra_count", "src/zebra/count.py", "7e3564f"])
def test_an_identifier_in_a_long_reply_outranks_its_parts_in_a_short_message(ledger, name):
    ledger.create("long").append(assistant("Plain words fill this. " * 500 + name))
    ledger.create("parts").append(*[user("count zebra py src, where I put it")] * 3)
    for query in (name, f"where did I put {name}?"):
        assert ranked(ledger, query)[0] == ("long", 2)


@pytest.mark.parametrize(
    ("held", "asked"),
    [
        ("zebra_count", "zebra_count(yak)"),
        ("zebra_count", "zebra_count's"),
        ("zebra_count", "函数zebra_count在哪里"),
        ("src/zebra/count.py", "src/zebra/count.py:12"),
        ("src/zebra/count.py", "定义了src/zebra/count.py。"),
        ("किताबें/सूची.txt", "किताबें/सूची.txt"),
        ("ZEBRA-1234", "ZEBRA-1234"),
        ("7e3564f09ab1c2d3e4f5", "7e3564f09ab1c2d3"),
        ("7e3564f", "7e3564f09ab1c2d3e4f5"),
        ("1234567abcdef01", "1234567"),
    ],
)
def test_an_identifier_leads_however_the_query_writes_it(ledger, held, asked):
    ledger.create("long").append(assistant("Plain words fill this. " * 500 + held))
    ledger.create().append(*[user("1234 count zebra yak 函数 定义 reverted last week")] * 3)
    assert ranked(ledger, f"was {asked} reverted last week?")[0] == ("long", 2)


def test_a_named_date_raises_matches_from_then_and_adds_none(ledger):
    ledger.create("may").append(
        user("zebra", sent_at="2023-05-08"), user("yak", sent_at="2023-05-08")
    )
    ledger.create("ends").append(user("zebra", sent_at="0001-01-01"))
    ledger.create("june").append(user("zebra", sent_at="2023-06-08"))
    for query in ("zebra in May", "zebra on 9 May 2023"):
        assert ranked(ledger, query) == [("may", 2), ("june", 2), ("ends", 2)]


@pytest.mark.parametrize(
    ("query", "periods"),
    [
        ("on 8th of May, 2023?", [(2023, 5, 8)]),
        ("May 8, 2023 or 2024-01-02.", [(2024, 1, 2), (2023, 5, 8)]),
        ("in march 2023", [(2023, 3, None)]),
        ("during October", [(None, 10, None)]),
        ("we may march", []),
        ("logs/2023-05-08 report-2023-05 2023-05-08.csv", []),
    ],
)
def test_dates_are_read_from_prose_and_not_from_identifiers(query, periods):
    assert periods_in(query) == periods
