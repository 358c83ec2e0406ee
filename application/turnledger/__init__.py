"""Turnledger: an event-sourced session framework for AI agents.

All but the errors are imported on first use, so a program loads only the features that it names.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

from turnledger_domain.errors import (
    AggregateNotFound,
    CallConflict,
    CallNotFound,
    CallsOpen,
    CallUnrecorded,
    Conflict,
    ContextOverflow,
    Diverged,
    EmptySummary,
    Erased,
    InvalidArgument,
    InvalidMessage,
    InvalidTranscript,
    KeyReused,
    KeyringError,
    LedgerError,
    LogRewound,
    MissingExtra,
    NewerFormat,
    Preserved,
    ProjectionFailed,
    ReplayMismatch,
    ReplyIncomplete,
    SessionArchived,
    SessionBusy,
    SessionErased,
    SessionExists,
    SessionHeld,
    SessionNotFound,
    SessionQuarantined,
    StoreError,
    StoreNotFound,
    TurnAnswered,
    TurnLost,
    Unsupported,
    WorkRuleBroken,
    WritebackMissing,
)
from turnledger_infrastructure import forks as _forks  # noqa: F401  It guards the imports below.

if TYPE_CHECKING:
    from turnledger.api.async_handles import AsyncReplay, AsyncSessionHandle, AsyncWorkHandle
    from turnledger.api.async_ledger import AsyncLedger
    from turnledger.api.diff import Clip, Diff
    from turnledger.api.ledger import Ledger
    from turnledger.api.replay import Replay
    from turnledger.api.session import SessionHandle
    from turnledger.api.turn import AsyncTurn, Turn
    from turnledger.api.viewer import create_viewer
    from turnledger.api.work import WorkHandle, WorkInfo
    from turnledger.features.model_calls.sizes import ContextPoint
    from turnledger.guard.budget import Compaction, ContextSize
    from turnledger.guard.guard import ContextGuard
    from turnledger.operations.copy import Copied
    from turnledger.operations.erase import ErasedPart, Erasure
    from turnledger.operations.export import ExportReport, Imported, verify_export
    from turnledger.operations.verify import Recovery, Report, rebuild_order
    from turnledger.operations.views import Health
    from turnledger.queries.damage import Hits, Verification
    from turnledger.queries.page import Page
    from turnledger.queries.search import Hit
    from turnledger.queries.transcript import TranscriptEntry
    from turnledger.text.public import to_public
    from turnledger_domain.blocks import Block, Media, Opaque, Reasoning, Text, ToolCall, ToolResult
    from turnledger_domain.briefing import Briefing
    from turnledger_domain.calls import OpenCall
    from turnledger_domain.events import Recorded
    from turnledger_domain.extractions import ExtractionRequest, Extractor
    from turnledger_domain.folds import Receipt
    from turnledger_domain.memory.knowledge import Evidence, Knowledge
    from turnledger_domain.memory.note import Note
    from turnledger_domain.memory.snapshots import Snapshot, SnapshotItem
    from turnledger_domain.messages import Message, Usage
    from turnledger_domain.model_calls.events import Failure
    from turnledger_domain.model_calls.history import ModelCall
    from turnledger_domain.ports import Embedder, Problem
    from turnledger_domain.preservation import Preservation
    from turnledger_domain.summaries import Summarizer, Summary, SummaryRequest, plain_summary
    from turnledger_domain.tokens import estimate_tokens
    from turnledger_domain.work.aggregate import Work
    from turnledger_domain.work.values import (
        Delegation,
        DraftEntry,
        WorkNote,
        WorkPlan,
        WorkReview,
        WorkTask,
    )
    from turnledger_infrastructure.embedding import MiniLM
    from turnledger_infrastructure.encryption.keyring import Keyring
    from turnledger_infrastructure.encryption.masters import KeyService
    from turnledger_infrastructure.llm.extractors import AnthropicExtractor, OpenAIExtractor
    from turnledger_infrastructure.llm.streams import text_delta
    from turnledger_infrastructure.llm.summarizers import AnthropicSummarizer, OpenAISummarizer
    from turnledger_infrastructure.notes_folder import NotesReport
    from turnledger_projections.catalog import SessionInfo
    from turnledger_projections.runner.runner import ViewStatus
    from turnledger_projections.tool_calls import ToolCallInfo
    from turnledger_projections.usage import UsageRow

__all__ = [
    "AggregateNotFound",
    "AnthropicExtractor",
    "AnthropicSummarizer",
    "AsyncLedger",
    "AsyncReplay",
    "AsyncSessionHandle",
    "AsyncTurn",
    "AsyncWorkHandle",
    "Block",
    "Briefing",
    "CallConflict",
    "CallNotFound",
    "CallUnrecorded",
    "CallsOpen",
    "Clip",
    "Compaction",
    "Conflict",
    "ContextGuard",
    "ContextOverflow",
    "ContextPoint",
    "ContextSize",
    "Copied",
    "Delegation",
    "Diff",
    "Diverged",
    "DraftEntry",
    "Embedder",
    "EmptySummary",
    "Erased",
    "ErasedPart",
    "Erasure",
    "Evidence",
    "ExportReport",
    "ExtractionRequest",
    "Extractor",
    "Failure",
    "Health",
    "Hit",
    "Hits",
    "Imported",
    "InvalidArgument",
    "InvalidMessage",
    "InvalidTranscript",
    "KeyReused",
    "KeyService",
    "Keyring",
    "KeyringError",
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
    "Preservation",
    "Preserved",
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
    "SessionBusy",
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
    "ToolCallInfo",
    "ToolResult",
    "TranscriptEntry",
    "Turn",
    "TurnAnswered",
    "TurnLost",
    "Unsupported",
    "Usage",
    "UsageRow",
    "Verification",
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
    "text_delta",
    "to_public",
    "verify_export",
]

_HOMES = {
    "turnledger.api.async_handles": ("AsyncReplay", "AsyncSessionHandle", "AsyncWorkHandle"),
    "turnledger.api.async_ledger": ("AsyncLedger",),
    "turnledger.api.diff": (
        "Clip",
        "Diff",
    ),
    "turnledger.api.ledger": ("Ledger",),
    "turnledger.api.replay": ("Replay",),
    "turnledger.api.session": ("SessionHandle",),
    "turnledger.api.turn": ("AsyncTurn", "Turn"),
    "turnledger.api.viewer": ("create_viewer",),
    "turnledger.api.work": ("WorkHandle", "WorkInfo"),
    "turnledger.features.model_calls.sizes": ("ContextPoint",),
    "turnledger.guard.budget": ("Compaction", "ContextSize"),
    "turnledger.guard.guard": ("ContextGuard",),
    "turnledger.operations.copy": ("Copied",),
    "turnledger.operations.erase": ("ErasedPart", "Erasure"),
    "turnledger.operations.export": ("ExportReport", "Imported", "verify_export"),
    "turnledger.operations.verify": ("Recovery", "Report", "rebuild_order"),
    "turnledger.operations.views": ("Health",),
    "turnledger.queries.page": ("Page",),
    "turnledger.queries.damage": (
        "Verification",
        "Hits",
    ),
    "turnledger.queries.search": ("Hit",),
    "turnledger.queries.transcript": ("TranscriptEntry",),
    "turnledger.text.public": ("to_public",),
    "turnledger_domain.blocks": (
        "Block",
        "Media",
        "Opaque",
        "Reasoning",
        "Text",
        "ToolCall",
        "ToolResult",
    ),
    "turnledger_domain.briefing": ("Briefing",),
    "turnledger_domain.calls": ("OpenCall",),
    "turnledger_domain.events": ("Recorded",),
    "turnledger_domain.extractions": ("ExtractionRequest", "Extractor"),
    "turnledger_domain.folds": ("Receipt",),
    "turnledger_domain.memory.knowledge": (
        "Evidence",
        "Knowledge",
    ),
    "turnledger_domain.memory.note": ("Note",),
    "turnledger_domain.memory.snapshots": ("Snapshot", "SnapshotItem"),
    "turnledger_domain.messages": ("Message", "Usage"),
    "turnledger_domain.model_calls.events": ("Failure",),
    "turnledger_domain.model_calls.history": ("ModelCall",),
    "turnledger_domain.ports": ("Embedder", "Problem"),
    "turnledger_domain.preservation": ("Preservation",),
    "turnledger_domain.summaries": ("Summarizer", "Summary", "SummaryRequest", "plain_summary"),
    "turnledger_domain.tokens": ("estimate_tokens",),
    "turnledger_domain.work.aggregate": ("Work",),
    "turnledger_domain.work.values": (
        "Delegation",
        "DraftEntry",
        "WorkNote",
        "WorkPlan",
        "WorkReview",
        "WorkTask",
    ),
    "turnledger_infrastructure.encryption.keyring": ("Keyring",),
    "turnledger_infrastructure.encryption.masters": ("KeyService",),
    "turnledger_infrastructure.embedding": ("MiniLM",),
    "turnledger_infrastructure.llm.extractors": ("AnthropicExtractor", "OpenAIExtractor"),
    "turnledger_infrastructure.llm.streams": ("text_delta",),
    "turnledger_infrastructure.llm.summarizers": ("AnthropicSummarizer", "OpenAISummarizer"),
    "turnledger_infrastructure.notes_folder": ("NotesReport",),
    "turnledger_projections.catalog": ("SessionInfo",),
    "turnledger_projections.runner.runner": ("ViewStatus",),
    "turnledger_projections.tool_calls": ("ToolCallInfo",),
    "turnledger_projections.usage": ("UsageRow",),
}

# The classes of `turnledger.extend` that a program can be handed without importing it.
_HANDED_OUT = {
    "turnledger.api.batch": ("Batch",),
    "turnledger_domain.events": ("Event", "Source", "UnknownEvent"),
    "turnledger_domain.folds": ("Owned",),
    "turnledger_domain.session.events": (
        "Appended", "ApprovalRequested", "Archived", "CallDecided", "CallStarted", "Clipped",
        "Compacted", "ContentErased", "Created", "Forked", "Injected", "Labelled", "LeaseRenewed",
        "Pinned", "Placed", "Retitled", "Retracted", "Rewritten", "WaitEnded", "Cleared",
        "TurnEnded", "TurnRenewed", "TurnStarted",
    ),
    "turnledger_domain.streams": ("StreamId",),
}  # fmt: skip


def _publish(thing: object, module: str) -> None:
    """Have tracebacks, reprs and pickles name a class by the module that users import it from."""
    if isinstance(thing, type) and thing.__module__.startswith(("turnledger.", "turnledger_")):
        thing.__module__ = module


def _publish_loaded() -> None:
    """Not only the name that was asked for: a `Ledger` hands out classes that nobody imports."""
    for home, names in _HOMES.items():
        for name in names:
            if (thing := getattr(sys.modules.get(home), name, None)) is not None:
                # Quoted annotations are looked up in the module that a class names.
                globals().setdefault(name, thing)
    for name in __all__:
        _publish(globals().get(name), "turnledger")
    for home, names in _HANDED_OUT.items():
        for name in names:
            _publish(getattr(sys.modules.get(home), name, None), "turnledger.extend")


_publish_loaded()

if not TYPE_CHECKING:  # To a type checker, this would make every misspelt name valid.

    def __getattr__(name: str) -> object:
        for module, names in _HOMES.items():
            if name in names:
                found = globals().setdefault(name, getattr(import_module(module), name))
                _publish_loaded()
                return found
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*__all__, *(name for name in globals() if name.startswith("__"))})
