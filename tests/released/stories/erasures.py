"""Erasure. All that is erased holds the word in `SECRET`."""

from released.acme import Thumbed
from released.stores import Clock
from released.stories.sessions import calling
from support.guarding import Scripted, ask
from turnledger import ContextGuard, Ledger, Message

SECRET = "swordfish"


def by_each_selector(ledger):
    session = ledger.create("redacted", user="bob", title=SECRET)
    model = Scripted("Hello.", "Do not share that.")
    session.append(Message.user("Good morning"))
    ask(ContextGuard(2000), session, model)
    secret = session.append(Message.user(f"My password is {SECRET}"), key="secret").version
    ask(ContextGuard(2000), session, model)
    session.remember(f"The password is {SECRET}", cites=secret)
    session.commit(lambda batch: batch.record(Thumbed(secret, thumbs_up=False)))
    call = session.append(Message.user("Refund me"), calling("c1")).version
    result = session.resolve("c1", result=SECRET).version
    session.compact(keep_turns=1)
    session.fork("redacted-fork")
    officer = ledger.acting_as("privacy")
    officer.erase(session_id="redacted", versions=[1, secret, call, result], reason="Ticket 881")

    ledger.create("reused", user="dave").append(Message.user(SECRET))
    ledger.create("gone", user="dave").append(Message.user(SECRET))
    ledger.work("gone", user="dave").draft("scope", SECRET)
    officer.erase(user="dave")
    ledger.create("reused", user="erin").append(Message.user("A second use of this id"))
    ledger.session("reused").fork("reused-fork")

    work = ledger.work("redacted")
    work.plan(SECRET, tasks={"T1": SECRET, "T2": SECRET}, dependencies={"T2": ["T1"]})
    officer.erase(work="redacted", versions=[work.version])
    return {"redacted": model.requests[:1]}


def through_a_copy(ledger):
    """The copy blanks what its source has erased, with a quiet entry in its own journal."""
    with Ledger("memory://", tenant="globex", clock=Clock()) as source:
        source.create("copied").append(Message.user(SECRET), Message.assistant("Noted."))
        assert source.copy_to(ledger.for_tenant("globex")).ok
        source.erase(session_id="copied", versions=[2])
        assert source.copy_to(ledger.for_tenant("globex")).ok
