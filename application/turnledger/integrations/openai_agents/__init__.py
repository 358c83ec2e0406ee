"""A session for the OpenAI Agents SDK."""

from typing import TYPE_CHECKING

from turnledger.integrations._shared import require_extra

if TYPE_CHECKING:
    from turnledger.integrations.openai_agents.session import LedgerSession

__all__ = ["LedgerSession"]


def __getattr__(name: str) -> object:
    if name == "LedgerSession":  # Importing a database needs no SDK, so only this asks for it.
        require_extra("agents", "openai-agents")
        from turnledger.integrations.openai_agents.session import LedgerSession

        return LedgerSession
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
