"""A work's stream is replayed, verified, copied, exported, erased and isolated as any other is."""

from pathlib import Path

import msgspec
import pytest

from support.conversation import sql, user
from support.work import do, facts, planned, refused, states
from turnledger import (
    AggregateNotFound,
    Erased,
    InvalidArgument,
    InvalidTranscript,
    Ledger,
    SessionQuarantined,
    Work,
)
from turnledger_domain.work.events import WORK_EVENTS

SECRET = "zebra"


def told_secrets(ledger, name="w", **options):
    """A finished work with every kind of event, and the secret in every text."""
    work = ledger.acting_as(SECRET).work(name, **options)
    work.answer(work.draft("questions", SECRET), SECRET)
    tasks = {"T1": SECRET, "T2": SECRET}
    work.plan(SECRET, tasks=tasks, acceptance=tasks, reviewers=["F1"], dependencies={"T2": ["T1"]})
    work.revise(reason=SECRET, goal=f"{SECRET}!", tasks={"T3": SECRET})
    work.assign(SECRET)
    work.block("T1", reason=SECRET)
    work.unblock("T1", reason=SECRET)
    work.start("T1", agent=SECRET, key=SECRET)
    work.delegate("T1", agent=SECRET)
    work.complete("T1", evidence=SECRET)
    work.cancel("T3", reason=SECRET)
    work.note("issues", SECRET)
    do(work, "T2").review("F1", approved=False, reason=SECRET, reopen=["T2"])
    do(work, "T2").review("F1", approved=True, reason=SECRET)
    work.finish()
    return work


def rule_facts(work):
    return (
        [(t.id, t.state, t.dependencies) for t in work.tasks.values()],
        [(d.task, d.session_id) for d in work.delegations],
        (work.status, work.verdicts, len(work.open_questions), len(work.plans)),
    )


def test_a_work_replays_at_any_version_or_time(ledger, clock):
    work, planned_at = planned(ledger), clock.now
    clock.advance(60)
    do(work, "T1")
    seen = [work.replay(version=version).tasks["T1"].state for version in (1, 2, 3)]
    assert seen == ["pending", "in_progress", "completed"]
    assert facts(work.replay(at=planned_at)) == facts(work.replay(version=1))
    assert facts(work.replay()) == facts(work.state)
    with pytest.raises(InvalidArgument, match="Work w has versions 1 to 3"):
        work.replay(version=4)


@pytest.mark.every_store
def test_a_work_is_verified_and_copied_with_its_user_and_its_children(ledger):
    work = told_secrets(ledger, user="alice")
    report = ledger.for_user("alice").verify()
    assert (report.ok, report.streams, report.events) == (True, 2, work.version + 1)
    with Ledger("memory://") as copy:
        assert ledger.copy_to(copy).ok
        assert {event.type for event in copy.events()} > {e.event_type for e in WORK_EVENTS}
        copied = copy.for_user("alice").work("w")
        assert facts(copied.state) == facts(work.state)
        assert copied.delegate("T1", agent=SECRET).id == ledger.sessions()[0].id


@pytest.mark.parametrize("selector", [{"work": "w"}, {"user": "alice"}])
def test_an_export_restores_a_work_and_only_to_its_own_user(ledger, selector):
    work = planned(ledger, user="alice")
    planned(ledger, "other", user="bob")
    file = Path("work.jsonl")
    file.write_bytes(b"".join(ledger.export(**selector)))
    with Ledger("memory://") as elsewhere:
        with pytest.raises(InvalidTranscript, match="another user's"):
            elsewhere.import_file(file, user="bob")
        elsewhere.for_user("alice").import_file(file)
        assert elsewhere.aggregates(Work) == ["w"]
        assert facts(elsewhere.work("w").state) == facts(work.state)


def test_a_damaged_work_is_named_never_served_and_can_be_erased(on_disk, path):
    do(planned(on_disk, user="alice"), "T1")
    planned(on_disk, "sound")
    sql(path, "UPDATE turnledger_events SET body = CAST('{}' AS BLOB) WHERE version = 3")
    assert [str(p)[:30] for p in on_disk.verify().problems] == ["Work w is damaged at version 3"]
    with pytest.raises(SessionQuarantined, match="Restore a backup"):
        on_disk.work("w")
    with pytest.raises(AggregateNotFound):
        on_disk.for_user("bob").work("w")
    assert [(w.name, w.status) for w in on_disk.works()] == [("sound", "working"), ("w", "damaged")]
    on_disk.erase(user="alice")
    assert (on_disk.verify().ok, on_disk.work("w").version) == (True, 0)


