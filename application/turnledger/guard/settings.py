"""A guard's settings, checked once, and what its hooks are given."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, get_args

import msgspec

from turnledger_domain.errors import InvalidArgument
from turnledger_domain.extractions import Extractor
from turnledger_domain.summaries import Summarizer, SummaryRequest
from turnledger_domain.tokens import TokenCounter
from turnledger_domain.values import checked_choices, checked_count, checked_id

Mode: TypeAlias = Literal["summarize", "handoff", "off"]


class Compaction(msgspec.Struct, frozen=True):
    """What a hook is told. `session` is the handle that the guard was given.

    `tokens` is the size of the request, which is `needed` to shrink if it does not fit as it is.
    Afterwards there is also the `summary`, and its `origin`: summarizer, plain or fallback.
    """

    session: Any
    request: SummaryRequest
    tokens: int
    needed: bool
    summary: str | None = None
    origin: str | None = None


Hook: TypeAlias = Callable[[Compaction], object]


@dataclass(frozen=True)
class Settings:
    window: int
    summarizer: Summarizer | None
    extractor: Extractor | None
    compaction: Mode
    threshold: float
    keep_turns: int
    min_gap: int
    summary_tokens: int | None
    max_result_tokens: int | None
    max_bytes: int
    max_image_bytes: int
    max_images: int
    max_attempts: int
    count_tokens: TokenCounter
    overflow_patterns: tuple[str, ...]
    fetch_tool: str | None
    before_compaction: Hook | None
    after_compaction: Hook | None

    def __post_init__(self) -> None:
        least = {"window": 100, "keep_turns": 0, "min_gap": 0, "max_bytes": 1000}
        least |= {"max_image_bytes": 0, "max_images": 0, "max_attempts": 1}
        for name, optional in (("summary_tokens", 20), ("max_result_tokens", 100)):
            if getattr(self, name) is not None:
                least[name] = optional
        for name, smallest in least.items():
            checked_count(getattr(self, name), name, least=smallest)
        checked_choices([self.compaction], "compaction mode", get_args(Mode))
        if type(self.threshold) not in (int, float) or not 0 < self.threshold <= 1:
            raise InvalidArgument(
                f"threshold is a share of the window, such as 0.8, not {self.threshold!r}."
            )
        hooks = ("before_compaction", "after_compaction")
        for name in ("summarizer", "extractor", "count_tokens", *hooks):
            value = getattr(self, name)
            if not callable(value) and (value is not None or name == "count_tokens"):
                raise InvalidArgument(f"{name} must be a function, not {type(value).__name__}.")
        if self.fetch_tool is not None:
            checked_id(self.fetch_tool, "fetch_tool")
        for pattern in self.overflow_patterns:
            try:
                re.compile(pattern)
            except (re.error, TypeError) as error:
                raise InvalidArgument(
                    f"{pattern!r} is not a regular expression: {error}."
                ) from None
