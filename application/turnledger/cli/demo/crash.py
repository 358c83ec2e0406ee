"""The scripted agent that the demo runs in a child process, and kills inside its refund tool."""

import os
import sys
from pathlib import Path

from turnledger import Ledger, Message, ToolCall
from turnledger.cli.options import Target

EARLIER_TURNS = [
    (
        "My espresso machine from order 17 arrived with a cracked water tank.",
        "I'm sorry. The label says batch KX-4471, which has a known moulding fault.",
    ),
    ("Can you send a new tank?", "Tanks are out of stock until March. I can refund you in full."),
    ("Would I have to return it?", "No. You can keep it or recycle it."),
]


def run(store: str, tenant: str, session_id: str, bank: Path) -> None:
    keyring, folder = (os.environ.get(f"TURNLEDGER_{name}") for name in ("KEYRING", "FEATURE_DIR"))
    keys = Target(store, tenant, None, None, feature_dir=folder, keyring_url=keyring).keyring()
    with Ledger(store, tenant=tenant, keyring=keys) as ledger:
        session = ledger.acting_as("support-agent").resume(session_id)
        session.append(Message.system("You are a shop's support agent."))
        for request, reply in EARLIER_TURNS:
            session.append(Message.user(request), Message.assistant(reply))
        session.append(Message.user("Then please refund order 17."))
        refund = ToolCall("c1", "refund", '{"order": 17, "amount": 349}')
        session.append(Message.assistant("Refunding it now.", tool_calls=[refund]))

        call = session.start_call(refund)
        (bank / call.key).write_text("refunded 349.00 for order 17")
        print("paid", flush=True)
        sys.stdin.read()  # The bank is slow to answer, and the kill comes first.


if __name__ == "__main__":
    run(os.environ["TURNLEDGER_STORE"], sys.argv[1], sys.argv[2], Path(sys.argv[3]))
