"""Every change to what is stored is detected or harmless, and is never served as content."""

from collections import Counter

import pytest

from faults.tampering import tamperer
from support.conversation import assistant, calls, result, turns, user
from turnledger import Ledger, LedgerError

SESSIONS = ("plain", "compacted", "fork", "erased")


def build(ledger):
    plain, compacted, erased = (ledger.create(id, user="al") for id in SESSIONS if id != "fork")
    for message in turns(2):
        plain.append(message)
        compacted.append(message)
    compacted.append(user("go"), calls("a"), result("a"), key="k")
    compacted.compact(keep_turns=1)
    erased.append(*turns(2))
    ledger.erase(session_id="erased", versions=[2])
    compacted.fork("fork", version=5).append(user("q0 again"))
    plain.append(user("last"), assistant("word"))


def attempt(ask, *arguments):
    try:
        return ask(*arguments)
    except LedgerError as error:
        return error


def of_each_session(ledger):
    """Answers that must be the whole truth, or an error."""
    questions = {
        "context": lambda id: ledger.resume(id).context(),
        "history": lambda id: list(ledger.session(id).history()),
        "replay": lambda id: ledger.replay(id, version=3).render("openai-chat"),
        "events": lambda id: list(map(content, ledger.events(session_id=id))),
        "transcript": lambda id: list(ledger.transcript(id)),
    }
    return {(name, id): attempt(ask, id) for name, ask in questions.items() for id in SESSIONS}


def across_sessions(ledger):
    """Answers that may leave out what is damaged."""
    questions = {
        "events": lambda: list(map(content, ledger.events())),
        "search": lambda: [
            (hit.session_id, hit.version, hit.text) for hit in ledger.search("q0 a1 go", limit=99)
        ],
        "list": lambda: [
            (info.id, info.user, info.title, info.messages)
            for info in ledger.sessions(status="active")
        ],
    }
    return {name: attempt(ask) for name, ask in questions.items()}


def content(event):
    return event.stream, event.version, event.type, event.time, event.hash, event.data


def observe(url):
    # Views in memory are built afresh, so that they too read the changed log.
    with Ledger(url, views="memory://", create=False) as ledger:
        answers = of_each_session(ledger), across_sessions(ledger)
        positions = attempt(lambda: [event.position for event in ledger.events()])
        return (*answers, positions, attempt(lambda: ledger.verify().problems))


def judge(seen, truth):
    if isinstance(seen, LedgerError):
        return "refused with a clear error"
    each, across, _, problems = seen
    for question, answer in each.items():
        assert isinstance(answer, LedgerError) or answer == truth[0][question], question
    for question, answer in across.items():
        if not isinstance(answer, LedgerError):
            assert [item for item in answer if item not in truth[1][question]] == [], question
    if isinstance(problems, LedgerError):
        return "refused with a clear error"
    if problems:
        return "reported by verify"
    assert seen == truth
    return "harmless"


@pytest.mark.parametrize("fault", ["changed byte", "deletion"])
def test_tampering_is_detected_or_harmless_and_never_served(
    kind, store_url, clock, fault, times, chance, figures
):
    with Ledger(store_url, views="memory://", clock=clock) as ledger:
        build(ledger)
    truth, outcomes, failures = observe(store_url), Counter(), []
    assert not any(isinstance(a, LedgerError) for part in truth[:2] for a in part.values())
    delete = fault == "deletion"
    rounds = times(short=2, full=100) if delete else times(short=4, full=1000)
    with tamperer(kind, store_url) as store:
        for _ in range(rounds):
            with store.tampered(chance, delete=delete) as change:
                try:
                    outcomes[judge(attempt(observe, store_url), truth)] += 1
                except Exception as error:
                    failures.append(f"{change}: {type(error).__name__}: {error}"[:600])
    tally = ", ".join(f"{number} {outcome}" for outcome, number in outcomes.most_common())
    figures(f"{kind}: {rounds} {fault}s: {tally}, {len(failures)} answered wrongly")
    assert not failures, "\n".join(failures)
    assert observe(store_url) == truth
