"""Turnledger: an event-sourced session framework for AI agents."""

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
from turnledger.work.values import Delegation, DraftEntry, WorkNote, WorkPlan, WorkReview, WorkTask
from turnledger_domain.blocks import Block, Media, Opaque, Reasoning, Text, ToolCall, ToolResult
from turnledger_domain.calls import OpenCall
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
