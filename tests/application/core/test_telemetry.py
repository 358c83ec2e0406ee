import asyncio
import logging
import subprocess
import sys

import pytest
import structlog
from opentelemetry import trace

from support.guarding import Scripted, ask, chat
from support.telemetry import collecting
from turnledger import (
    AsyncLedger,
    Conflict,
    ContextGuard,
    Message,
    SessionBusy,
    SessionHeld,
    Summary,
    ToolCall,
    Usage,
)
from turnledger_infrastructure.otel import Instruments

MARKER = "ZQMARKER"
user, assistant = Message.user, Message.assistant
CALLING = assistant(MARKER, tool_calls=[ToolCall("c1", "refund", f'{{"why": "{MARKER}"}}')])
USAGE = Usage(10, 5, 200, 30)


@pytest.fixture
def otel(ledger, caplog):
    """It is set up after the ledger is opened, and no test may leave the marker in it."""
    caplog.set_level(logging.DEBUG, "turnledger")
    with collecting() as collected:
        yield collected
        said = collected.everything() + repr([vars(r) for r in caplog.get_records("call")])
    assert MARKER not in said and "committed" in said and "telemetry_failed" not in said


def logged(caplog, event):
    return [record for record in caplog.records if getattr(record, "event", None) == event]


def send(**request):
    counts = {"cache_read_input_tokens": 200, "cache_creation_input_tokens": 30}
    return {
        "type": "message",
        "id": "msg_1",
        "role": "assistant",
        "model": "m-2026",
        "content": [{"type": "text", "text": MARKER}],
        "stop_reason": "end_turn",
        "usage": {"input_tokens": 10, "output_tokens": 5, **counts},
    }


def call(session, sender=send, guard=None):
    guard = guard or ContextGuard(window=100_000)
    guard.call(session, sender, format="anthropic", model="m", max_tokens=50, system=MARKER)


def test_a_turn_its_model_call_and_its_tool_are_one_trace_that_names_their_events(
    ledger, clock, otel
):
    session = ledger.create("s", user=MARKER, title=MARKER, labels={"a": MARKER})
    with session.turn(user(MARKER), key=MARKER):
        session.append(CALLING)
        session.start_call("c1")
        clock.advance(3)
        session.append(Message.tool_result("c1", MARKER, is_error=True))
        call(session, lambda **_: clock.advance(2) or send())
    assert not trace.get_current_span().get_span_context().is_valid
    [turn], [tool], [model] = map(otel.spans, ("invoke_agent", "execute_tool refund", "chat m"))
    assert tool.parent.span_id == model.parent.span_id == turn.context.span_id
    assert [round((s.end_time - s.start_time) / 1e9) for s in (tool, model)] == [3, 2]
    assert (model.kind, tool.attributes["error.type"]) == (trace.SpanKind.CLIENT, "tool_error")
    assert {k.removeprefix("gen_ai."): v for k, v in model.attributes.items() if "gen_ai" in k} == {
        "conversation.id": "s",
        "operation.name": "chat",
        "provider.name": "anthropic",
        "request.model": "m",
        "request.max_tokens": 50,
        "response.model": "m-2026",
        "response.id": "msg_1",
        "response.finish_reasons": ("end_turn",),
        "usage.input_tokens": 240,
        "usage.output_tokens": 5,
        "usage.cache_read.input_tokens": 200,
        "usage.cache_write.input_tokens": 30,
    }
    ends = [ledger.event("s", s.attributes["turnledger.version"]) for s in (turn, tool, model)]
    assert [e.type for e in ends] == ["turn_ended", "appended", "turnledger.model_call_ended"]
    commits = {f"{s.context.span_id:016x}": s for s in otel.spans("turnledger.commit")}
    for event in ledger.events(session_id="s")[1:]:
        _, trace_id, span_id, _ = event.traceparent.split("-")
        first, last = (
            commits[span_id].attributes[f"turnledger.{n}version"] for n in ("first_", "")
        )
        assert int(trace_id, 16) == turn.context.trace_id and first <= event.version <= last
    ledger.erase(session_id="s", versions=[2], reason=MARKER)
    assert ledger.event("s", 2).traceparent is None and ledger.verify().ok


def test_a_failure_is_named_by_its_class_alone(ledger, otel):
    session = ledger.create("s")
    with pytest.raises(ValueError, match=MARKER), session.turn(user(MARKER)):
        ask(ContextGuard(window=100_000), session, Scripted(ValueError(MARKER)))
    with pytest.raises(ZeroDivisionError):
        ledger.create(history=chat(3)).compact(lambda _: 1 / 0, keep_turns=1)
    failed = {s.name: s.attributes["error.type"] for s in otel.spans() if not s.status.is_ok}
    assert failed == {
        "chat m": "ValueError",
        "invoke_agent": "ValueError",
        "turnledger.compact": "ZeroDivisionError",
    }


def test_tokens_agree_with_usage_and_are_on_one_span_each(ledger, otel):
    session = ledger.create("s", history=chat(12))
    summarizer = lambda _: Summary(MARKER, usage=USAGE, model="small")  # noqa: E731
    with session.turn(user(MARKER)):
        call(session, guard=ContextGuard(window=2500, summarizer=summarizer))
    [compaction], [turn] = otel.spans("turnledger.compact"), otel.spans("invoke_agent")
    assert otel.spans("chat small")[0].parent.span_id == compaction.context.span_id
    assert compaction.parent.span_id == otel.spans("chat m")[0].parent.span_id
    assert compaction.parent.span_id == turn.context.span_id

    def hosted(batch):
        batch.end_model_call(batch.begin_model_call("own", {"input": [MARKER]}))
        batch.append(assistant(MARKER, usage=USAGE))

    session.append(user(MARKER))
    session.commit(hosted)
    [row] = ledger.usage(by=())
    on_spans = sum(span.attributes.get("gen_ai.usage.input_tokens", 0) for span in otel.spans())
    assert on_spans == row.total - row.output_tokens == 240 * row.calls
    assert sum(otel.totals("gen_ai.client.token.usage").values()) == row.total
    for _ in range(2):
        session.append(user(MARKER), assistant(MARKER, usage=USAGE), key="once")
    session.fork()
    [row] = ledger.usage(by=())
    assert otel.totals("turnledger.model_calls") == {None: row.calls}
    assert otel.totals("turnledger.tokens", "turnledger.token.type") == {
        name: getattr(row, f"{name}_tokens")
        for name in ("input", "output", "cache_read", "cache_write")
    }


