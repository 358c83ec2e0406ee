"""What a team needs to add its own events, commands, aggregates and projections.

The core event classes are here to be read, by folds and projections. Only a session's own commands
write them, and their `point`, `exchange`, `tally` and `stale` fields are the core's bookkeeping.
"""

from typing import TYPE_CHECKING

from turnledger import _publish, _publish_loaded
from turnledger.api.async_handles import AsyncAggregateHandle
from turnledger.api.batch import Batch
from turnledger.core.aggregates import AggregateHandle
from turnledger.core.features import Feature, FeatureSession
from turnledger.core.steps import Outside, Steps, in_thread
from turnledger.text.escape import page_name
from turnledger.text.markdown import markdown_line, markdown_quote
from turnledger_domain.captions import Caption, Link
from turnledger_domain.charges import Charge
from turnledger_domain.erasure import is_quotable
from turnledger_domain.errors import MissingExtra
from turnledger_domain.events import ERASED, Event, Recorded, Searchable, Source, UnknownEvent
from turnledger_domain.folds import Aggregate, Fold, Owned
from turnledger_domain.memory.events import HANDOFF_FROM, HANDOFF_TO
from turnledger_domain.messages import STAND_IN, as_copy, as_summary
from turnledger_domain.originals import original_of, with_original
from turnledger_domain.session.billing import charge_of
from turnledger_domain.session.events import (
    Appended,
    ApprovalRequested,
    Archived,
    CallDecided,
    CallStarted,
    Cleared,
    Clipped,
    Compacted,
    ContentErased,
    Created,
    Forked,
    Injected,
    Labelled,
    LeaseRenewed,
    Pinned,
    Placed,
    Retitled,
    Retracted,
    Rewritten,
    TurnEnded,
    TurnRenewed,
    TurnStarted,
    WaitEnded,
    message_of,
)
from turnledger_domain.streams import StreamId
from turnledger_domain.values import checked_id, checked_text
from turnledger_infrastructure.forks import ForkSafeLock
from turnledger_infrastructure.record.layout import join as join_record
from turnledger_infrastructure.record.layout import split as split_record
from turnledger_infrastructure.stores.base import Advance, Head, Row, Store, TenantPage, prefix_of
from turnledger_infrastructure.stores.recorder import RecorderStore
from turnledger_infrastructure.stores.urls import absolute_url
from turnledger_projections.columns import AnyText, SecretBytes, SecretText
from turnledger_projections.projection import Projection

if TYPE_CHECKING:
    from turnledger_infrastructure.stores.postgres.store import PostgresStore

__all__ = [
    "ERASED",
    "HANDOFF_FROM",
    "HANDOFF_TO",
    "STAND_IN",
    "Advance",
    "Aggregate",
    "AggregateHandle",
    "AnyText",
    "Appended",
    "ApprovalRequested",
    "Archived",
    "AsyncAggregateHandle",
    "Batch",
    "CallDecided",
    "CallStarted",
    "Caption",
    "Charge",
    "Cleared",
    "Clipped",
    "Compacted",
    "ContentErased",
    "Created",
    "Event",
    "Feature",
    "FeatureSession",
    "Fold",
    "ForkSafeLock",
    "Forked",
    "Head",
    "Injected",
    "Labelled",
    "LeaseRenewed",
    "Link",
    "Outside",
    "Owned",
    "Pinned",
    "Placed",
    "PostgresStore",
    "Projection",
    "Recorded",
    "RecorderStore",
    "Retitled",
    "Retracted",
    "Rewritten",
    "Row",
    "Searchable",
    "SecretBytes",
    "SecretText",
    "Source",
    "Steps",
    "Store",
    "StreamId",
    "TenantPage",
    "TurnEnded",
    "TurnRenewed",
    "TurnStarted",
    "UnknownEvent",
    "WaitEnded",
    "absolute_url",
    "as_copy",
    "as_summary",
    "charge_of",
    "checked_id",
    "checked_text",
    "in_thread",
    "is_quotable",
    "join_record",
    "markdown_line",
    "markdown_quote",
    "message_of",
    "original_of",
    "page_name",
    "prefix_of",
    "split_record",
    "with_original",
]

_publish_loaded()
for _name in __all__:
    _publish(globals().get(_name), __name__)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name != "PostgresStore":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        try:
            from turnledger_infrastructure.stores.postgres.store import PostgresStore
        except MissingExtra as missing:
            return _refusing(missing)
        _publish(PostgresStore, __name__)
        return PostgresStore

    def _refusing(missing: MissingExtra) -> type:
        """`import *` and `help` ask for every name, so only making the store may fail."""

        class PostgresStore:
            def __init__(self, *arguments: object, **options: object) -> None:
                raise missing

        return PostgresStore


def __dir__() -> list[str]:
    return sorted({*__all__, *(name for name in globals() if name.startswith("__"))})
