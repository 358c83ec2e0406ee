"""OpenTelemetry's real SDK, with exporters in memory, for the length of a `with` block."""

from collections import Counter
from contextlib import contextmanager
from unittest.mock import patch

import pytest
from opentelemetry import trace
from opentelemetry.metrics import _internal as metrics
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from turnledger import LedgerError, ToolCall
from turnledger.core import telemetry


class Collected:
    def __init__(self):
        self._exporter, self._reader = InMemorySpanExporter(), InMemoryMetricReader()
        self.traces = TracerProvider(shutdown_on_exit=False)
        self.traces.add_span_processor(SimpleSpanProcessor(self._exporter))
        self.meters = MeterProvider([self._reader], shutdown_on_exit=False)

    def spans(self, prefix=""):
        ours = (s for s in self._exporter.get_finished_spans() if s.name.startswith(prefix))
        return [span for span in ours if span.instrumentation_scope.name == "turnledger"]

    def totals(self, name, by=None):
        found = Counter()
        for resource in self._reader.get_metrics_data().resource_metrics:
            for metric in (m for scope in resource.scope_metrics for m in scope.metrics):
                for point in metric.data.data_points if metric.name == name else ():
                    value = point.sum if hasattr(point, "sum") else point.value
                    found[point.attributes.get(by)] += value
        return dict(found)

    def everything(self):
        spans = (span.to_json() for span in self.spans())
        return "".join([*spans, self._reader.get_metrics_data().to_json()])


@contextmanager
def collecting():
    """The API lets a process set its providers only once, so this puts them in place itself."""
    collected = Collected()
    telemetry._instruments.cache_clear()
    try:
        with (
            patch.object(trace, "_TRACER_PROVIDER", collected.traces),
            patch.object(metrics, "_METER_PROVIDER", collected.meters),
        ):
            yield collected
    finally:
        telemetry._instruments.cache_clear()


class TracedRuns:
    """Cases for each built-in adapter's `AdapterConformance`."""

    def test_a_run_is_one_trace_with_no_content(self, stage):
        scene = stage.scene(ToolCall("c1", "refund", '{"order": 17}'), "ZQMARKER")
        with collecting() as otel:
            self.run(scene, "ZQMARKER")
            assert not trace.get_current_span().get_span_context().is_valid
            said, tokens = otel.everything(), otel.totals("turnledger.tokens")
        [turn], [tool] = otel.spans("invoke_agent"), otel.spans("execute_tool refund")
        calls = otel.spans("chat")
        assert [span.attributes["gen_ai.usage.input_tokens"] for span in calls] == [11, 11]
        assert {span.parent.span_id for span in (tool, *calls)} == {turn.context.span_id}
        assert tokens == {None: stage.ledger.info(scene.id).tokens} == {None: 36}
        assert "unknown" not in {span.attributes["gen_ai.provider.name"] for span in calls}
        assert "ZQMARKER" not in said and "Paid by" not in said

    def test_a_call_is_paid_for_though_its_session_is_erased_during_it(self, stage):
        scene, ledger = stage.scene("Hello"), stage.ledger
        scene.in_model = lambda: ledger.erase(session_id=scene.id)
        with collecting() as otel:
            with pytest.raises(LedgerError):
                self.run(scene, "Hi")
            assert otel.totals("turnledger.tokens") == {None: 18}
        assert [(row.calls, row.total) for row in ledger.usage(by=())] == [(1, 18)]
