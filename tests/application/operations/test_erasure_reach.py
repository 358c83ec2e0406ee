"""What an erasure reaches beyond its sources, and what cannot undo it."""

import json
import shutil
from pathlib import Path

import psycopg
import pytest
from langgraph.graph import MessagesState
from sqlalchemy import make_url

from support import graphs
from support.agent_files import ClaudeCode
from support.conversation import assistant, calls, context, system, texts, turns, user
from support.guarding import Scripted, ask, chat, prose
from support.traces import SECRET, traces
from turnledger import ContextGuard, Erased, InvalidArgument, Ledger, Preserved
from turnledger.extend import ERASED, Aggregate, Event
from turnledger.integrations.langgraph import LedgerSaver


def logged(ledger):
    return repr(list(ledger.events()))


def ids(receipt):
    return {part.id for part in receipt.parts if part.whole}


def saved(name, chunks):
    Path(name).write_bytes(chunks if isinstance(chunks, bytes) else b"".join(chunks))
    return name


def outgrown(ledger):
    """The ids of a conversation that the guard has moved twice."""
    session, chain = ledger.create("s", user="alice"), ["s"]
    guard = ContextGuard(4000, compaction="handoff", threshold=0.1, keep_turns=1, min_gap=1)
    for n in range(2):
        session.append(*chat(6), user(f"{SECRET} {n}"))
        ask(guard, session, Scripted())
        chain.append(session.id)
    assert len(set(chain)) == 3
    return chain


@pytest.mark.parametrize("named", range(3))
def test_a_conversation_that_the_guard_moved_goes_whole_by_any_of_its_ids(ledger, named):
    chain = outgrown(ledger)
    ledger.session(chain[-1]).handoff("by-the-host")
    assert ids(ledger.erase(session_id=chain[named], dry_run=True)) == set(chain)
    assert ids(ledger.erase(session_id=chain[named])) == set(chain)
    assert SECRET not in logged(ledger) and ledger.exists("by-the-host")


def test_erasing_a_moved_message_takes_its_original_and_an_edit_leaves_it(ledger):
    *_, middle, last = outgrown(ledger)
    [moved] = [m for m in ledger.session(last).context() if m.text == f"{SECRET} 1"]
    receipt = ledger.erase(session_id=last, versions=[moved.version])
    assert middle in [part.id for part in receipt.parts] and f"{SECRET} 1" not in logged(ledger)

    session = ledger.create("edited", history=[user("Teh word")])
    session.commit(lambda batch: batch.stage(user("The word"), edit_of=2))
    ledger.erase(session_id="edited", versions=[3])
    assert texts(ledger.session("edited").context()) == ["Teh word"]


def test_erasing_a_message_takes_the_graphs_input_that_it_came_from(ledger):
    class State(MessagesState):
        query: str
        plan: str

    def answer(state):
        return {"messages": [("user", state["query"]), ("ai", "ok")]}

    graph = graphs.chain(LedgerSaver(ledger), answer, state=State)
    graph.invoke({"query": "Hello there", "plan": "gold"}, graphs.CONFIG)
    graph.invoke({"query": f"It is {SECRET}"}, graphs.CONFIG)
    ledger.erase(session_id="t", versions=[ledger.session("t").context()[2].version])
    assert not graphs.holds(ledger, SECRET)
    state = graph.invoke({"query": "Go on"}, graphs.CONFIG)
    assert graphs.texts(state["messages"])[::2] == ["Hello there", "[erased]", "Go on"]
    assert state["plan"] == "gold"


def test_a_work_takes_its_delegates_and_their_successors_and_no_other_session(ledger):
    work = ledger.work("w", user="alice")
    work.plan("Goal", tasks={"T1": "Do it"})
    child = work.delegate("T1", agent="a")
    successor = child.handoff()
    ledger.create("tied", user="alice", work="w")
    ledger.create("bobs", user="bob", labels=child.labels)
    order = ledger.preserve(session_id=child.id, reason="case")
    with pytest.raises(Preserved):
        ledger.erase(work="w")
    ledger.release(order.id, reason="closed")
    assert ids(ledger.erase(work="w")) == {"w", child.id, successor.id}


