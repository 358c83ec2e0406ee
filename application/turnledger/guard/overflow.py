"""Explains why a request cannot be sent, and what would help."""

from collections import Counter
from collections.abc import Collection, Iterator

from turnledger.guard.budget import Budget
from turnledger.guard.meter import Size
from turnledger_domain.errors import ContextOverflow

_NAMED_PARTS = 4


def overflow(budget: Budget, why: str, among: Collection[int] | None = None) -> ContextOverflow:
    """An error that names the largest parts of the request, or of those messages in it."""
    parts = Counter({f"the {name} parameter": size for name, size in budget.fixed.items()})
    for version, size in budget.sizes().items():
        if among is None or version in among:
            parts[_part(budget, version, size)] += size.tokens
    rate = budget.calibration.rate
    named = [f"{name} ({round(n * rate):,})" for name, n in parts.most_common(_NAMED_PARTS)]
    return ContextOverflow(
        f"The request of session {budget.session.id} {why}. It takes about {budget.tokens():,} "
        f"tokens and {budget.bytes():,} bytes, with {budget.output:,} more tokens asked for "
        f"output, in a window of {budget.window:,}. The largest parts, in tokens: "
        f"{', '.join(named)}. {' '.join(_advice(budget, parts))}"
    )


def _advice(budget: Budget, parts: Counter[str]) -> Iterator[str]:
    if budget.settings.compaction == "off":
        yield "Compaction is off: call compact()."
    yield "Shorten, unpin or retract what is largest, or use a model with a larger window."
    if parts["smaller system messages"] > budget.window // 4:
        yield "Every distinct system message stays, unless it is made with turn_only=True."
    if not budget.calibration.counted and budget.window < budget.tokens() < 2 * budget.window:
        yield "If this model counts fewer tokens, give the guard its tokenizer as count_tokens."


def _part(budget: Budget, version: int, size: Size) -> str:
    role = budget.state.live[version].role
    pinned = "pinned " if version in budget.state.pinned else ""
    if size.tokens > budget.window // 10:
        return f"the {pinned}{role} message at version {version}"
    return f"smaller {pinned}{role} messages"
