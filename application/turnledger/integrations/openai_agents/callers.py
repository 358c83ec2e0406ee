"""What the SDK's wrappers keep from the session beneath them.

They pass on neither the run's context, nor the items that they encrypt, nor the check that keeps a
wrong key from popping. The SDK has no interface for these, so they are read from the calls that are
awaiting ours. Ask before going to another thread or task.
"""

from collections.abc import Callable

from agents import RunContextWrapper

from turnledger.integrations._shared import awaiting_locals
from turnledger.integrations.openai_agents.messages import Item

_RUNNER = "agents.run_internal.session_persistence"
_ENCRYPTION = "agents.extensions.memory.encrypt_session"


def run_context() -> RunContextWrapper[object] | None:
    known = (value for names in awaiting_locals(_RUNNER) for value in names.values())
    return next((value for value in known if isinstance(value, RunContextWrapper)), None)


def items_as_made() -> list[Item] | None:
    """Those that the runner is adding, before any wrapper has changed them."""
    return next((names["items"] for names in awaiting_locals(_RUNNER, "_session_add_items")), None)


def key_checks() -> list[Callable[[Item], None]]:
    """Each raises for an envelope that was made with another key."""
    return [names["authenticate"] for names in awaiting_locals(_ENCRYPTION, "pop_item")]
