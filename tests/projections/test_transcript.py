import pytest
from markdown_it import MarkdownIt

from support.conversation import (
    assistant,
    calls,
    result,
    turns,
    user,
)
from turnledger import (
    ToolCall,
)

pytestmark = pytest.mark.every_store


def test_the_transcript_shows_what_each_edit_replaced(ledger):
    session = ledger.create("s")
    session.append(*turns(3))
    session.compact(keep_turns=2)
    session.rewrite([*session.context()[:3], user("instead")], reason="typo")
    session.retract([9])
    assert [(e.version, e.kind, e.replaced, e.replaced_by) for e in ledger.transcript("s")] == [
        (2, "message", (), 8),
        (3, "message", (), 8),
        (4, "message", (), None),
        (5, "message", (), None),
        (6, "message", (), 10),
        (7, "message", (), 10),
        (8, "compaction", (2, 3), None),
        (9, "message", (), 11),
        (10, "rewrite", (6, 7), None),
        (11, "retraction", (9,), None),
    ]
    assert {e.replaced_by for e in ledger.transcript("s", version=7)} == {None}


def test_a_fork_pages_through_what_it_inherits_and_has_its_own_edits(ledger):
    session = ledger.create("s")
    session.append(*turns(2))
    fork = session.fork("f")
    session.compact(keep_turns=1)
    fork.append(*turns(1, start=2))
    fork.retract([5])
    pages = [ledger.transcript("f", limit=3)]
    while pages[-1].cursor:
        pages.append(ledger.transcript("f", limit=3, cursor=pages[-1].cursor))
    entries = [entry for page in pages for entry in page]
    assert [len(page) for page in pages] == [3, 3, 1]
    assert [entry.message for entry in entries if entry.message] == fork.history()
    assert {e.version: e.replaced_by for e in entries if e.replaced_by} == {5: 9}


def test_markdown_holds_the_whole_history(ledger):
    session = ledger.create("s")
    session.append(user("Refund order 17"), calls("a"), result("a", "refunded"), *turns(1))
    session.compact(lambda _: "the summary", keep_turns=1)
    document = ledger.markdown("s")
    assert document.startswith("# Refund order 17\n")
    for part in ("> Refund order 17", '{"order":17}', "refunded", "the summary", "replaced 2-4"):
        assert part in document


def test_stored_text_never_becomes_markup(ledger):
    hostile = [
        "<script>alert(1)</script>",
        "![x](http://example.com/x.png)",
        "```\n## 99. system\n````",
        "line\n===",
        "a\r# heading",
        "\x1b[2J",
    ]
    session = ledger.create("s", title=hostile[0], user=hostile[1], labels={hostile[0]: hostile[1]})
    for text in hostile:
        session.append(user(text, name=text), assistant(tool_calls=[ToolCall(text, text, text)]))
        session.append(result(text, text))
    document = ledger.markdown("s")
    page = MarkdownIt().render(document)
    assert not [tag for tag in ("<script", "<img", "<a ", "\x1b") if tag in page]
    assert (page.count("<h1>"), page.count("<h2>")) == (1, 18)
