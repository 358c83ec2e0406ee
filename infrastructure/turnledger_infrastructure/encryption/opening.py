"""A store is encrypted from its first event or not at all. That event opens its journal."""

from collections.abc import Callable
from datetime import datetime

from turnledger_domain.erasure import Encrypted
from turnledger_domain.errors import InvalidArgument, KeyringError, Unsupported
from turnledger_domain.streams import ERASURES
from turnledger_domain.values import checked_time
from turnledger_infrastructure.encryption.ciphers import proof_of
from turnledger_infrastructure.encryption.keyring import Keyring, require_own_database
from turnledger_infrastructure.encryption.keys import Keys, not_its_keyring
from turnledger_infrastructure.encryption.store import EncryptedStore
from turnledger_infrastructure.record.encrypted import is_encrypted, sign_of_encryption
from turnledger_infrastructure.record.layout import facts_of, hash_of, header_or_none
from turnledger_infrastructure.record.mapper import RecordMapper
from turnledger_infrastructure.record.reader import is_vouched_for
from turnledger_infrastructure.record.writer import Commit, Writer
from turnledger_infrastructure.stores.base import Head, Store, is_only_looking
from turnledger_infrastructure.stores.views import Views


def encrypted(
    store: Store, views: Views, keyring: Keyring, mapper: RecordMapper, now: Callable[[], datetime]
) -> EncryptedStore:
    """An empty store becomes an encrypted one."""
    if not isinstance(keyring, Keyring):
        raise InvalidArgument("keyring takes a Keyring, as in Keyring(url, master=key).")
    keys = Keys(keyring._database(), keyring._masters, store.log_id)
    try:
        _require_apart(store, views, keys)
        if not is_encrypted(store) and not store.max_notification_id():
            _start(store, keyring, keys, mapper, now)
        if not is_encrypted(store):
            raise KeyringError(
                "This store is not encrypted, so it takes no keyring. To encrypt it, run "
                "`turnledger copy` to a new store, with the keyring set."
            )
        keyring._require(keys.database)
        keys.start()
        secret = keys.secrets([ERASURES.name])[1].get(ERASURES.name)
        if secret is None or not _is_its_key(store, secret):
            raise not_its_keyring(keys.database)
        return EncryptedStore(store, keys, secret)
    except BaseException:
        keys.close()
        raise


def _start(
    store: Store, keyring: Keyring, keys: Keys, mapper: RecordMapper, now: Callable[[], datetime]
) -> None:
    """Each step can be repeated. Of processes that start at once, one writes the event."""
    if is_only_looking():
        raise Unsupported("The store is not yet encrypted. Run `turnledger migrate`.")
    require_own_database(keys.database)
    keyring._create(keys.database)
    keyring._require(keys.database)
    keys.secrets([ERASURES.name])  # It raises at a wrong master, before anything is written.
    keys.enrol()
    sign = Encrypted(_name_of(store, keys.make(ERASURES.name, lambda: None)))
    store._shut_out_first_release()
    Writer(store, mapper).write(
        Commit(ERASURES, None, [sign], checked_time(now(), "What the clock returns"), {})
    )


def _name_of(store: Store, secret: bytes) -> str:
    return proof_of(secret, store.log_id, "").hex()


def _is_its_key(store: Store, secret: bytes) -> bool:
    """A sign that is damaged says nothing. `verify` names it, and the sessions still open."""
    row = sign_of_encryption(store)
    header = row and header_or_none(row[3])
    if not row or not header or facts_of(header).get("key") == _name_of(store, secret):
        return True
    return not is_vouched_for(store, ERASURES, Head(row[1], hash_of(row[3])))


def _require_apart(store: Store, views: Views, keys: Keys) -> None:
    """A backup that holds the keys too would bring back whatever has been erased since."""
    places = filter(None, (getattr(part, "path", None) for part in (store, views)))
    file = keys.database.path
    is_among = file and any(file.resolve().is_relative_to(place.resolve()) for place in places)
    if is_among or keys.database.has("turnledger_log"):
        raise InvalidArgument(
            "A keyring lives apart from the log and the views. Give it another file or schema."
        )
