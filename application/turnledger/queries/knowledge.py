"""Knowledge for a command, which must not wait for whoever is writing the view."""

from collections.abc import Callable
from functools import partial

from sqlalchemy import Connection

from turnledger.core.scope import Scope
from turnledger_domain.errors import StoreError
from turnledger_domain.memory.knowledge import Record
from turnledger_projections.knowledge import KnowledgeView, brought_up_to_date
from turnledger_projections.runner.access import waiting_at_most

# Reading round the view costs about as much as this.
_BRIEFLY = 0.05


def without_waiting(
    scope: Scope, user: str | None, read: Callable[[Connection], list[Record]] | None = None
) -> list[Record]:
    """All that the user may read, or at least the part of it that `read` picks from the view."""
    view = scope.runner.view(KnowledgeView)
    records = partial(view.projection.records, tenant=scope.tenant, user=user)
    try:
        with waiting_at_most(_BRIEFLY):
            return view.query(read or partial(records, everyone=False))
    except StoreError as error:
        if not error.retryable:
            raise
    held, erased, batches = view.runner.behind(view.projection, partial(records, everyone=True))
    found = brought_up_to_date(held or (), erased, batches)
    return [record for record in found if record.data.shared or record.data.user == user]
