"""A LangGraph checkpointer. docs/langgraph.md shows it in use."""

from turnledger import MissingExtra

try:
    import langgraph.checkpoint.base  # noqa: F401
except ImportError:
    raise MissingExtra("LedgerSaver needs LangGraph", extra="langgraph") from None

from turnledger.integrations.langgraph.saver import LedgerSaver

__all__ = ["LedgerSaver"]
