"""Every event type has words. The released stores hold each type, as test_coverage demands."""

import pytest
from msgspec.structs import replace

from released import stores
from released.test_coverage import event_classes
from turnledger import Ledger
from turnledger.extend import Link
from turnledger.text import captions
from turnledger_domain.erasure import Encrypted
from turnledger_domain.streams import ERASURES


@pytest.fixture
def events(tmp_path):
    """As an auditor reads them, whose ledger has no adapter's classes."""
    found = []
    for number, release in enumerate(stores.releases()):
        (folder := tmp_path / str(number)).mkdir()
        with Ledger(stores.copy_files(release, "sqlite", folder)) as ledger:
            reader = ledger._scope.log.reader
            found += ledger.follow(all_tenants=True, timeout=0)
            found += reader.forward(ERASURES, 1, reader.head(ERASURES))
    # No plain store can hold this one.
    found.append(replace(found[-1], type=Encrypted.event_type, data=Encrypted("key")))
    return [event for event in found if event.type in event_classes()]


def test_every_built_in_event_has_words_and_not_just_its_fields(
    events, ledger, monkeypatch, caplog
):
    monkeypatch.setattr(captions, "_fields", lambda data: "NO WORDS")
    assert {event.type for event in events if not event.erased} == set(event_classes())
    assert {e.type for e in events if "NO WORDS" in ledger.caption(e) and not e.erased} == set()
    assert "caption_failed" not in caplog.text
    linked = {e.type for e in events if any(isinstance(p, Link) for p in ledger.caption(e).parts)}
    for type in ("forked", "clipped", "call_decided", "turnledger.langgraph.wrote"):
        assert type in linked
