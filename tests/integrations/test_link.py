import pytest

from support.conversation import texts, user
from turnledger.integrations._link import Link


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
