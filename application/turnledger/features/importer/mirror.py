"""Brings a session's live context to each context that the agent had, storing what is new."""

from collections.abc import Iterable, Sequence
from itertools import pairwise, takewhile

from msgspec.structs import replace

from turnledger.features.importer.arrangement import Arranger, Batches, Progress
from turnledger_domain.blocks import Opaque, Text
from turnledger_domain.messages import Message
from turnledger_domain.session import appending
from turnledger_domain.session.compaction import written
from turnledger_domain.session.events import Appended
from turnledger_domain.session.state import SessionState
from turnledger_domain.summaries.plain import FALLBACK_HEADING, plain_summary
from turnledger_domain.summaries.request import SummaryRequest, in_words
from turnledger_domain.tokens import estimate_tokens, fair_shares, shorten
from turnledger_infrastructure.importers.agent_content import Entry, Moment

_BUDGET = 1500
_MOST_REPLIES = 20

_BATCH_BYTES = 8 * 2**20
_BATCH_MESSAGES = 1000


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


class Mirror:
    """`changed` says whether the conversation has been added to or rearranged."""

    def __init__(self, batches: Batches, progress: Progress, format: str) -> None:
        self._batches, self._progress, self._format = batches, progress, format
        self._arranger = Arranger(batches, progress)
        self._bytes = self._messages = 0
        self.changed = self.withheld = False

    def follow(self, moments: Iterable[Moment]) -> None:
        """A file with nothing new changes nothing, so an older copy undoes no later import."""
        behind = self._progress.last is not None and not self._progress.last.finished
        entries: list[Entry] = []
        is_level = False
        for moment in moments:
            dropped, entries[moment.kept :] = entries[moment.kept :], moment.entries
            if not is_new(moment, self._batches.versions):
                behind, is_level = behind or self.changed, False
                continue
            if not (is_level and self._step(dropped, moment.entries)):
                self._reach(entries)
                is_level = self._arranger.is_level(entries)
            if moment.key:
                self._batches.note([moment.key], 0)
            self.changed, behind = True, False
        if behind:
            self._arranger.arrange(entries)

    def _step(self, dropped: Sequence[Entry], added: Sequence[Entry]) -> bool:
        """Try to follow a plain rewind, at the cost of what it changes and not of what it keeps."""
        pairs = zip(dropped, added, strict=False)
        same = len(list(takewhile(lambda pair: pair[0].keys == pair[1].keys, pairs)))
        dropped, added = dropped[same:], added[same:]
        if any(e.role == "summary" or len(self._fresh(e)) < len(e.keys) for e in added):
            return False
        self._arranger.cut(dropped)
        kept = len(self._batches.state.live)
        self._append(added)
        return self._arranger.is_level(added, after=kept)

    def _reach(self, entries: Sequence[Entry]) -> None:
        fresh = (at for at, e in enumerate(entries) if e.role == "summary" and self._fresh(e))
        if (at := next(fresh, None)) is None:
            self._arranger.arrange(entries)
        else:
            self._compact(entries[:at], entries[at], entries[at + 1 :])
        self._append(entries)
        # What is new may belong before what was stored, as the rest of a response does.
        self._arranger.arrange(entries)

    def _compact(self, before: Sequence[Entry], entry: Entry, after: Sequence[Entry]) -> None:
        for kept in before:
            if found := self._read(kept):
                self._arranger.stage(found[1], found[0])
        summary = entry.read([0])
        if self._progress.lost_a_message:
            summary, self.withheld = replace(summary, content=()), True
        summary = readable(summary, self._batches.state)
        self._arranger.compact(before, after, summary, entry.keys, self._format)

    def _append(self, entries: Sequence[Entry]) -> None:
        waiting: list[tuple[list[str], Message]] = []
        for entry in entries:
            if found := self._read(entry):
                waiting.append(found)
            is_full = self._bytes >= _BATCH_BYTES or self._messages >= _BATCH_MESSAGES
            # Whether a context message fits depends on the message after it.
            if is_full and (entry.role != "context" or self._bytes >= 2 * _BATCH_BYTES):
                self._adopt(waiting)
                self._batches.commit()
                waiting, self._bytes, self._messages = [], 0, 0
        self._adopt(waiting)

    def _adopt(self, found: list[tuple[list[str], Message]]) -> None:
        keys = (keys for keys, _ in found)
        messages = [message for _, message in found]
        for event in appending.append(self._batches.state, messages, lenient=True):
            is_injection = isinstance(event, Appended) and event.delivers
            self._batches.add(event, () if is_injection else next(keys))

    def _read(self, entry: Entry) -> tuple[list[str], Message] | None:
        if not (fresh := self._fresh(entry)):
            return None
        keys = [entry.keys[at] for at in fresh]
        if entry.derived and entry.role != "context" and self._progress.lost_a_message:
            self._batches.note(keys, 0)
            self.withheld = True
            return None
        self._bytes, self._messages = self._bytes + entry.size, self._messages + 1
        message = entry.read(fresh)
        # A context has one summary. Any other stands among the messages.
        return keys, replace(message, role="context") if entry.role == "summary" else message

    def _fresh(self, entry: Entry) -> list[int]:
        return [at for at, key in enumerate(entry.keys) if key not in self._batches.versions]


def is_new(moment: Moment, versions: dict[str, int]) -> bool:
    keys = (key for entry in moment.entries for key in entry.keys)
    return bool(moment.key and moment.key not in versions) or any(k not in versions for k in keys)
