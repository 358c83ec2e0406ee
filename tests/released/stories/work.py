"""Work that spans sessions."""

from turnledger import Message

LEARNING = ("learnings", "The gateway already counts requests.")


def one_finished(ledger):
    work = ledger.acting_as("planner").work("rate-limits")
    work.draft("requirements", "At most 100 requests a minute.")
    work.answer(work.draft("questions", "For each key or each address?"), "For each key.")
    work.plan(
        "Limit each key",
        tasks={"T1": "Add the limiter", "T2": "Add a dashboard"},
        dependencies={"T2": ["T1"]},
        acceptance={"T1": "The 101st request gets a 429"},
        reviewers=["F1"],
    )
    work.assign("lead")
    work.block("T1", reason="No test server")
    work.unblock("T1", reason="It is back")
    work.cancel("T2", reason="Nobody wants it")
    work.start("T1", agent="builder")
    child = work.delegate("T1", agent="builder")
    child.append(Message.user("Add the limiter"), Message.assistant("Added."))
    child.handoff("builder-2")
    work.delegate("T1", agent="builder")
    work.complete("T1", evidence="test_limits passes")
    work.review("F1", approved=False, reason="No Retry-After header", reopen=["T1"])
    work.start("T1")
    work.complete("T1", evidence="test_retry_after passes")
    work.review("F1", approved=True)
    work.finish()


def one_under_way(ledger):
    work = ledger.work("quotas", user="alice")
    work.plan("Add quotas", tasks={"T1": "Count usage"})
    work.note(*LEARNING, key="learned")
    work.start("T1", agent="counter")
    work.complete("T1", evidence="It counts")
    work.revise(reason="Wider", goal="Add daily quotas", tasks={"T2": "Bill it"}, reopen=["T1"])
    work.delegate("T2", agent="biller")