@pytest.mark.every_store
def test_erasing_a_user_takes_their_works_and_children_and_nobody_elses(ledger):
    work = told_secrets(ledger.for_user("alice"))
    planned(ledger, "bobs", user="bob")
    planned(ledger, "tenants")
    receipt = ledger.erase(user="alice")
    assert sorted(part.kind for part in receipt.parts) == ["session", "turnledger.work"]
    assert receipt.unreadable == []
    assert SECRET not in repr(ledger.events())
    assert [info.name for info in ledger.works()] == ["bobs", "tenants"]
    with pytest.raises(Erased):
        work.next()
    assert ledger.verify().ok


@pytest.mark.every_store
def test_erasing_a_work_frees_its_name_and_reaches_a_copy(ledger):
    planned(ledger, user="alice").note("issues", SECRET)
    ledger.create("w").append(user("a session of the same name"))
    with Ledger("memory://") as copy:
        ledger.copy_to(copy)
        assert [(p.id, p.whole) for p in ledger.erase(work="w").parts] == [("w", True)]
        assert ledger.erase(work="w").events == 0
        planned(ledger, user="bob")
        assert ledger.copy_to(copy).ok
        for each in (ledger, copy):
            assert SECRET not in repr(each.events())
            assert [(info.name, info.user) for info in each.works()] == [("w", "bob")]
            assert (each.verify().ok, each.resume("w").version) == (True, 2)


def test_the_rules_and_the_user_outlive_the_erasure_of_every_body(ledger):
    work = told_secrets(ledger, user="alice")
    versions = range(1, work.version + 1)
    before = [rule_facts(work.replay(version=version)) for version in versions]
    ledger.erase(work="w", versions=versions)
    assert [rule_facts(work.replay(version=version)) for version in versions] == before
    assert SECRET.encode() not in b"".join(ledger.export(work="w"))
    assert SECRET not in repr([facts(work.state), work.briefing(), work.pages()])
    assert ledger.for_user("alice").work("w").state.user == "alice"
    assert work.delegate("T1", agent=SECRET).id == work.state.delegations[0].session_id
    assert ledger.verify().ok


def test_a_work_goes_on_after_its_older_events_are_erased(ledger, clock):
    work = do(planned(ledger, user="alice"), "T1")
    clock.advance(60)
    work.revise(reason="clearer", tasks={"T2": "reworded"})
    older = [e.version for e in ledger.events() if e.time < clock.now]
    ledger.erase(work="w", versions=older)
    work = ledger.for_user("alice").work("w")
    assert (work.state.plan.goal, work.state.plan.tasks["T2"]) == ("[erased]", "reworded")
    with refused(work, "done_once"):
        work.start("T1")
    assert states(do(work, "T2")) == {"T1": "completed", "T2": "completed"}


def test_the_fold_accepts_any_event_with_no_data(in_memory):
    told_secrets(in_memory, user="alice")
    events = [event for event in in_memory.events() if event.stream.kind == Work.kind]
    for gone in events:
        work = Work()
        for event in events:
            blank = msgspec.structs.replace(event, data=None, erased=True)
            work.apply(blank if event is gone else event)
        assert facts(work)["status"] == "finished"


def test_a_work_is_found_only_by_its_tenant_and_its_user(ledger):
    planned(ledger.for_user("alice"))
    planned(ledger, "tenants")
    other, bob = ledger.for_tenant("other"), ledger.for_user("bob")
    assert (other.work("w").version, other.works(), other.events()) == (0, [], [])
    assert (bob.works(), bob.events(), ledger.works(user="bob")) == ([], [], [])
    for name in ("w", "tenants"):
        for outsider in (other, bob):
            for reach in (outsider.erase, outsider.export):
                with pytest.raises(AggregateNotFound):
                    reach(work=name)
        with pytest.raises(AggregateNotFound):
            bob.work(name)
    with pytest.raises(InvalidArgument, match="one user"):
        bob.work("w", user="alice")
    planned(other, user="alice")
    other.erase(user="alice")
    assert [(w.name, w.goal) for w in ledger.for_user("alice").works()] == [("w", "the goal")]


@pytest.mark.parametrize(
    "reach",
    [
        lambda work: work.next(),
        lambda work: work.replay(version=2),
        lambda work: work.note("issues", "mine"),
        lambda work: work.note("issues", SECRET, key="k"),
    ],
)
def test_a_name_that_another_user_takes_first_shows_nothing_of_theirs(in_memory, reach):
    late = in_memory.for_user("bob").work("w")
    in_memory.for_user("alice").work("w").note("issues", SECRET, key="k")
    for _ in range(2):
        with pytest.raises(AggregateNotFound):
            reach(late)
        assert (late.version, late.state.notes) == (0, ())
    assert in_memory.work("w").version == 2
