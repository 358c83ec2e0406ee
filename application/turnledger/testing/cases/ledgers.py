"""A ledger works on the store."""

from pathlib import Path

import pytest

from turnledger import Conflict, Ledger, Message, SessionNotFound
from turnledger.testing.cases.base import Cases


class LedgerCases(Cases):
    def test_a_ledger_appends_compacts_forks_searches_and_verifies(self, location: Path) -> None:
        with Ledger(self.open_store(location)) as ledger:
            session, stale = ledger.create("s"), ledger.resume("s")
            for text in ("first \0 turn", "second turn"):
                session.append(Message.user(text), Message.assistant("noted"))
            with pytest.raises(Conflict):
                stale.append(Message.user("too late"))
            session.compact(keep_turns=1)
            session.fork("f", version=3).append(Message.user("branch"))

            assert ledger.resume("s").context() == session.context()
            said = [message.text for message in ledger.resume("f").context()]
            assert said == ["first \0 turn", "noted", "branch"]
            assert [hit.session_id for hit in ledger.search("branch")] == ["f"]
            assert sorted(info.id for info in ledger.sessions()) == ["f", "s"]
            assert ledger.verify().problems == []
            with pytest.raises(SessionNotFound):
                ledger.for_tenant("other").resume("s")

    def test_a_copy_through_the_store_keeps_every_hash(self, location: Path) -> None:
        with Ledger("memory://") as source, Ledger(self.open_store(location)) as copy:
            source.create("s").append(Message.user("hello"), Message.assistant("hi"))
            source.copy_to(copy)
            assert [e.hash for e in copy.events()] == [e.hash for e in source.events()]
