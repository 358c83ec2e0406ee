"""What a store must say of one tenant, whether from an index or by the port's defaults."""

from pathlib import Path

from eventsourcing.persistence import StoredEvent

from turnledger.testing.support import Cases, commit, head_at, header, version_of
from turnledger_infrastructure.stores.base import OWNER_TOPICS, Advance, Store, prefix_of

# Each begins as another does, differs only by case, or means something to LIKE or in a name.
_TENANTS = ("a", "A", "a0", "a.", "a/b", "a%", "_", "é", "a b")


def _fill(store: Store, rounds: int) -> None:
    for _ in range(rounds):
        for number, tenant in enumerate(_TENANTS):
            stream = f"{prefix_of(tenant)}session/s"
            commit(store, stream, version_of(store, stream), [b"{}"] * (1 + 5 * number))


def _require_agreement(store: Store) -> None:
    log = store.select_notifications(1, 10_000)
    for tenant in _TENANTS:
        own = [each for each in log if str(each.originator_id).startswith(prefix_of(tenant))]
        assert store.last_position_of(tenant) == own[-1].id
        for skip, limit in ((0, 1), (0, 1000), (1, 7), (len(own) - 1, 2), (len(own), 1)):
            page = store.events_of(tenant, own[skip - 1].id if skip else 0, limit)
            assert (list(page.events), page.lost) == (own[skip : skip + limit], False)


class TenantCases(Cases):
    def test_a_tenant_has_its_own_events_in_the_order_of_the_log(self, store: Store) -> None:
        for _ in range(2):
            _fill(store, 2)
            _require_agreement(store)

    def test_tenants_keep_their_events_when_reopened_and_reindexed(self, location: Path) -> None:
        self._needs("persistence")
        for _ in range(2):
            with self._opened(location) as store:
                _fill(store, 1)
        with self._opened(location) as store:
            _require_agreement(store)
            store.reindex()
            _require_agreement(store)

    def test_tenants_and_their_streams_are_listed(self, store: Store) -> None:
        _fill(store, 1)
        for stream in ("a/acme.budget/b", "a/acme.budgets/b", "/erasure/journal", "nameless"):
            commit(store, stream, 0, [b"{}"])
        assert sorted(store.tenants()) == sorted(_TENANTS)
        assert sorted(store.streams_of("a")) == [
            "a/acme.budget/b",
            "a/acme.budgets/b",
            "a/session/s",
        ]
        assert list(store.streams_of("a", "acme.budget")) == ["a/acme.budget/b"]
        for tenant in _TENANTS:
            assert list(store.streams_of(tenant, "session")) == [f"{prefix_of(tenant)}session/s"]

    def test_a_tenant_that_has_stored_nothing_has_nothing(self, store: Store) -> None:
        for _ in range(2):
            assert (store.last_position_of("b"), list(store.streams_of("b"))) == (0, [])
            assert not store.events_of("b", 0, 5).events
            _fill(store, 1)

    def test_a_tenants_events_can_be_chosen_by_topic(self, store: Store) -> None:
        topics = [*OWNER_TOPICS, "t", "t", "other"] * 20
        for stream in ("a/session/s", "b/session/s"):
            records = [
                StoredEvent(
                    originator_id=stream, originator_version=v, topic=topic, state=header(v)
                )
                for v, topic in enumerate(topics, 1)
            ]
            store.insert_events(records, advance=Advance(stream, None, head_at(len(topics))))
        for wanted in (OWNER_TOPICS, ("other",), ("created",), ("created", "other")):
            versions = [v for v, topic in enumerate(topics, 1) if topic in wanted]
            for limit in (3, 1000):
                page = store.events_of("b", 0, limit, topics=wanted)
                assert [each.id - len(topics) for each in page.events] == versions[:limit]
