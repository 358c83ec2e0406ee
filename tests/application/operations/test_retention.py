"""Sweeps by age take what is old, and nothing that a live stream rests on."""

import json
from datetime import timedelta

import pytest

from support.adapters import awaiting
from support.conversation import assistant, user
from turnledger import AsyncLedger, InvalidArgument, Ledger, Message, SessionErased, ToolCall
from turnledger.core import eraser
from turnledger.extend import Aggregate, Event, Source
from turnledger.operations import erase

DAY = 86_400
QUARTER = timedelta(days=90)


class Moved(Event, frozen=True):
    event_type = "acme.retention_moved"

    cents: int
    asked_in: Source | None = None

    def sources(self):
        return (self.asked_in,) if self.asked_in else ()


class Budget(Aggregate):
    kind, events, left = "acme.retention_budget", (Moved,), 0

    def apply(self, event):
        self.left += event.data.cents if event.data else 0


def said(ledger, id):
    return [message.text for message in ledger.session(id).context()]


def gone(receipt):
    return [part.id for part in receipt.parts if part.whole]


def stored(ledger):
    return b"".join(found.state for found in ledger._scope.log.store.select_notifications(1, 9999))


@pytest.mark.every_store
def test_erasing_by_date_leaves_what_a_live_session_rests_on(ledger, clock):
    session = ledger.create("live", user="al", title="Refunds", labels={"plan": "gold"})
    session.append(Message.system("No refunds over $50."), user("old"), assistant("old"))
    session.pin(session.append(user("I am allergic to nuts")).version)
    session.label({"region": "eu"})
    session.checkpoint(goal="Settle the claim")
    clock.advance(100 * DAY)
    session.append(assistant("new"))
    ledger.erase(before=clock() - QUARTER)
    expected = ["No refunds over $50.", "[erased]", "[erased]", "I am allergic to nuts", "new"]
    assert said(ledger, "live") == expected
    info = ledger.info("live")
    assert (info.user, info.title) == ("al", "Refunds")
    assert info.labels == {"plan": "gold", "region": "eu"}
    assert b"Settle the claim" in stored(ledger) and ledger.verify().ok
    clock.advance(100 * DAY)
    assert gone(ledger.erase(before=clock() - QUARTER)) == ["live"]


def test_a_call_that_still_waits_keeps_its_arguments(ledger, clock):
    session = ledger.create("s")
    session.append(user("old"), Message("assistant", (ToolCall("c1", "refund", '{"n":9}'),)))
    clock.advance(100 * DAY)
    session.label({"seen": "yes"})
    ledger.erase(before=clock() - QUARTER)
    assert said(ledger, "s")[0] == "[erased]"
    assert [(c.name, c.arguments) for c in ledger.session("s").open_calls] == [
        ("refund", '{"n":9}')
    ]


def test_an_aggregate_goes_whole_or_not_at_all_even_through_its_sources(ledger, clock):
    ledger.create("asked").append(user("Add a dollar"), assistant("old"))
    source = Source.of(2, stream=ledger.event("asked", 2).stream)
    ledger.aggregate(Budget, "live").execute(lambda _: [Moved(100, source)])
    ledger.aggregate(Budget, "old").execute(lambda _: [Moved(5)])
    clock.advance(100 * DAY)
    ledger.aggregate(Budget, "live").execute(lambda _: [Moved(-30)])
    assert ledger.erase(idle_for=QUARTER).parts == []
    receipt = ledger.erase(before=clock() - QUARTER)
    assert (gone(receipt), receipt.in_use) == (["old"], ["asked"])
    assert ledger.aggregate(Budget, "live").state.left == 70
    assert said(ledger, "asked") == ["Add a dollar", "[erased]"]


def test_a_live_fork_keeps_the_instructions_and_labels_of_its_idle_parent(ledger, clock):
    parent = ledger.create("parent", labels={"plan": "gold"})
    parent.append(Message.system("Be brief."), user("old"), assistant("old"))
    fork = parent.fork("fork")
    clock.advance(100 * DAY)
    fork.append(user("new"))
    receipt = ledger.erase(idle_for=QUARTER)
    assert (receipt.parts, receipt.in_use) == ([], ["parent"])
    ledger.erase(before=clock() - QUARTER)
    assert said(ledger, "fork") == ["Be brief.", "[erased]", "[erased]", "new"]
    assert ledger.info("fork").labels == {"plan": "gold"}
    clock.advance(100 * DAY)
    assert gone(ledger.erase(idle_for=QUARTER)) == ["fork", "parent"]


