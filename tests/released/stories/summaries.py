"""A summary that was restored after an erasure."""

from turnledger import Message


def restored(ledger):
    session = ledger.create("restored", user="bob")
    session.append(
        Message.user("Forget this."), Message.user("No nuts."), Message.assistant("Noted.")
    )
    session.compact(keep_turns=0)
    ledger.erase(session_id="restored", versions=[2])
    session.context()
