"""Opens a work that a person or a model has named, for the CLI, the viewer and the MCP server."""

from contextlib import suppress

from turnledger.api.ledger import Ledger
from turnledger.api.work import WorkHandle
from turnledger_domain.errors import AggregateNotFound


def existing_work(ledger: Ledger, name: str, advice: str) -> WorkHandle:
    """`Ledger.work` opens any name, and would start a new work under one that is mistyped."""
    handle = ledger.work(name)
    if not handle.version:
        with suppress(AggregateNotFound):
            ledger.export(work=name)  # It raises if the work was erased, and says so.
        raise AggregateNotFound(f"There is no work {name}. {advice}")
    return handle
