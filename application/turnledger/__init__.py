"""Turnledger: an event-sourced session framework for AI agents.

All but the errors are imported on first use, so a program loads only the features that it names.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from turnledger_domain.errors import (
    AggregateNotFound,
    CallConflict,
    CallNotFound,
    CallsOpen,
    Conflict,
    ContextOverflow,
    EmptySummary,
    Erased,
    InvalidArgument,
    InvalidMessage,
    InvalidTranscript,
    KeyReused,
    LedgerError,
    LogRewound,
    MissingExtra,
    NewerFormat,
    ProjectionFailed,
    ReplayMismatch,
    ReplyIncomplete,
    SessionArchived,
    SessionErased,
    SessionExists,
    SessionHeld,
    SessionNotFound,
    SessionQuarantined,
    StoreError,
    StoreNotFound,
    Unsupported,
    WorkRuleBroken,
    WritebackMissing,
)

if TYPE_CHECKING:
    from turnledger.asynchronous.handles import AsyncReplay, AsyncSessionHandle
    from turnledger.asynchronous.ledger import AsyncLedger
    from turnledger.asynchronous.work import AsyncWorkHandle
    from turnledger.context_sizes import ContextPoint
    from turnledger.copying import Copied
    from turnledger.diffs import Diff
    from turnledger.erasure.selection import ErasedPart, Erasure
    from turnledger.guard.budget import ContextSize
    from turnledger.guard.guard import ContextGuard
    from turnledger.guard.settings import Compaction
    from turnledger.health import Health
    from turnledger.idempotency import Receipt
    from turnledger.imported import Imported
    from turnledger.integrity import Report
    from turnledger.ledger import Ledger
    from turnledger.memory.checkpoints import Note
    from turnledger.memory.notes_folder import NotesReport
    from turnledger.memory.quotes import Briefing
    from turnledger.memory.snapshots import Snapshot, SnapshotItem
    from turnledger.model_calls.events import Failure
    from turnledger.model_calls.listing import ModelCall
    from turnledger.paging import Page
    from turnledger.recovery import Recovery, rebuild_order
    from turnledger.replay import Replay
    from turnledger.search import Hit
    from turnledger.session import SessionHandle
    from turnledger.transcript import TranscriptEntry
    from turnledger.viewing import create_viewer
    from turnledger.work.aggregate import Work
    from turnledger.work.handle import WorkHandle
    from turnledger.work.listing import WorkInfo
    from turnledger.work.values import (
        Delegation,
        DraftEntry,
        WorkNote,
        WorkPlan,
        WorkReview,
        WorkTask,
    )
    from turnledger_domain.blocks import Block, Media, Opaque, Reasoning, Text, ToolCall, ToolResult
    from turnledger_domain.calls import OpenCall
    from turnledger_domain.events import Recorded
    from turnledger_domain.extractions import ExtractionRequest, Extractor
    from turnledger_domain.knowledge import Knowledge
    from turnledger_domain.messages import Message, Usage
    from turnledger_domain.ports import Embedder, Problem
    from turnledger_domain.summaries import Summarizer, Summary, SummaryRequest, plain_summary
    from turnledger_domain.tokens import estimate_tokens
    from turnledger_infrastructure.embedding.minilm import MiniLM
    from turnledger_infrastructure.models.extractors import AnthropicExtractor, OpenAIExtractor
    from turnledger_infrastructure.models.summarizers import AnthropicSummarizer, OpenAISummarizer
    from turnledger_projections.catalog_entry import SessionInfo
    from turnledger_projections.runner import ViewStatus

__all__ = [
    "AggregateNotFound",
    "AnthropicExtractor",
    "AnthropicSummarizer",
    "AsyncLedger",
    "AsyncReplay",
    "AsyncSessionHandle",
    "AsyncWorkHandle",
    "Block",
    "Briefing",
    "CallConflict",
    "CallNotFound",
    "CallsOpen",
    "Compaction",
    "Conflict",
    "ContextGuard",
    "ContextOverflow",
    "ContextPoint",
    "ContextSize",
    "Copied",
    "Delegation",
    "Diff",
    "DraftEntry",
    "Embedder",
    "EmptySummary",
    "Erased",
    "ErasedPart",
    "Erasure",
    "ExtractionRequest",
    "Extractor",
    "Failure",
    "Health",
    "Hit",
    "Imported",
    "InvalidArgument",
    "InvalidMessage",
    "InvalidTranscript",
    "KeyReused",
    "Knowledge",
    "Ledger",
    "LedgerError",
    "LogRewound",
    "Media",
    "Message",
    "MiniLM",
    "MissingExtra",
    "ModelCall",
    "NewerFormat",
    "Note",
    "NotesReport",
    "Opaque",
    "OpenAIExtractor",
    "OpenAISummarizer",
    "OpenCall",
    "Page",
    "Problem",
    "ProjectionFailed",
    "Reasoning",
    "Receipt",
    "Recorded",
    "Recovery",
    "Replay",
    "ReplayMismatch",
    "ReplyIncomplete",
    "Report",
    "SessionArchived",
    "SessionErased",
    "SessionExists",
    "SessionHandle",
    "SessionHeld",
    "SessionInfo",
    "SessionNotFound",
    "SessionQuarantined",
    "Snapshot",
    "SnapshotItem",
    "StoreError",
    "StoreNotFound",
    "Summarizer",
    "Summary",
    "SummaryRequest",
    "Text",
    "ToolCall",
    "ToolResult",
    "TranscriptEntry",
    "Unsupported",
    "Usage",
    "ViewStatus",
    "Work",
    "WorkHandle",
    "WorkInfo",
    "WorkNote",
    "WorkPlan",
    "WorkReview",
    "WorkRuleBroken",
    "WorkTask",
    "WritebackMissing",
    "create_viewer",
    "estimate_tokens",
    "plain_summary",
    "rebuild_order",
]

_HOMES = {
    "turnledger.asynchronous.handles": ("AsyncReplay", "AsyncSessionHandle"),
    "turnledger.asynchronous.ledger": ("AsyncLedger",),
    "turnledger.asynchronous.work": ("AsyncWorkHandle",),
    "turnledger.context_sizes": ("ContextPoint",),
    "turnledger.copying": ("Copied",),
    "turnledger.diffs": ("Diff",),
    "turnledger.erasure.selection": ("ErasedPart", "Erasure"),
    "turnledger.guard.budget": ("ContextSize",),
    "turnledger.guard.guard": ("ContextGuard",),
    "turnledger.guard.settings": ("Compaction",),
    "turnledger.health": ("Health",),
    "turnledger.idempotency": ("Receipt",),
    "turnledger.imported": ("Imported",),
    "turnledger.integrity": ("Report",),
    "turnledger.ledger": ("Ledger",),
    "turnledger.memory.checkpoints": ("Note",),
    "turnledger.memory.notes_folder": ("NotesReport",),
    "turnledger.memory.quotes": ("Briefing",),
    "turnledger.memory.snapshots": ("Snapshot", "SnapshotItem"),
    "turnledger.model_calls.events": ("Failure",),
    "turnledger.model_calls.listing": ("ModelCall",),
    "turnledger.paging": ("Page",),
    "turnledger.recovery": ("Recovery", "rebuild_order"),
    "turnledger.replay": ("Replay",),
    "turnledger.search": ("Hit",),
    "turnledger.session": ("SessionHandle",),
    "turnledger.transcript": ("TranscriptEntry",),
    "turnledger.viewing": ("create_viewer",),
    "turnledger.work.aggregate": ("Work",),
    "turnledger.work.handle": ("WorkHandle",),
    "turnledger.work.listing": ("WorkInfo",),
    "turnledger.work.values": (
        "Delegation",
        "DraftEntry",
        "WorkNote",
        "WorkPlan",
        "WorkReview",
        "WorkTask",
    ),
    "turnledger_domain.blocks": (
        "Block",
        "Media",
        "Opaque",
        "Reasoning",
        "Text",
        "ToolCall",
        "ToolResult",
    ),
    "turnledger_domain.calls": ("OpenCall",),
    "turnledger_domain.events": ("Recorded",),
    "turnledger_domain.extractions": ("ExtractionRequest", "Extractor"),
    "turnledger_domain.knowledge": ("Knowledge",),
    "turnledger_domain.messages": ("Usage",),
    "turnledger_domain.ports": ("Embedder", "Problem"),
    "turnledger_domain.summaries": ("Summarizer", "Summary", "SummaryRequest", "plain_summary"),
    "turnledger_domain.tokens": ("estimate_tokens",),
    "turnledger_infrastructure.embedding.minilm": ("MiniLM",),
    "turnledger_infrastructure.models.extractors": ("AnthropicExtractor", "OpenAIExtractor"),
    "turnledger_infrastructure.models.summarizers": ("AnthropicSummarizer", "OpenAISummarizer"),
    "turnledger_projections.catalog_entry": ("SessionInfo",),
    "turnledger_projections.runner": ("ViewStatus",),
    "turnledger.wiring": ("Message",),  # It gives `Message.parse` the providers' formats.
}

if not TYPE_CHECKING:  # To a type checker, this would make every misspelt name valid.

    def __getattr__(name: str) -> object:
        for module, names in _HOMES.items():
            if name in names:
                return globals().setdefault(name, getattr(import_module(module), name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*__all__, *(name for name in globals() if name.startswith("__"))})
