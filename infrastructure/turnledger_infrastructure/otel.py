"""OpenTelemetry's API, used only once the host has set a provider of traces or of metrics."""

import os
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

Attributes: TypeAlias = Mapping[str, Any]
Readings: TypeAlias = Callable[[], Iterable[tuple[int, Attributes]]]

_modules = sys.modules
_SECONDS = [0.01 * 2**n for n in range(14)]
_HISTOGRAMS = {
    "turnledger.commit.duration": ("s", [0.0001 * 2**n for n in range(18)]),
    "gen_ai.client.operation.duration": ("s", _SECONDS),
    "gen_ai.execute_tool.duration": ("s", _SECONDS),
    "gen_ai.invoke_agent.duration": ("s", _SECONDS),
    "gen_ai.client.token.usage": ("{token}", [4.0**n for n in range(14)]),
}
_COUNTERS = {
    "turnledger.commits": "{commit}",
    "turnledger.conflicts": "{conflict}",
    "turnledger.model_calls": "{call}",
    "turnledger.tokens": "{token}",
    "turnledger.holds": "{hold}",
    "turnledger.takeovers": "{takeover}",
    "turnledger.erasures": "{erasure}",
}


def is_configured() -> bool:
    """Every commit asks. The API's own getters read the environment, which costs too much.

    Should these globals ever be renamed, the answer is yes, and the API's no-ops take over.
    """
    if "opentelemetry" not in _modules:
        return False
    trace = _modules.get("opentelemetry.trace")
    if trace and getattr(trace, "_TRACER_PROVIDER", True):
        return True
    metrics = _modules.get("opentelemetry.metrics._internal")
    return bool(metrics and getattr(metrics, "_METER_PROVIDER", True))


class Instruments:
    """`reports_calls` is false where another library gives the GenAI figures of the same calls.

    If the host has set only one kind of provider, the API takes up the other when it comes.
    """

    def __init__(self, view_lags: Readings) -> None:
        from opentelemetry import context, metrics, trace

        self.context, self.trace = context, trace
        self.reports_calls = os.environ.get("TURNLEDGER_OTEL_MODEL_CALLS", "").lower() != "false"
        self._tracer, meter = trace.get_tracer("turnledger"), metrics.get_meter("turnledger")
        self._record = {
            name: meter.create_histogram(name, unit, explicit_bucket_boundaries_advisory=at).record
            for name, (unit, at) in _HISTOGRAMS.items()
        } | {name: meter.create_counter(name, unit).add for name, unit in _COUNTERS.items()}
        observe = [lambda _: [metrics.Observation(*reading) for reading in view_lags()]]
        meter.create_observable_gauge("turnledger.view.lag", observe, "{event}")

    def record(self, name: str, value: float, attributes: Attributes | None = None) -> None:
        self._record[name](value, _given(attributes or {}))

    def start(
        self,
        name: str,
        attributes: Attributes,
        parent: Any = None,
        *,
        is_client: bool = False,
        at: int | None = None,
    ) -> Any:
        """With no `parent`, it is a child of the current span."""
        kind = self.trace.SpanKind.CLIENT if is_client else self.trace.SpanKind.INTERNAL
        within = parent and self.trace.set_span_in_context(parent)
        return self._tracer.start_span(name, within, kind, _given(attributes), start_time=at)

    def end(
        self, span: Any, error: str | None = None, attributes: Attributes | None = None
    ) -> None:
        """An error's text may quote a message, so a span has only its type."""
        span.set_attributes(_given({**(attributes or {}), "error.type": error}))
        if error:
            span.set_status(self.trace.StatusCode.ERROR)
        span.end()

    def current(self) -> Any:
        span = self.trace.get_current_span()
        return span if span.get_span_context().is_valid else None


def traceparent(span: Any) -> str | None:
    """As in W3C Trace Context."""
    ids = span.get_span_context()
    return (
        f"00-{ids.trace_id:032x}-{ids.span_id:016x}-{ids.trace_flags:02x}" if ids.is_valid else None
    )


def _given(attributes: Attributes) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if value is not None}
