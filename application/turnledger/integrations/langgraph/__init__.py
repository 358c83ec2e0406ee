"""A LangGraph checkpointer. docs/langgraph.md shows it in use."""

from turnledger.integrations._shared import require_extra

require_extra("langgraph.checkpoint.base", "langgraph")

from turnledger.integrations.langgraph.saver import LedgerSaver, with_ledger  # noqa: E402
from turnledger.integrations.langgraph.stand_ins import RecordedModel, recorded_tools  # noqa: E402

__all__ = ["LedgerSaver", "RecordedModel", "recorded_tools", "with_ledger"]
