"""A summary that was restored after an erasure."""

from turnledger import Message


def restored(ledger):
    session = ledger.create("restored", user="bob")
    session.append(
        Message.user("Forget this."), Message.user("No nuts."), Message.assistant("Noted.")
    )
    session.compact(keep_turns=0)
    ledger.erase(session_id="restored", versions=[2])
    # Reading restores, and asking a release its questions must not change it.
    for tenant in map(ledger.for_tenant, ledger.tenants()):
        for info in tenant.sessions(limit=None):
            tenant.session(info.id).context()
