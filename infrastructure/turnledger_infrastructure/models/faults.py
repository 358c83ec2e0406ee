"""Says why a provider refused a call, so that only a real overflow costs any history."""

import re
from collections.abc import Sequence
from typing import Literal, TypeAlias

import msgspec

from turnledger_domain.values import MAX_ID_LENGTH
from turnledger_infrastructure.models import wordings
from turnledger_infrastructure.models.evidence import Evidence

FaultKind: TypeAlias = Literal[
    "overflow",
    "bytes",
    "field_length",
    "reasoning",
    "rate_limit",
    "over_rate_limit",
    "billing",
    "output_cap",
    "other",
]

_NAMED_FIELD = re.compile(r"invalid '([^']{1,200})'", re.IGNORECASE)
_CONTENT_FIELD = re.compile(r"(?:messages|input)\b(?!.*[._](?:id|name)$)")


class Fault(msgspec.Struct, frozen=True, omit_defaults=True):
    """What went wrong, with none of the message's text: a message may quote the conversation.

    `input_tokens` is set only when the provider gave an exact count, and `output_tokens` is the
    output that was asked for. `limit` depends on the kind: the window, the most that the model
    writes, the tokens allowed in a period, or a field's length in characters. Waiting never helps
    an `over_rate_limit`, where the one request is larger than the period's allowance.
    """

    kind: FaultKind
    status: int | None = None
    code: str | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    limit: int | None = None


def classify(error: object, patterns: Sequence[str] = ()) -> Fault:
    """Classify an exception with its causes, or a stream's error object or event. Never raises.

    `patterns` are further regular expressions that mean overflow, matched without regard to case.
    They decide only what would otherwise be `other`. One that does not compile is plain text.
    """
    evidence = Evidence(error)
    kind, numbers = _judged(evidence, [patterns] if isinstance(patterns, str) else patterns)
    return Fault(kind, evidence.status, evidence.code, **numbers)


def _judged(evidence: Evidence, patterns: Sequence[str]) -> tuple[FaultKind, dict[str, int]]:
    """The look-alikes go first, as they borrow the words of an overflow."""
    if 402 in evidence.statuses or wordings.BILLING.found_in(evidence):
        return "billing", {}
    if 429 in evidence.statuses or wordings.RATE_LIMIT.found_in(evidence):
        demand = wordings.DEMAND.numbers(evidence)
        if demand and demand["requested"] > demand["limit"]:
            return "over_rate_limit", {"limit": demand["limit"]}
        return "rate_limit", wordings.RATE_LIMIT.numbers(evidence)
    if wordings.OUTPUT_CAP.found_in(evidence):
        return "output_cap", wordings.OUTPUT_CAP.numbers(evidence)
    if 413 in evidence.statuses or wordings.BYTES.found_in(evidence):
        return "bytes", {}
    if wordings.FIELD_LENGTH.found_in(evidence):
        numbers = wordings.FIELD_LENGTH.numbers(evidence)
        if _is_about_content(evidence, numbers.get("limit")):
            return "field_length", numbers
        return "other", {}
    if wordings.REASONING.found_in(evidence):
        return "reasoning", {}
    if wordings.OVERFLOW.found_in(evidence) or any(_matches(p, evidence) for p in patterns):
        numbers = wordings.OVERFLOW.numbers(evidence) | evidence.counts
        output, limit = numbers.get("output_tokens"), numbers.get("limit")
        # No history is short enough when the output alone fills the window.
        return "output_cap" if output and limit and output >= limit else "overflow", numbers
    return "other", {}


def _is_about_content(evidence: Evidence, limit: int | None) -> bool:
    """Clipping shortens content, and does nothing for an id, a name or a tool's description."""
    named = _NAMED_FIELD.search(evidence.text)
    if field := evidence.param or (named and named[1]):
        return bool(_CONTENT_FIELD.match(field))
    return limit is None or limit > MAX_ID_LENGTH


def _matches(pattern: str, evidence: Evidence) -> bool:
    said = "\n".join((evidence.text, *sorted(evidence.names)))
    try:
        return bool(re.search(pattern, said, re.IGNORECASE))
    except re.error:
        return pattern.lower() in said.lower()
