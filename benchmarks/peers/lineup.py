"""Who takes part on each database, under the names that the report uses."""

from benchmarks.peers.contenders import (
    floor,
    langgraph_saver,
    ledger,
    openai_agents,
    stock_eventsourcing,
)
from benchmarks.peers.conversation import Contender

SQLITE_PEERS: dict[str, Contender] = {
    "SQLiteSession": openai_agents.sqlite_session,
    "SQLAlchemySession": openai_agents.sqlalchemy_session,
    "LangGraph": langgraph_saver.delta,
    "eventsourcing": stock_eventsourcing.stock,
}
POSTGRES_PEERS: dict[str, Contender] = {
    "SQLAlchemySession": openai_agents.sqlalchemy_session,
    "LangGraph": langgraph_saver.delta,
    "eventsourcing": stock_eventsourcing.stock,
    "eventsourcing, with functions": stock_eventsourcing.with_functions,
}
OURS: dict[str, Contender] = {
    "Turnledger": ledger.handle,
    "LedgerSession": openai_agents.ledger_session,
}
SQLITE: dict[str, Contender] = {**OURS, **SQLITE_PEERS, "floor": floor.sqlite}
POSTGRES: dict[str, Contender] = {**OURS, **POSTGRES_PEERS, "floor": floor.postgres}
