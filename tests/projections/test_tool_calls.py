import pytest
from sqlalchemy import event as engine_events
from sqlalchemy import select
from sqlalchemy.engine import Engine

from support.conversation import calls, result, user
from turnledger import InvalidArgument, Ledger, Message, ToolCall, Usage
from turnledger_projections.tool_calls import ToolCallView


def states(ledger, **options):
    return [call.state for call in ledger.tool_calls(**options)][::-1]


@pytest.mark.every_store
def test_it_follows_each_call_to_its_end(ledger):
    session = ledger.create("s")
    session.append(user("Go"), calls("a", "b", "c", "d"))
    session.start_call("a")
    session.request_approval("c")
    assert states(ledger) == ["started", "requested", "waiting", "requested"]
    session.append(result("a"), Message.tool_result("b", "No.", is_error=True))
    session.decide("c", approved=False)
    session.resolve("d")
    assert states(ledger) == ["succeeded", "failed", "denied", "unknown"]
    late = session.unknown_calls[0].key
    session.append(user("Again"), calls("d"))
    assert states(ledger)[3:] == ["unknown", "requested"]
    session.append(Message.tool_result("d", "No.", is_error=True))
    session.resolve(late, result="It ran.")
    assert states(ledger)[3:] == ["succeeded", "failed"]


@pytest.mark.every_store
def test_it_pages_back_through_one_tool_in_a_period(ledger, clock):
    for id in "abcd":
        ledger.create(id).append(calls("1", "2"), calls("3", name="look"))
        clock.advance(86400)
    asked = {"name": "refund", "since": "2026-03-02", "until": "2026-03-04", "limit": 3}
    first = ledger.tool_calls(**asked)
    second = ledger.tool_calls(**asked, cursor=first.cursor)
    found = [(call.session_id, call.index) for call in (*first, *second)]
    assert (found, second.cursor) == ([("c", 1), ("c", 0), ("b", 1), ("b", 0)], None)
    with pytest.raises(InvalidArgument, match="not a cursor"):
        ledger.tool_calls(cursor="1.2")


@pytest.mark.every_store
def test_it_holds_no_arguments_or_results_and_nothing_erased(ledger):
    def stored():
        view = ledger._scope.runner.view(ToolCallView)
        tables = view.projection.metadata.tables.values()
        return repr(view.query(lambda db: [db.execute(select(t)).all() for t in tables]))

    session = ledger.create("chat", user="alice")
    for name in ("first", "second"):
        made = Message.assistant(tool_calls=[ToolCall("c", name, '{"card": "SECRET"}')])
        session.append(made, result("c", "SECRET"))
    assert "first" in stored() and "SECRET" not in stored()
    ledger.erase(session_id="chat", versions=[2, 5])
    assert "first" not in stored() and states(ledger) == ["erased"]
    ledger.erase(user="alice")
    assert stored() == "[[], []]"


@pytest.mark.every_store
def test_an_adopted_call_of_any_size_is_listed(ledger):
    name = "\0" + "".join(map(chr, range(0x4E00, 0x6000)))
    made = Message.assistant(tool_calls=[ToolCall(name, name)])
    ledger.create().adopt([made, result(name)])
    assert states(ledger, name=name) == ["succeeded"]


def test_the_command_lists_them(cli, on_disk):
    on_disk.create("s").append(calls("c1"), result("c1"), calls("c2", name="look"))
    [found] = cli("tool-calls", "refund", "--json").json
    assert (found["session_id"], found["version"], found["state"]) == ("s", 2, "succeeded")
    assert cli("tool-calls", "--limit", 1).out.split()[-2:] == ["requested", "look"]


QUESTIONS = [
    lambda ledger: ledger.usage(since="2026-03-02"),
    lambda ledger: ledger.for_user("rare").usage(),
    lambda ledger: ledger.for_tenant("small").usage(),
    lambda ledger: ledger.tool_calls(limit=2),
    lambda ledger: ledger.tool_calls(name="rare"),
    lambda ledger: ledger.tool_calls(name="refund", since="2026-03-02"),
    lambda ledger: ledger.for_user("rare").tool_calls(),
    lambda ledger: ledger.for_tenant("small").tool_calls(),
]


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_no_question_of_either_view_reads_more_than_its_answer_needs(request, kind, clock):
    def say(session, name, count):
        made = Message.assistant(tool_calls=[ToolCall("c", name)], usage=Usage(1))
        session.append(*[made, result("c")] * count)

    work = []

    def measure(connection, cursor, statement, parameters, *_):
        if not statement.startswith("SELECT") or not (
            "_charges" in statement or "_v1_calls" in statement
        ):
            return
        raw = cursor.connection
        if kind == "sqlite":
            steps = []
            raw.set_progress_handler(lambda: steps.append(1), 1)
            raw.execute(statement, parameters).fetchall()
            raw.set_progress_handler(None, 0)
            work.append(len(steps))
        else:
            explained = raw.execute(f"EXPLAIN (ANALYZE, FORMAT JSON) {statement}", parameters)
            work.append(rows_read(explained.fetchone()[0][0]["Plan"]))

    with Ledger(request.getfixturevalue(f"{kind}_url"), clock=clock) as ledger:
        say(ledger.create(user="busy"), "refund", 1000)
        clock.advance(86400)
        say(ledger.create(user="rare"), "rare", 2)
        say(ledger.for_tenant("small").create(), "refund", 2)
        for question in QUESTIONS:
            question(ledger)
        engine_events.listen(Engine, "before_cursor_execute", measure)
        try:
            for question in (*QUESTIONS, Ledger.usage):
                question(ledger)
        finally:
            engine_events.remove(Engine, "before_cursor_execute", measure)
    *narrow, everything = work
    assert len(narrow) == len(QUESTIONS) and everything >= 1000
    assert max(narrow) < everything / 50, work


def rows_read(plan):
    own = plan["Actual Rows"] + plan.get("Rows Removed by Filter", 0)
    return max([own, *map(rows_read, plan.get("Plans", ()))])
