"""A conversation store and a capability for Pydantic AI."""

from turnledger.integrations._shared import require_extra

require_extra("pydantic_ai.conversation_store", "pydantic-ai")

from turnledger.integrations.pydantic_ai.capability import LedgerCapability  # noqa: E402
from turnledger.integrations.pydantic_ai.stand_ins import RecordedModel, RecordedTools  # noqa: E402
from turnledger.integrations.pydantic_ai.store import LedgerConversationStore  # noqa: E402

__all__ = ["LedgerCapability", "LedgerConversationStore", "RecordedModel", "RecordedTools"]
