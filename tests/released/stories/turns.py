"""Turns, a chat that was cleared, and one that was traced."""

from support.telemetry import collecting
from turnledger import Message
from turnledger.core import turns


def answered_and_cleared(ledger):
    session = ledger.create("turns", user="alice")
    with session.turn(Message.user("Is the shop open?"), key="open"):
        turns._renew(session._stream, session._stream.owner)  # Its thread would take 20 seconds.
        session.append(Message.assistant("Until six."))
    session.commit(lambda batch: batch.clear(reason="The user asked"))
    session.append(Message.user("And on Sunday?"))


def traced(ledger):
    with collecting():
        session = ledger.create("traced", user="alice")
        with session.turn(Message.user("Where is my parcel?")):
            session.append(Message.assistant("In Lyon."))
