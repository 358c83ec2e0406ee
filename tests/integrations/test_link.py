import pytest

from support.conversation import texts, user
from turnledger import SessionNotFound
from turnledger.integrations._shared import Link


def test_a_host_refuses_a_write_only_on_the_session_as_it_stands(ledger):
    def after_approval(session, batch):
        if session.title != "approved":
            raise PermissionError
        batch.append(user("go"))

    link = Link(ledger, "s")
    with pytest.raises(PermissionError):
        link.write(after_approval)
    ledger.session("s").retitle("approved")
    link.write(after_approval)
    assert texts(ledger.resume("s").context()) == ["go"]


def test_a_kept_handle_serves_only_the_sessions_user(ledger):
    def read(name):
        with link.current(user=name) as session:
            return texts(session.context())

    def write(name):
        link.write(lambda _, batch: batch.append(user(name or "nobody")), user=name)

    link = Link(ledger, "s")
    write(None)
    ledger.session("s", user="alice")
    for owner, other in (("alice", "bob"), ("bob", "alice")):
        for use in (write, read):
            with pytest.raises(SessionNotFound):
                use(other)
        write(owner)
        assert read(owner)[-1] == owner and other not in read(owner)
        ledger.erase(user=owner)
        ledger.create("s", user=other)
