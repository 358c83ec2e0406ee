from datetime import timedelta

import pytest

from support.conversation import (
    assistant,
    calls,
    context,
    result,
    system,
    turns,
    user,
)
from turnledger import InvalidArgument, Ledger, Usage
from turnledger_projections import catalog as catalog_labels

pytestmark = pytest.mark.every_store


def ids(page):
    return [info.id for info in page]


def test_the_title_is_the_given_one_or_else_the_first_request(ledger):
    session = ledger.create("s")
    assert ledger.info("s").title == ""
    session.append(
        system("rules"), context("injected"), user("  Refund\n order 17 "), user("later")
    )
    assert ledger.info("s").title == "Refund order 17"
    session.retitle("Given")
    assert ledger.info("s").title == "Given"
    ledger.create("long").append(user("word " * 100))
    assert len(ledger.info("long").title) <= 80


def test_the_status_follows_the_conversation(ledger):
    session = ledger.create("s")
    steps = [
        (lambda: None, "active"),
        (lambda: session.append(user("q")), "interrupted"),
        (lambda: session.append(calls("a")), "held"),
        (lambda: session.request_approval("a"), "waiting"),
        (lambda: session.decide("a", approved=True), "held"),
        (lambda: session.resolve("a"), "interrupted"),
        (lambda: session.append(assistant("a")), "active"),
        (session.archive, "archived"),
    ]
    for step, status in steps:
        step()
        assert ids(ledger.sessions(status=status)) == ["s"]
        assert session.status == status


def test_counts_tokens_and_times(ledger, clock):
    created, session = clock(), ledger.create("s", user="alice")
    clock.advance(5)
    usage = Usage(input_tokens=10, output_tokens=3, cache_read_tokens=100)
    session.append(
        user("q"), calls("a", "b"), result("a"), result("b"), assistant("ok", usage=usage)
    )
    session.append(*turns(1))
    session.compact(keep_turns=1)
    session.fork("f")
    info, fork = ledger.info("s"), ledger.info("f")
    assert (info.messages, info.turns, info.tool_calls, info.compactions) == (8, 2, 2, 1)
    assert (info.input_tokens, info.output_tokens, info.tokens) == (110, 3, 113)
    assert (info.created_at, info.updated_at, info.version) == (created, clock(), 9)
    assert (fork.messages, fork.tokens, fork.parent, fork.forked_at) == (8, 0, "s", 9)


def test_filters_combine(ledger, clock):
    ledger.create("old", user="alice", labels={"env": "prod", "vip": ""})
    clock.advance(3600)
    ledger.create("new", user="alice", labels={"env": "test"}).fork("newer").label(remove=["env"])
    ledger.create("bobs", user="bob", labels={"env": "prod"})
    assert ids(ledger.sessions(user="alice")) == ["newer", "new", "old"]
    assert ids(ledger.sessions(labels={"env": "prod"})) == ["bobs", "old"]
    assert ids(ledger.sessions(labels=["env"], user="alice")) == ["new", "old"]
    assert ids(ledger.sessions(labels=["env", "vip"])) == ["old"]
    assert ids(ledger.sessions(parent="new")) == ["newer"]
    assert ids(ledger.sessions(prefix="new")) == ["newer", "new"]
    assert ids(ledger.sessions(prefix="%")) == []
    assert (
        ids(ledger.sessions(idle_for=timedelta(hours=1)))
        == ids(ledger.sessions(idle_for=60))
        == ["old"]
    )


def test_pages_neither_skip_nor_repeat_when_sessions_are_added(ledger):
    for number in range(7):
        ledger.create(f"s.{number} /")
    first = ledger.sessions(limit=3)
    ledger.create("meanwhile")
    second = ledger.sessions(limit=4, cursor=first.cursor)
    assert ids(first + second) == [f"s.{number} /" for number in reversed(range(7))]
    assert second.cursor is None


@pytest.mark.parametrize(
    "options", [{"status": "busy"}, {"limit": 0}, {"cursor": "x"}, {"idle_for": "1h"}, {"user": ""}]
)
def test_a_bad_filter_is_an_error_and_not_an_empty_list(ledger, options):
    with pytest.raises(InvalidArgument):
        ledger.sessions(**options)


@pytest.mark.parametrize("few", [0, 1, 500])
def test_rare_and_common_labels_list_alike_and_within_the_tenant(ledger, monkeypatch, few):
    monkeypatch.setattr(catalog_labels, "_FEW", few)
    for tenant in (ledger, ledger.for_tenant("other")):
        for number in range(4):
            tenant.create(f"s{number}", labels={"env": "prod", "ticket": f"{number}\0"})
    ledger.resume("s1").label({"env": "test"})
    first = ledger.sessions(labels={"env": "prod"}, limit=2)
    second = ledger.sessions(labels={"env": "prod"}, cursor=first.cursor)
    assert ids(first + second) == ["s3", "s2", "s0"]
    assert ids(ledger.sessions(labels={"env": "prod", "ticket": "2\0"})) == ["s2"]
    assert ids(ledger.sessions(labels={"env": "prod", "ticket": "1\0"})) == []
    assert ids(ledger.sessions(labels=["ticket"])) == ["s1", "s3", "s2", "s0"]


def test_listing_by_a_rare_label_does_no_more_work_among_more_sessions():
    def steps_among(sessions):
        with Ledger("memory://") as ledger:
            for number in range(sessions):
                ledger.create(labels={"env": "prod", "ticket": str(number)})
            steps, catalog = [], ledger._scope.runner.named("catalog")
            driver = ledger.query(catalog, lambda db: db.connection.driver_connection)
            driver.set_progress_handler(lambda: steps.append(1), 1)
            assert len(ledger.sessions(labels={"ticket": "0"}, limit=50)) == 1
            return len(steps)

    assert steps_among(200) == steps_among(20)
