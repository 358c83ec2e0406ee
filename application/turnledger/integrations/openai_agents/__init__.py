"""A session and a runner for the OpenAI Agents SDK."""

from importlib import import_module
from typing import TYPE_CHECKING

from turnledger.integrations._shared import require_extra

if TYPE_CHECKING:
    from turnledger.integrations.openai_agents.runner import LedgerRunner
    from turnledger.integrations.openai_agents.session import LedgerSession
    from turnledger.integrations.openai_agents.stand_ins import RecordedModel, recorded_tools

__all__ = ["LedgerRunner", "LedgerSession", "RecordedModel", "recorded_tools"]

_MODULES = {"LedgerRunner": "runner", "LedgerSession": "session"}
_MODULES |= {"RecordedModel": "stand_ins", "recorded_tools": "stand_ins"}


def __getattr__(name: str) -> object:
    if name in _MODULES:  # Importing a database needs no SDK, so only this asks for it.
        require_extra("agents", "openai-agents")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