def test_a_live_session_keeps_its_work_and_what_it_was_handed(ledger, clock):
    for name in ("tied", "loose"):
        ledger.work(name).plan("Ship it", tasks={"T1": "Build"})
    first = ledger.create("first", work="tied")
    first.append(Message.system("Be brief."), user("old"), assistant("old"))
    successor = first.handoff()
    clock.advance(100 * DAY)
    successor.append(user("new"))
    receipt = ledger.erase(idle_for=QUARTER)
    assert (gone(receipt), receipt.in_use) == (["loose"], ["first", "tied"])
    ledger.erase(before=clock() - QUARTER)
    assert said(ledger, successor.id)[0] == "Be brief."
    assert ledger.work("tied").state.plan.goal == "Ship it"


def test_an_idle_session_takes_with_it_what_quotes_it(ledger, clock):
    old = ledger.create("old", user="al")
    old.remember("The code is swordfish")
    clock.advance(100 * DAY)
    live = ledger.create("live", user="al")
    live.inject(ledger.briefing(user="al"))
    live.append(user("new"))
    plan, receipt = ledger.erase(idle_for=QUARTER, dry_run=True), ledger.erase(idle_for=QUARTER)
    assert [(p.id, p.whole) for p in receipt.parts] == [("live", False), ("old", True)]
    assert plan.parts == receipt.parts and b"swordfish" not in stored(ledger)
    assert said(ledger, "live")[-1] == "new"


@pytest.mark.every_store
def test_a_sweep_goes_in_batches_and_does_what_its_dry_run_said(ledger, clock, monkeypatch):
    monkeypatch.setattr(erase, "BATCH", 2)
    for id in "abc":
        ledger.create(id).append(user("swordfish"))
    ledger.create("recent").append(user("old"))
    ledger.for_tenant("other").create("a").append(user("theirs"))
    assert len(ledger.search("swordfish")) == 3
    clock.advance(100 * DAY)
    ledger.session("recent").append(assistant("new"))
    plan, steps = ledger.erase(idle_for=QUARTER, dry_run=True), []
    assert ledger.exists("a")
    receipt = ledger.erase(idle_for=QUARTER, progress=lambda *step: steps.append(step))
    assert (gone(receipt), receipt.events, receipt.parts) == (["a", "b", "c"], 6, plan.parts)
    assert steps == [(0, 3), (2, 3), (3, 3)]
    assert b"swordfish" not in stored(ledger) and ledger.search("swordfish") == []
    assert said(ledger, "recent") == ["old", "new"]
    assert said(ledger.for_tenant("other"), "a") == ["theirs"]
    assert ledger.erase(idle_for=QUARTER).parts == [] and ledger.verify().ok


def test_a_sweep_passes_over_a_running_turn_and_a_leased_call(ledger, clock):
    tool = ledger.create("tool")
    tool.append(user("Go"), Message("assistant", (ToolCall("c1", "build", "{}"),)))
    tool.start_call("c1", lease=3600)
    with ledger.create("turn").turn(user("Think"), lease=3600):
        clock.advance(600)
        assert ledger.erase(idle_for=60).parts == []
    clock.advance(600)
    assert gone(ledger.erase(idle_for=60)) == ["turn"]


@pytest.mark.every_store
def test_a_session_that_wakes_after_its_batch_has_begun_loses_nothing(ledger, clock, monkeypatch):
    for id in ("asleep", "wakes"):
        ledger.create(id).append(user("old"))
    clock.advance(100 * DAY)
    session, end = ledger.session("wakes"), eraser._end_if_idle

    def wake_first(*arguments):
        session.append(assistant("new"))
        return end(*arguments)

    monkeypatch.setattr(eraser, "_end_if_idle", wake_first)
    receipt = ledger.erase(idle_for=QUARTER)
    assert (gone(receipt), receipt.in_use, receipt.events) == (["asleep"], ["wakes"], 2)
    assert said(ledger, "wakes") == [e.message.text for e in ledger.transcript("wakes")]
    assert said(ledger, "wakes") == ["old", "new"]


