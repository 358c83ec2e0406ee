"""Turnledger: an event-sourced session framework for AI agents."""

from turnledger.asynchronous.handles import AsyncReplay, AsyncSessionHandle
from turnledger.asynchronous.ledger import AsyncLedger
from turnledger.copying import Copied
from turnledger.diffs import Diff
from turnledger.erasure.selection import ErasedPart, Erasure
from turnledger.health import Health
from turnledger.idempotency import Receipt
from turnledger.importing import Imported
from turnledger.integrity import Report
from turnledger.ledger import Ledger
from turnledger.paging import Page
from turnledger.recovery import Recovery, rebuild_order
from turnledger.replay import Replay
from turnledger.search import Hit
from turnledger.session import SessionHandle
from turnledger.transcript import TranscriptEntry
from turnledger_domain.blocks import Block, Media, Opaque, Reasoning, Text, ToolCall, ToolResult
from turnledger_domain.calls import OpenCall
from turnledger_domain.errors import (
    CallConflict,
    CallNotFound,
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
    NewerFormat,
    ProjectionFailed,
    SessionArchived,
    SessionErased,
    SessionExists,
    SessionHeld,
    SessionNotFound,
    SessionQuarantined,
    StoreError,
    StoreNotFound,
    Unsupported,
)
from turnledger_domain.events import Recorded
from turnledger_domain.messages import Message, Usage
from turnledger_domain.ports import Embedder, Problem
from turnledger_domain.summaries import Summarizer, SummaryRequest, plain_summary
from turnledger_infrastructure.embedding.minilm import MiniLM
from turnledger_projections.catalog_entry import SessionInfo
from turnledger_projections.runner import ViewStatus

__all__ = [
    "AsyncLedger",
    "AsyncReplay",
    "AsyncSessionHandle",
    "Block",
    "CallConflict",
    "CallNotFound",
    "Conflict",
    "ContextOverflow",
    "Copied",
    "Diff",
    "Embedder",
    "EmptySummary",
    "Erased",
    "ErasedPart",
    "Erasure",
    "Health",
    "Hit",
    "Imported",
    "InvalidArgument",
    "InvalidMessage",
    "InvalidTranscript",
    "KeyReused",
    "Ledger",
    "LedgerError",
    "LogRewound",
    "Media",
    "Message",
    "MiniLM",
    "NewerFormat",
    "Opaque",
    "OpenCall",
    "Page",
    "Problem",
    "ProjectionFailed",
    "Reasoning",
    "Receipt",
    "Recorded",
    "Recovery",
    "Replay",
    "Report",
    "SessionArchived",
    "SessionErased",
    "SessionExists",
    "SessionHandle",
    "SessionHeld",
    "SessionInfo",
    "SessionNotFound",
    "SessionQuarantined",
    "StoreError",
    "StoreNotFound",
    "Summarizer",
    "SummaryRequest",
    "Text",
    "ToolCall",
    "ToolResult",
    "TranscriptEntry",
    "Unsupported",
    "Usage",
    "ViewStatus",
    "plain_summary",
    "rebuild_order",
]
