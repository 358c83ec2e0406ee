"""What an erasure keeps so that it stays erased, and a source that goes by an alias."""

from pathlib import Path
from tempfile import TemporaryDirectory

from released.stores import Clock
from released.stories.erasures import SECRET
from turnledger import Ledger, Message


def kept_erased(ledger):
    first = ledger.create("first-address", user="frank")
    old = first.remember("Ship to Old Street")
    first.remember("The depot closes at five", shared=True)
    second = ledger.create("second-address", user="frank")
    second.append(Message.user(SECRET), key="moved")
    second.remember(f"Ship to {SECRET} Road", supersedes=old)
    ledger.erase(session_id="second-address")
    briefing = Message.context(ledger.briefing(user="grace"))
    ledger.create("briefed", user="grace").append(briefing, Message.user("When is it open?"))

    with Ledger("memory://", tenant=ledger.tenant, clock=Clock()) as source:
        said = [Message.user("Before the fork"), Message.assistant("Yes."), Message.user(SECRET)]
        source.create("cut-short", history=said).fork("cut-short-fork", version=3)
        with TemporaryDirectory() as folder:
            record = Path(folder, "fork.jsonl")
            record.write_bytes(b"".join(source.export(session_id="cut-short-fork")))
            ledger.import_file(record)
