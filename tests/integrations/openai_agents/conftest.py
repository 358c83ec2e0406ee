import agents

from support.adapters import database_url  # noqa: F401

agents.set_tracing_disabled(True)
