"""Writes excerpts in place of a summary that is encrypted, missing or withheld."""

from collections.abc import Sequence
from itertools import pairwise

from msgspec.structs import replace

from turnledger_domain.blocks import Opaque, Text
from turnledger_domain.messages import Message
from turnledger_domain.session.compaction import written
from turnledger_domain.session.state import SessionState
from turnledger_domain.summaries.plain import FALLBACK_HEADING, plain_summary
from turnledger_domain.summaries.request import SummaryRequest, in_words
from turnledger_domain.tokens import estimate_tokens, fair_shares, shorten

_BUDGET = 1500
_MOST_REPLIES = 20


def readable(summary: Message, session: SessionState) -> Message:
    """A summary of the session's live context that every provider can be told."""
    if in_words(summary).strip():
        return summary
    excerpts = _excerpts(session.id, [m for m in session.live.values() if not m.erased])
    match summary.content:
        case (Opaque(value={"type": "compaction"}) as sealed,):
            content = (replace(sealed, text=excerpts),)
            return replace(summary, content=content, shape={"sealed": True})
    return replace(summary, content=(Text(excerpts),))


def _excerpts(session_id: str, messages: Sequence[Message]) -> str:
    """Codex keeps the user's words, so what would be lost is mostly how each turn ended."""
    previous = "\n\n".join(written(m) for m in messages if m.role == "summary") or None
    spoken = [m for m in messages if m.role == "user" or (m.role == "assistant" and m.text.strip())]
    ends = [m for m, after in pairwise(spoken) if (m.role, after.role) == ("assistant", "user")]
    replies = [" ".join(message.text.split()) for message in ends[-_MOST_REPLIES:]]
    shares = fair_shares(list(map(estimate_tokens, replies)), _BUDGET)
    lines = [f"Earlier reply: {shorten(*each)}" for each in zip(replies, shares, strict=True)]
    plain = plain_summary(SummaryRequest(session_id, tuple(messages), previous, _BUDGET))
    return "\n".join([FALLBACK_HEADING, plain, *lines])