def test_model_calls_can_be_left_to_another_instrumentation(ledger, otel, monkeypatch):
    monkeypatch.setenv("TURNLEDGER_OTEL_MODEL_CALLS", "false")
    call(ledger.create(history=[user(MARKER)]))
    assert "gen_ai.usage" not in otel.everything() and "gen_ai.client" not in otel.everything()
    assert otel.totals("turnledger.tokens") == {None: USAGE.total}


def test_holds_conflicts_and_takeovers_are_counted_and_logged(ledger, clock, otel, caplog):
    session = ledger.create("s")
    stale = ledger.session("s")
    with session.turn(user(MARKER), lease=600):
        session.append(CALLING)
        session.start_call("c1")
        with pytest.raises(SessionBusy), ledger.session("s").turn(wait=0.05):
            pass
        clock.advance(601)
        for held in (lambda: ledger.resume("s"), ledger.session("s").turn().__enter__):
            with pytest.raises(SessionHeld):
                held()
        with ledger.session("s").turn(unanswered="unknown"):
            pass
    with pytest.raises(Conflict):
        stale.append(user(MARKER))
    with session.turn():
        pass
    assert otel.totals("turnledger.conflicts", "error.type") == {"SessionBusy": 1, "Conflict": 1}
    assert otel.totals("turnledger.holds", "turnledger.reason") == {"no_result": 2}
    assert otel.totals("turnledger.takeovers") == {None: 1}
    assert otel.spans("execute_tool")[0].attributes["error.type"] == "unknown_outcome"
    assert [(r.session, r.calls) for r in logged(caplog, "session_held")] == [("s", 1)] * 2
    assert [(r.session, r.lapsed_turn) for r in logged(caplog, "turn_taken_over")] == [("s", 3)]
    commits = sum(event.ends_commit for event in ledger.events())
    assert otel.totals("turnledger.commits", "turnledger.outcome")["committed"] == commits


def test_erasures_rebuilds_and_lag_are_reported(ledger, otel, caplog):
    for id in (None, None):
        ledger.create(id, user=MARKER).append(user(MARKER))
    lag = otel.totals("turnledger.view.lag", "turnledger.log.id")[ledger._scope.log.feed.log_id]
    assert lag == sum(view.lag for view in ledger.views()) > 0
    ledger.erase(user=MARKER, reason=MARKER, dry_run=True)
    ledger.erase(user=MARKER, reason=MARKER)
    [erased] = logged(caplog, "erased")
    assert (erased.tenant, erased.streams, erased.whole) == ("default", 2, 2)
    assert otel.totals("turnledger.erasures") == {None: 1}
    ledger.rebuild("catalog")
    last = logged(caplog, "view_rebuilding")[-1]
    assert (last.view, last.cause) == ("catalog", "requested")
    assert logged(caplog, "views_rebuilt")[0].views == ["catalog"]


def test_tasks_have_their_own_spans_and_log_context(otel, caplog):
    async def request(ledger, id):
        structlog.contextvars.bind_contextvars(request=id, name="a field that records have")
        session = await ledger.create(id)
        with trace.get_tracer("host").start_as_current_span(id) as outer:
            async with session.turn(user(MARKER)):
                await session.append(assistant(MARKER))
                inside = trace.get_current_span(), structlog.contextvars.get_contextvars()
            assert trace.get_current_span() is outer
        assert inside[0].parent.span_id == outer.context.span_id and inside[1]["session"] == id
        assert inside[0].attributes["gen_ai.conversation.id"] == id
        assert structlog.contextvars.get_contextvars().keys() == {"request", "name"}

    async def scenario():
        async with AsyncLedger("memory://") as ledger:
            await asyncio.gather(request(ledger, "a"), request(ledger, "b"))

    asyncio.run(scenario())
    assert {(r.request, r.session) for r in logged(caplog, "committed")} == {("a", "a"), ("b", "b")}


def test_telemetry_that_fails_does_not_fail_a_commit(ledger, caplog, monkeypatch):
    monkeypatch.setattr(Instruments, "record", lambda *_: 1 / 0)
    with collecting():
        session = ledger.create()
        with session.turn(user("Hello")):
            pass
    assert session.version == 4 and logged(caplog, "telemetry_failed")


def test_it_loads_nothing_until_the_host_sets_a_provider_and_takes_up_each_as_it_comes():
    program = """
import sys
from turnledger import Ledger, Message
ledger = Ledger("memory://")
session = ledger.create("s")
assert "opentelemetry" not in sys.modules
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider, export
from opentelemetry.sdk.trace import TracerProvider
session.retitle("imported")
metrics.set_meter_provider(MeterProvider([reader := export.InMemoryMetricReader()]))
session.retitle("metrics")
assert "turnledger.commits" in reader.get_metrics_data().to_json()
trace.set_tracer_provider(TracerProvider())
session.retitle("traces")
assert [bool(event.traceparent) for event in ledger.events()] == [False, False, False, True]
"""
    subprocess.run([sys.executable, "-c", program], check=True)
