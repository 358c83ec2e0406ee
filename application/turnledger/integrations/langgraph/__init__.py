"""A LangGraph checkpointer. docs/langgraph.md shows it in use."""

try:
    import langgraph.checkpoint.base  # noqa: F401
except ImportError:
    raise ImportError(
        "LedgerSaver needs LangGraph. Install it:  pip install 'turnledger[langgraph]'"
    ) from None

from turnledger.integrations.langgraph.saver import LedgerSaver

__all__ = ["LedgerSaver"]