def test_a_hosts_own_label_named_parent_ties_nothing(ledger):
    ledger.create("s")
    ledger.create("other", labels={"parent": "s"})
    assert ids(ledger.erase(session_id="s")) == {"s"}


def calling_with(**params):
    return lambda session: ask(ContextGuard(8000), session, Scripted(), **params)


def in_a_turn(session, *messages):
    with session.turn(*messages, key="k"):
        pass


def hosted(session, **request):
    session.commit(lambda batch: batch.begin_model_call("anthropic", request))


WAYS = {
    "inject": lambda s, b: s.inject(b),
    "system=": lambda s, b: calling_with(system=b)(s),
    "blocks": lambda s, b: calling_with(system=[{"type": "text", "text": "Be kind. " + b}])(s),
    "context": lambda s, b: s.append(context(b), user("q")),
    "system": lambda s, b: s.append(system(b + " Be kind.")),
    "turn": lambda s, b: in_a_turn(s, context(b), user("q")),
    "rewrite": lambda s, b: s.rewrite([system(b), *s.context()]),
    "host's parameter": lambda s, b: hosted(s, system=b, messages=s.context()),
    "host's message": lambda s, b: hosted(s, messages=[{"role": "user", "content": b}]),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_briefing_goes_with_what_it_quotes_and_names_no_other_users_session(ledger, way):
    ledger.create("hr-case", user="alice").remember(SECRET, shared=True)
    bob = ledger.for_user("bob")
    briefing = bob.briefing()
    WAYS[way](bob.create("s", history=[user("Hello")]), briefing)
    seen = logged(bob) + b"".join(bob.export(user="bob")).decode()
    assert SECRET in seen and "hr-case" not in seen
    ledger.erase(session_id="hr-case")
    with pytest.raises(Erased):
        WAYS[way](bob.create("later", history=[user("Hello")]), briefing)
    assert SECRET not in logged(ledger) and ledger.verify().ok


def test_one_users_notes_do_not_say_where_another_shared_a_fact(ledger, tmp_path):
    ledger.create("hr-case", user="alice").remember("Closed at five", shared=True)
    ledger.notes("notes", user="bob")
    written = "".join(page.read_text() for page in tmp_path.rglob("*.md"))
    assert "Closed at five" in written and "hr-case" not in written and "alice" not in written


def test_a_sweep_leaves_a_shared_fact_that_a_live_session_rests_on(ledger, clock):
    ledger.create("hr-case", user="alice").remember(SECRET, shared=True)
    clock.advance(1000)
    ledger.create("s", user="bob").append(system(ledger.briefing(user="bob")))
    assert ledger.erase(idle_for=500).in_use == ["hr-case"]


class Granted(Event, frozen=True):
    event_type = "acme.granted"

    cents: int


class Spent(Event, frozen=True):
    event_type = "acme.spent"
    permanent = ("cents", "currency")

    cents: int
    currency: str = "EUR"
    refunded: bool = False


class Noted(Event, frozen=True):
    event_type = "acme.noted"
    permanent = ("cents",)

    cents: int
    note: str


class Budget(Aggregate):
    kind, events, left = "acme.budget", (Granted, Spent), 0

    def apply(self, event):
        self.left += event.data.cents * (1 if isinstance(event.data, Granted) else -1)


def test_a_persons_name_and_reasons_go_from_others_sessions_and_the_decision_stays(
    durable_url, tmp_path
):
    with Ledger(durable_url) as ledger:
        session = ledger.create("bobs", user="bob", history=[user("Refund me"), calls("c")])
        session.request_approval("c")
        her = ledger.acting_as(SECRET)
        her.session("bobs").decide("c", approved=False, reason=f"{SECRET} says no")
        ledger.create("old", user="carol")
        her.erase(session_id="old", reason=f"{SECRET} was asked to")
        her.erase(session_id="bobs", versions=[1])
        her.create("hers", user=SECRET)
        assert b"says no" in b"".join(ledger.for_user(SECRET).export(user=SECRET))

        her.erase(user=SECRET)
        assert traces(durable_url, tmp_path) == 0 and ledger.verify(all_tenants=True).ok
        [decision] = ledger.for_user("bob").events(type="call_decided")
        assert (decision.data.approved, decision.actor) == (False, None)
        said, _, denial = ledger.resume("bobs").context()
        assert (said.text, denial.result.outcome) == ("Refund me", "denied")


def test_erasing_an_actor_never_changes_a_teams_aggregate(ledger):
    ledger.aggregate(Budget, "a").execute(lambda _: [Granted(100)])
    ledger.acting_as("alice").aggregate(Budget, "a").execute(lambda _: [Spent(30)])
    ledger.acting_as("alice").aggregate(Budget, "b").execute(lambda _: [Granted(5)])
    assert ledger.erase(user="alice").in_use == ["b"]
    assert [ledger.aggregate(Budget, id).state.left for id in "ab"] == [70, 5]
    assert [event.session_id for event in ledger.events(actor="alice")] == ["b"]


def test_permanent_fields_can_be_read_and_no_other_passes_for_a_value(ledger):
    ledger.create("s").commit(lambda batch: batch.record(Spent(7, refunded=True), Noted(5, "x")))
    ledger.erase(session_id="s")
    spent, noted = ledger.events(type=["acme.spent", "acme.noted"])
    assert (spent.permanent, noted.permanent) == ({"cents": 7, "currency": "EUR"}, {"cents": 5})
    assert (spent.data.cents, spent.data.refunded, noted.data) == (7, ERASED, None)
    with pytest.raises(Erased):
        bool(spent.data.refunded)
    assert ledger.caption(spent)


@pytest.mark.parametrize("through", ["open handle", "new handle", "compacted", "fork", "new id"])
def test_a_keyed_retry_stores_nothing_again(ledger, through):
    session = ledger.create("s", user="alice")
    behind = ledger.session("s")
    session.append(user(SECRET), key="k")
    session.append(assistant("ok"), *turns(2))
    fork = session.fork("f")
    for _ in range(2 if through == "new id" else 0):
        ledger.erase(session_id="s")
        session = ledger.session("s", create=True)
    if through != "new id":
        ledger.erase(session_id="s", versions=[2])
    if through == "compacted":
        ledger.session("s").compact(keep_turns=1)
        ledger._scope.log.cache.clear()
    handles = {"open handle": [session, behind], "fork": [fork, ledger.session("f")]}
    for handle in handles.get(through, [ledger.session("s")]):
        handle.status  # noqa: B018  A read takes the erasure in.
        for guess in (SECRET, "wrong"):
            assert handle.append(user(guess), key="k").duplicate
    assert SECRET not in logged(ledger)
    assert not ledger.session("s").append(user("new"), key="other").duplicate


@pytest.mark.parametrize("selectors", [{}, {"versions": [2, 3]}], ids=["whole", "its commit"])
def test_a_turn_that_was_erased_is_answered_already(ledger, selectors):
    with (session := ledger.create("s")).turn(user(SECRET), key="k"):
        session.append(assistant("ok"))
    ledger.erase(session_id="s", **selectors)
    with ledger.session("s", create=True).turn(user(SECRET), key="k") as turn:
        assert turn.answered and turn.replies
    assert SECRET not in logged(ledger)


def test_a_frameworks_input_that_was_withdrawn_and_erased_does_not_begin_afresh(ledger):
    session = ledger.create("s")
    with pytest.raises(ConnectionError), session.turn(key="k", opening=True):
        asked = session.append(user(SECRET)).version
        session.commit(lambda batch: batch.retract([asked]))
        raise ConnectionError
    ledger.erase(session_id="s", versions=[asked])
    with ledger.session("s").turn(key="k", opening=True) as turn:
        assert turn.answered


def listed(name, *said):
    roles = ["user", "assistant"] * len(said)
    messages = [{"role": role, "content": text} for role, text in zip(roles, said, strict=False)]
    return saved(name, json.dumps(messages).encode())


@pytest.mark.parametrize("whole", [True, False], ids=["whole", "one message"])
@pytest.mark.parametrize("again", ["alice", "bob", None])
@pytest.mark.parametrize("kind", ["short", "long", "agent"])
def test_no_import_of_the_same_or_a_grown_file_brings_it_back(ledger, kind, again, whole):
    agent = ClaudeCode()

    def file(grown):
        if kind == "agent":
            agent.turn("more") if grown else (agent.user(SECRET), agent.assistant("ok"))
            return agent.write()
        name = "renamed.json" if grown and kind == "long" else "chat.json"
        return listed(name, SECRET, prose(40) if kind == "long" else "ok", *["more"] * grown)

    [first] = ledger.import_file(path := file(False), user="alice")
    ledger.erase(session_id=first.id, **{} if whole else {"versions": [2]})
    ledger.import_file(path, user=again)
    ledger.import_file(file(True), user=again)
    assert SECRET not in logged(ledger)
    assert ledger.import_file(listed("other.json", "Hello", "ok"), user=again)[0].new


def test_a_sub_agent_that_is_new_to_an_erased_session_is_not_imported(ledger):
    (agent := ClaudeCode()).turn(1)
    ledger.erase(session_id=agent.imported(ledger).id)
    agent.user(SECRET, after=None, isSidechain=True, agentId="x")
    ledger.import_file(agent.write())
    assert not ledger.sessions()


def test_an_imported_id_confirms_no_guess_at_a_short_text():
    def id_for(pin):
        return Ledger("memory://").import_file(listed("chat.json", pin, prose(40)))[0].id

    assert id_for("1234") == id_for("9999")


def test_conversations_that_differ_only_in_short_texts_are_each_imported_once(ledger):
    def imported():
        return [ledger.import_file(listed("chat.json", pin, "ok"))[0] for pin in ("1234", "9999")]

    first, second = imported(), imported()
    assert [each.new for each in first + second] == [True, True, False, False]
    assert [each.id for each in first] == [each.id for each in second]


def test_the_list_of_erasures_erases_a_restored_store_again_and_nothing_newer(cli, url, path):
    with Ledger(url) as ledger:
        ledger.create("part", user="bob", history=[user(SECRET), assistant("Stays")])
        ledger.for_tenant("acme").create("whole", user=SECRET).append(user(SECRET))
    shutil.copy(path, "backup")
    with Ledger(url) as ledger:
        ledger.session("part").append(user(SECRET))
        ledger.create("later").append(user(SECRET), key="k")
        ledger.erase(session_id="part", versions=[2, 4], reason=SECRET)
        ledger.erase(session_id="later")
        ledger.for_tenant("acme").erase(user=SECRET)
    assert cli("erasures", "-o", "list").status == 0
    assert SECRET not in Path("list").read_text()
    for file in path.parent.glob("ledger*"):
        file.unlink()
    shutil.move("backup", path)
    with Ledger(url) as ledger:
        ledger.session("part").append(user("Has version 4 now"))
        with pytest.raises(InvalidArgument, match="tenant acme"):
            ledger.apply_erasures("list")
        cut = saved("cut", Path("list").read_bytes().splitlines(keepends=True)[:-1])
        with pytest.raises(InvalidArgument, match="should list 3"):
            ledger.apply_erasures(cut, all_tenants=True)
    assert cli("erasures", "--apply", "list", "--dry-run", "--json").json["events"] == 3
    assert traces(url, path.parent)
    for due in (3, 0):
        assert cli("erasures", "--apply", "list", "--yes", "--json").json["events"] == due
    with Ledger(url) as ledger:
        assert ledger.session("later", create=True).append(user(SECRET), key="k").duplicate
        assert texts(ledger.session("part").context()) == ["[erased]", "Stays", "Has version 4 now"]
        assert traces(url, path.parent) == 0 and ledger.verify(all_tenants=True).ok


@pytest.mark.parametrize("order", ["ab", "ba", "user"])
def test_a_follower_of_one_user_hears_of_each_of_their_erasures_and_no_other(ledger, order):
    for id, owner in (("a", "alice"), ("bobs", "bob"), ("nobodys", None), ("b", "alice")):
        ledger.create(id, user=owner)
    alice = ledger.for_user("alice")
    cursor, heard = list(alice.follow(timeout=0))[-1].cursor, []
    steps = [{"user": "alice"}] if order == "user" else [{"session_id": id} for id in order]
    for selectors in ({"user": "bob"}, *steps, {"session_id": "nobodys"}):
        ledger.erase(**selectors)
        heard.append([(e.type, e.session_id) for e in alice.follow(after=cursor, timeout=0)])
    assert heard[0] == [] and len(heard[1]) == (2 if order == "user" else 1)
    assert sorted(heard[-1]) == [("erased", "a"), ("erased", "b")]


@pytest.mark.parametrize("claimed", [False, True])
@pytest.mark.parametrize("at", [3, 5], ids=["within a commit", "at its end"])
def test_a_forks_export_has_nothing_that_its_parent_said_later(ledger, at, claimed):
    said = [user("The bug"), assistant("I see it"), user("Between"), assistant("ok")]
    session = ledger.create("s", user=None if claimed else "alice", history=said)
    session.append(user(SECRET))
    session.fork("f", version=at)
    ledger.session("s", user="alice")
    ledger.erase(session_id="s", versions=[2])
    record = Path(saved("f.jsonl", ledger.export(session_id="f"))).read_text()
    assert SECRET not in record and ("Between" in record) == (at == 5)

    with Ledger("memory://") as elsewhere, Ledger("memory://") as third:
        elsewhere.import_file("f.jsonl", user="alice")
        assert elsewhere.session("f").context() == ledger.session("f").context()
        third.import_file(saved("again.jsonl", elsewhere.export(session_id="s")))
        assert elsewhere.verify().ok and third.verify().ok
        before = logged(ledger)
        ledger.import_file("f.jsonl")
        ledger.import_file("again.jsonl")
        assert third.copy_to(ledger).ok and ledger.copy_to(elsewhere).ok
        assert logged(ledger) == before and elsewhere.verify().ok


@pytest.mark.parametrize("sampled_before", [False, True])
def test_postgres_keeps_no_sample_of_erased_text(postgres_url, sampled_before):
    server = make_url(postgres_url)
    plain = server.set(drivername="postgresql", query={}).render_as_string(hide_password=False)
    schema = server.query["schema"]
    with Ledger(postgres_url) as ledger, psycopg.connect(plain, autocommit=True) as database:

        def each(query, *values):
            return [row[0] for row in database.execute(query, [schema, *values])]

        def sampled():
            holds = "concat(most_common_vals, histogram_bounds) LIKE %s"
            return each(f"SELECT 1 FROM pg_stats WHERE schemaname = %s AND {holds}", f"%{SECRET}%")

        ledger.create(user=SECRET, title=SECRET, labels={SECRET: SECRET}).append(user(SECRET))
        for n in range(3):
            ledger.create(user=f"user {n}", labels={str(n): str(n)}).append(user(f"hello{n}"))
        ledger.project()
        as_in_an_older_release = """
            SELECT format('ALTER TABLE %%I.%%I ALTER %%I SET STATISTICS -1',
                          table_schema, table_name, column_name)
            FROM information_schema.columns WHERE table_schema = %s AND table_name ~ '_v[0-9]+_'
        """
        for statement in each(as_in_an_older_release) if sampled_before else ():
            database.execute(statement)
        tables = "SELECT relid::regclass::text FROM pg_stat_user_tables WHERE schemaname = %s"
        database.execute(f"ANALYZE {', '.join(each(tables))}")
        assert bool(sampled()) == sampled_before
        ledger.erase(user=SECRET)
        assert sampled() == [] and ledger.search("hello1")