def test_what_is_forked_or_preserved_between_batches_stays(ledger, clock, monkeypatch):
    monkeypatch.setattr(erase, "BATCH", 1)
    for id in ("forked", "preserved", "first"):
        ledger.create(id).append(user("old"))
    clock.advance(100 * DAY)

    def meanwhile(done, _):
        if done == 1:
            ledger.session("forked").fork("fork")
            ledger.preserve(session_id="preserved", reason="case 17")

    receipt = ledger.erase(idle_for=QUARTER, progress=meanwhile)
    assert (gone(receipt), receipt.in_use) == (["first"], ["forked"])
    assert (receipt.preserved, said(ledger, "fork")) == (["preserved"], ["old"])


def test_a_sweep_takes_the_text_that_older_code_left_in_a_stream_it_had_ended(
    ledger, clock, monkeypatch
):
    ledger.create("s").append(user("swordfish"))
    clock.advance(100 * DAY)
    end = eraser._end_if_idle
    with monkeypatch.context() as patch:
        patch.setattr(eraser, "_end_if_idle", lambda *arguments: list(end(*arguments))[:0])
        ledger.erase(idle_for=QUARTER)
    assert b"swordfish" in stored(ledger)
    ledger.erase(idle_for=QUARTER)
    assert b"swordfish" not in stored(ledger) and ledger.verify().ok


def test_one_users_sweep_takes_only_theirs(ledger, clock):
    for name in ("alice", "bob"):
        ledger.create(name, user=name)
    clock.advance(100 * DAY)
    assert gone(ledger.for_user("alice").erase(idle_for=QUARTER)) == ["alice"]
    assert ledger.exists("bob")


@pytest.mark.parametrize(
    "selectors",
    [
        *({"idle_for": span} for span in (None, 0, -1, True, "90", float("nan"), 1e300)),
        {"idle_for": 1, "before": "2100-01-01"},
        {"idle_for": 1, "session_id": "s", "versions": [1]},
        {"idle_for": 1, "aggregate": (Budget, "b")},
        *({"tenant": name} for name in ("other", None, "")),
        {"tenant": "default", "user": "alice"},
    ],
)
def test_a_doubtful_selector_erases_nothing(ledger, clock, selectors):
    ledger.create("s", user="alice")
    clock.advance(DAY)
    with pytest.raises(InvalidArgument):
        ledger.erase(**selectors)
    assert ledger.exists("s")


@pytest.mark.every_store
def test_erasing_a_tenant_leaves_none_of_its_text_and_all_of_the_others(ledger):
    acme = ledger.for_tenant("acme")
    acme.create("s", user="swordfish").append(user("swordfish"))
    acme.work("w").plan("swordfish", tasks={"T1": "swordfish"})
    acme.aggregate(Budget, "b").execute(lambda _: [Moved(5)])
    acme.release(acme.preserve(user="swordfish", reason="swordfish").id, reason="swordfish")
    ledger.create("s").append(user("ours"))
    with pytest.raises(InvalidArgument):
        acme.for_user("swordfish").erase(tenant="acme")
    assert sorted(gone(acme.erase(tenant="acme"))) == ["b", "s", "w"]
    assert b"swordfish" not in stored(ledger) and said(ledger, "s") == ["ours"]
    assert acme.preservations() == [] and acme.erase(tenant="acme").parts == []
    assert ledger.verify(all_tenants=True).ok


def test_a_readable_export_has_their_words_and_nobody_elses(ledger):
    session = ledger.acting_as("alice").create("mine", user="alice", title="Café")
    session.append(user("Привет\x1b[2J\u202e"), assistant("secret"))
    session.remember("The office is in Oslo", shared=True)
    ledger.erase(session_id="mine", versions=[3])
    ledger.work("w", user="alice").plan("Move house", tasks={"T1": "Pack"})
    bobs = ledger.create("bobs", user="bob")
    bobs.remember("Bob likes swordfish")
    bobs.inject(ledger.briefing(user="bob"))
    text = b"".join(ledger.export(user="alice", readable=True)).decode()
    mine, work = json.loads(text)["streams"]
    assert (mine["kind"], mine["id"], work["kind"], work["id"]) == ("session", "mine", "work", "w")
    created, spoke, erased = mine["events"][:3]
    assert (created["actor"], created["data"]["title"], erased["erased"]) == ("alice", "Café", True)
    assert spoke["data"]["message"]["content"][0]["text"] == "Привет\x1b[2J\u202e"
    assert "Привет" in text and "Move house" in text
    assert not any(hidden in text for hidden in ("swordfish", "salt", "\x1b", "\u202e"))
    assert json.loads(b"".join(ledger.export(user="nobody", readable=True)))["streams"] == []


