"""Tells an encrypted store from a plain one, which takes no key."""

from turnledger_domain.erasure import Encrypted
from turnledger_domain.errors import KeyringError
from turnledger_domain.streams import ERASURES
from turnledger_infrastructure.record.layout import header_or_none, split
from turnledger_infrastructure.stores.base import Row, Store

FORMS = (1, 3, 5, 7)
"""What the first byte of an encrypted body can be. That of a plain one is a brace."""


def sign_of_encryption(store: Store) -> Row | None:
    for row in store.read(ERASURES.name, 1, 1):
        header = header_or_none(row[3])
        if Encrypted.event_type in (row[2], header and header.type):
            return row
    return None


def is_encrypted(store: Store) -> bool:
    """Not if a process with no keyring got its first commit in before the sign."""
    if (sign := sign_of_encryption(store)) is None:
        return _has_lost_its_sign(store)
    first = store.select_notifications(1, 1, stop=1) if sign[0] != 1 else ()
    return not any(
        each.originator_id != ERASURES.name and (split(each.state)[1] or b"{").startswith(b"{")
        for each in first
    )


def _has_lost_its_sign(store: Store) -> bool:
    """If the journal's first event is gone or unreadable, the log's last body has to say."""
    first = store.read(ERASURES.name, 1, 1)
    if not store.head(ERASURES.name) or (first and header_or_none(first[0][3])):
        return False
    last = store.select_notifications(store.max_notification_id(), 1)
    return any((split(each.state)[1] or b"{")[0] in FORMS for each in last)


def require_plain(store: Store) -> None:
    if is_encrypted(store):
        raise needs_keyring()


def needs_keyring() -> KeyringError:
    return KeyringError(
        "This store is encrypted. Open it with Ledger(url, keyring=Keyring(…)), or set "
        "TURNLEDGER_KEYRING and TURNLEDGER_MASTER_KEY for the command line."
    )
