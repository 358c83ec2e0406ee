"""A name for a stream that erasure can follow, and that tells a reader nothing about it."""

from turnledger_domain.streams import StreamId
from turnledger_infrastructure.record.layout import hash_of, split
from turnledger_infrastructure.stores.base import FIRST, LAST, OWNER_TOPICS, Store, in_tenant_order

_MARK = "#"


def alias_of(store: Store, stream: StreamId) -> str:
    """It is made from the first event's hash, so a guess at the name cannot be tested."""
    return _alias(store.read(stream.name, FIRST, LAST, 1)[0][3])


def _alias(stored_header: bytes) -> str:
    return _MARK + hash_of(hash_of(stored_header))[:12].hex()


class Names:
    """Reads a source's `stream`. Only an alias makes it search, and then only its own tenant."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._aliases: dict[tuple[str, str], str] = {}
        self._searched: dict[str, int] = {}

    def stream(self, name: str, within: StreamId) -> StreamId | None:
        if name.startswith(_MARK) and "/" not in name:
            if (within.tenant, name) not in self._aliases:
                self._search(within.tenant)
            return StreamId.parse(self._aliases.setdefault((within.tenant, name), ""))
        return StreamId.parse(name) if name else within

    def _search(self, tenant: str) -> None:
        after = self._searched.get(tenant, 0)
        for found in in_tenant_order(self._store, tenant, after, topics=OWNER_TOPICS):
            self._aliases[tenant, _alias(split(found.state)[0])] = str(found.originator_id)
            self._searched[tenant] = found.id
