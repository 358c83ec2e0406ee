from unittest.mock import patch

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from support.conversation import (
    assistant,
    calls,
    context,
    result,
    system,
    turns,
    user,
)
from turnledger import (
    InvalidArgument,
    Ledger,
    ToolCall,
)
from turnledger_projections.search import memory_index

pytestmark = pytest.mark.every_store

DOCUMENTS = [
    "The refund for the espresso machine was approved.",
    "Please look at src/billing/invoice_totals.py before Friday.",
    "The totals of each invoice are in the billing report.",
    "getUserName returns null for guests.",
    "我想申请退款因为咖啡机坏了",
    "注文をキャンセルしてください",
    "환불을 요청합니다",
    "Le café est très chaud.",
]


@pytest.fixture(scope="module")
def library():
    with Ledger("memory://") as ledger:
        ledger.create("s").append(*map(user, DOCUMENTS))
        yield ledger


@pytest.mark.parametrize(
    ("query", "best"),
    [
        ("Were any refunds approved by the manager?", 0),
        ("src/billing/invoice_totals.py", 1),
        ("invoice_totals", 1),
        ("billing report", 2),
        ("getUserName", 3),
        ("get_user_name", 3),
        ("GETUSERNAME", 3),
        ("退款", 4),
        ("坏", 4),
        ("キャンセル", 5),
        ("환불", 6),
        ("CAFE", 7),
    ],
)
@pytest.mark.usefixtures("either_way")
def test_the_best_hit_comes_first(library, query, best):
    hits = library.search(query)
    assert (hits[0].text, hits[0].version) == (DOCUMENTS[best], best + 2)
    assert [hit.score for hit in hits] == sorted((hit.score for hit in hits), reverse=True)


@pytest.mark.long
@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.text(st.characters() | st.sampled_from('"*:^()-+/ \0_')))
@example('refund" OR NEAR(a b) AND terms:* NOT')
@example("\ud83d")
@example("x " * 50_000)
def test_any_string_is_a_valid_query(library, query):
    hits = library.search(query)
    assert all(hit.text in DOCUMENTS for hit in hits)
    with patch.object(memory_index, "FEW_PASSAGES", 0):
        assert library.search(query) == hits


def test_speech_and_calls_are_found_after_compaction_and_nothing_else_is(ledger):
    session = ledger.create("s")
    call = ToolCall("a", "write_file", '{"text": "line\\nzebra \\u9000\\u6b3e"}')
    session.append(system("zebra"), context("zebra"), user("zebra"), assistant(tool_calls=[call]))
    session.append(result("a", "zebra"), assistant("zebra"), *turns(1))
    session.compact(lambda _: "zebra", keep_turns=1)
    assert sorted(hit.version for hit in ledger.search("zebra")) == [4, 5, 7]
    assert [hit.version for hit in ledger.search("退款")] == [5]


@pytest.mark.usefixtures("either_way")
def test_filters_narrow_the_hits(ledger):
    alice = ledger.create("a", user="alice", labels=["vip"])
    alice.append(user("zebra", sent_at="2020-01-01"), assistant("zebra"))
    alice.fork("f", version=2).append(assistant("zebra"))
    ledger.create("b", user="bob").append(user("zebra"))

    def found(**filters):
        return sorted((hit.session_id, hit.version) for hit in ledger.search("zebra", **filters))

    assert found(user="bob") == [("b", 2)]
    assert found(session_id="f") == [("a", 2), ("f", 4)]
    assert found(labels=["vip"], role="assistant") == [("a", 3), ("f", 4)]
    assert found(until="2021-01-01") == [("a", 2)]
    assert len(found(since="2021-01-01")) == 3
    assert len(found(limit=2)) == 2


def test_the_snippet_shows_the_match(ledger):
    ledger.create().append(user("filler " * 200 + "needle " + "filler " * 200))
    [hit] = ledger.search("needle")
    assert "needle" in hit.snippet
    assert len(hit.snippet) < 200 < len(hit.text)


def test_tool_output_is_searched_only_where_it_is_switched_on(durable_url):
    with Ledger(durable_url) as plain, Ledger(durable_url, search_tool_output=True) as full:
        session = plain.create()
        session.append(system("zebra"), user("zebra"), calls("a"), result("a", "zebra"))
        for _ in range(2):
            assert [hit.role for hit in plain.search("zebra")] == ["user"]
            assert sorted(hit.role for hit in full.search("zebra")) == ["tool", "user"]
        assert [hit.version for hit in full.search("zebra", role="tool")] == [5]
        with pytest.raises(InvalidArgument, match="search_tool_output=True"):
            plain.search("zebra", role="tool")


def test_a_search_of_one_session_that_is_told_not_to_catch_up_moves_no_view(ledger):
    ledger.create("s", labels=["vip"]).append(user("zebra"))
    ledger.project()
    ledger.session("s").fork("new").append(user("zebra"))
    before = ledger.views()
    assert len(ledger.search("zebra", session_id="s", labels=["vip"], catch_up=False)) == 1
    assert len(ledger.search("zebra", session_id="new", catch_up=False)) == 1
    assert ledger.views() == before


def sides(hit):
    return [near.text for near in hit.before], [near.text for near in hit.after]


def test_a_hit_widens_to_the_nearest_searchable_messages_whatever_the_filters(ledger):
    session = ledger.create("s")
    session.append(*turns(2), system("rules"), context("extra"), user("zebra"), calls("a"))
    session.append(result("a"), assistant("end"))
    session.compact(lambda _: "summary", keep_turns=1)
    [hit] = ledger.search("zebra", role="user", neighbours=3)
    assert sides(hit) == (["a0", "q1", "a1"], ['refund({"order":17})', "end"])
    assert sides(ledger.search("zebra")[0]) == ([], [])
    with pytest.raises(InvalidArgument, match="neighbours must be a whole number"):
        ledger.search("zebra", neighbours=-1)


def test_neighbours_follow_the_history_that_was_searched(ledger):
    parent = ledger.create("p")
    parent.append(user("zebra"), assistant("parent's"))
    parent.fork("f", version=2).append(assistant("yak"))
    assert sides(ledger.search("zebra", neighbours=2)[0]) == ([], ["parent's"])
    assert sides(ledger.search("zebra", session_id="f", neighbours=2)[0]) == ([], ["yak"])
    assert sides(ledger.search("yak", neighbours=2)[0]) == (["zebra"], [])


def test_the_command_shows_neighbours_as_text(cli, on_disk):
    on_disk.create("s").append(user("\x1b[31m[b]red"), calls("a"), result("a", "zebra"))
    ran = cli("--search-tool-output", "search", "zebra", "--neighbours", 2, "--role", "tool")
    assert ran.out.splitlines()[0] == "s [4] tool"
    assert "[b]red" in ran.out
    assert "\x1b" not in ran.out
    assert cli("search", "zebra", "--json").json == []
