"""The model calls that a commit ends, in the terms of OpenTelemetry's GenAI conventions."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice

from turnledger.core.telemetry import OPERATION, VERSION, Finished, History
from turnledger_domain.charges import Charge
from turnledger_domain.events import Recorded
from turnledger_domain.model_calls.events import ModelCalled, ModelCallEnded, UsageReported
from turnledger_domain.session.billing import charge_of

_LOOK_BACK = 500
_PROVIDERS = ("anthropic", "openai")
_SPELLINGS = {  # Pydantic AI's and LangChain's names, where the conventions have another.
    **dict.fromkeys(("bedrock", "amazon_bedrock"), "aws.bedrock"),
    **dict.fromkeys(("google-gla", "google_genai"), "gcp.gemini"),
    **dict.fromkeys(("google-vertex", "google_vertexai"), "gcp.vertex_ai"),
    "azure": "azure.ai.openai",
    "mistral": "mistral_ai",
    "xai": "x_ai",
}
_SETTINGS = {
    "max_tokens": "max_tokens",
    "max_completion_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "temperature": "temperature",
    "top_p": "top_p",
}


def model_calls(commit: Sequence[Recorded], history: History) -> Iterator[Finished]:
    """Tokens are those that are charged, so they add up to the ledger's usage."""
    for index, event in enumerate(commit):
        if (charge := charge_of(event)) is None:
            continue
        if isinstance(event.data, UsageReported):
            yield _call(event, charge, None, event.data.provider or "unknown", {})
        elif isinstance(ending := event.data, ModelCallEnded):
            # A host may give the usage with the reply, and not with the attempt's end.
            later = filter(None, map(charge_of, commit[index + 1 :]))
            same = (each for each in later if each.attempt == charge.attempt)
            charge = charge if charge.usage.total else next(same, charge)
            earlier = islice(chain(reversed(commit[:index]), history()), _LOOK_BACK)
            yield _attempt(event, ending, charge, earlier)


def _attempt(
    event: Recorded, ending: ModelCallEnded, charge: Charge, earlier: Iterator[Recorded]
) -> Finished:
    details: dict[str, object] = {
        "turnledger.attempt": ending.number,
        "turnledger.outcome": ending.outcome,
        "gen_ai.response.id": ending.response_id,
        "gen_ai.response.finish_reasons": [ending.stop_reason] if ending.stop_reason else None,
    }
    requested, provider, seconds = None, "unknown", None
    for start in earlier:
        if isinstance(called := start.data, ModelCalled) and called.number == ending.number:
            requested = (charge_of(start) or Charge()).model
            of_format = (p for p in _PROVIDERS if called.format.startswith(p))
            provider = called.provider or next(of_format, provider)
            seconds = (event.time - start.time).total_seconds()
            details["turnledger.first_version"] = start.version
            for name, setting in _SETTINGS.items():
                if type(value := called.params.get(name)) in (int, float):
                    details[f"gen_ai.request.{setting}"] = value
            break
    error: str | None = (
        None if ending.outcome in ("replied", "cut_off", "empty") else ending.outcome
    )
    if ending.failure:
        error = ending.failure.error or ending.failure.kind
    return _call(event, charge, requested, provider, details)._replace(seconds=seconds, error=error)


def _call(
    event: Recorded,
    charge: Charge,
    requested: str | None,
    provider: str,
    details: dict[str, object],
) -> Finished:
    usage, model = charge.usage, requested or charge.model
    # The conventions count cached tokens as input, where `Usage` keeps them apart.
    tokens = {"input": usage.total - usage.output_tokens, "output": usage.output_tokens}
    cached = {
        "cache_read.input": usage.cache_read_tokens,
        "cache_write.input": usage.cache_write_tokens,
    }
    counts = tokens | cached if usage.total else {}
    kind = {
        OPERATION: "chat",
        "gen_ai.provider.name": _SPELLINGS.get(provider, provider),
        "gen_ai.request.model": model,
        "gen_ai.response.model": charge.model,
    }
    details |= {f"gen_ai.usage.{name}_tokens": count for name, count in counts.items()}
    details |= {VERSION: event.version, "turnledger.purpose": charge.purpose}
    name, metric = f"chat {model}" if model else "chat", "gen_ai.client.operation.duration"
    return Finished(name, metric, None, kind, details, None, tokens if usage.total else {})
