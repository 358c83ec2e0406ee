"""Preservations of each scope, and a sweep that passes over them."""

from turnledger import Message


def preserved_and_swept(ledger):
    ledger = ledger.for_tenant("globex")
    counsel = ledger.acting_as("counsel")
    ledger.create("evidence", user="frank").append(Message.user("Keep this"))
    ledger.create("stale", user="frank").append(Message.user("swordfish"))
    for scope in ({"user": "frank"}, {"everything": True}):
        counsel.release(counsel.preserve(**scope, reason="Case 16").id, reason="Settled")
    counsel.preserve(session_id="evidence", reason="Case 17")
    assert ledger.erase(user="frank", before="2100-01-01").preserved == ["evidence"]
