"""Says when a command is aimed at a tenant that holds nothing, while the data is in another."""

from contextlib import suppress

from turnledger import Ledger, StoreError, integrity
from turnledger.cli.output import listed, note
from turnledger.printable import one_line


def mistaken_tenant(ledger: Ledger, *, user: str | None = None) -> str | None:
    """What to say, if this tenant is empty and others are not. One `user` is not told which."""
    others = integrity.tenants_instead(ledger._scope)
    if not others:
        return None
    names = "other tenants" if user is not None else f"these tenants: {listed(others)}"
    return one_line(
        f"Tenant {ledger.tenant} holds nothing, but the store has {names}. "
        "Choose one with --tenant."
    )


def warn_of_mistaken_tenant(ledger: Ledger, *, user: str | None = None) -> None:
    with suppress(StoreError):  # The command may not need what could not be read.
        if mistake := mistaken_tenant(ledger, user=user):
            note(f"Warning: {mistake}")