@awaiting
async def test_the_async_ledger_has_it_all(clock):
    async with AsyncLedger("memory://", clock=clock) as ledger:
        await ledger.create("s", user="alice")
        order = await ledger.preserve(user="alice", reason="case 17")
        clock.advance(100 * DAY)
        assert (await ledger.erase(idle_for=QUARTER)).preserved == ["s"]
        assert await ledger.preservations() == [order]
        pieces = [piece async for piece in ledger.export(user="alice", readable=True)]
        assert json.loads(b"".join(pieces))["streams"][0]["id"] == "s"
        await ledger.release(order.id, reason="closed")
        assert gone(await ledger.erase(idle_for=QUARTER)) == ["s"]


def test_the_command_sweeps_exports_and_erases_a_tenant(cli, url, clock):
    with Ledger(url, clock=clock) as ledger:
        for id in ("old", "kept"):
            ledger.create(id, user="alice").append(user("Hello"))
        ledger.for_tenant("acme").create("s")
    assert len(cli("export", "--user", "alice", "--json").json["streams"]) == 2
    id = cli("preserve", "kept", "--reason", "case\x1b[2J").out.strip()
    listed = cli("preservations").out
    assert id in listed and "session kept" in listed and "\x1b" not in listed
    refused = cli("erase", "--user", "alice", "--yes")
    assert refused.status == 1 and id in refused.err
    assert cli("erase", "--idle-for", "90", "--yes").status == 2
    assert cli("erase", "--idle-for", "1m").status == 1
    assert cli("erase", "--idle-for", "1m", "--yes").out.splitlines() == [
        "session old: whole",
        "Kept, as it is preserved: kept",
        "Erased 2 events.",
    ]
    assert cli("release", id, "--reason", "closed", "--json").json["release_reason"] == "closed"
    assert cli("preservations", "--json").json == []
    assert cli("erase", "--whole-tenant", "--yes").status == 2
    assert cli("--tenant", "acme", "erase", "--whole-tenant", "--yes", "--json").json["events"] == 1
    assert [s["id"] for s in cli("list", "--json").json] == ["kept"]


@pytest.mark.every_store
@pytest.mark.parametrize("woken", [False, True], ids=["new", "woken"])
def test_a_fork_that_is_live_as_its_parents_batch_begins_keeps_what_it_inherits(
    ledger, clock, monkeypatch, woken
):
    parent, begin = ledger.create("parent", history=[user("Inherited")]), eraser.begin
    fork = parent.fork("fork") if woken else None
    clock.advance(100 * DAY)

    def late(*arguments):
        monkeypatch.setattr(eraser, "begin", begin)
        (fork or parent.fork("fork")).append(assistant("New"))
        begin(*arguments)

    monkeypatch.setattr(eraser, "begin", late)
    receipt = ledger.erase(idle_for=QUARTER)
    assert gone(receipt) == [] and "parent" in receipt.in_use
    assert said(ledger, "fork") == ["Inherited", "New"]


@pytest.mark.every_store
def test_a_fork_that_is_written_too_late_for_the_sweep_to_see_is_refused(
    ledger, clock, monkeypatch
):
    parent, writer = ledger.create("parent", history=[user("Inherited")]), ledger._scope.log.writer
    clock.advance(100 * DAY)
    write = type(writer).write

    def late(self, commit):
        monkeypatch.setattr(type(writer), "write", write)
        ledger.erase(idle_for=QUARTER)
        return write(self, commit)

    monkeypatch.setattr(type(writer), "write", late)
    with pytest.raises(SessionErased):
        parent.fork("fork")
    assert not ledger.exists("fork") and ledger.verify().ok
