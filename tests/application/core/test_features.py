import asyncio
from functools import partial

import pytest

from support.conversation import spoil
from turnledger import (
    AggregateNotFound,
    AsyncLedger,
    Briefing,
    InvalidArgument,
    Ledger,
    Message,
    estimate_tokens,
)
from turnledger.extend import Aggregate, Event, Feature, Fold, Outside, Projection, Source


class Noted(Event, frozen=True):
    event_type = "features.noted"

    text: str


class Notes(Fold):
    events = (Noted,)

    def __init__(self):
        self.texts = []

    def apply(self, event):
        self.texts += [event.data.text] if event.data else []


class Case(Notes, Aggregate):
    kind = "features.case"
    ownable = True


class Cases(Feature):
    events = (Noted,)
    kept_labels = ("case",)
    heading = "The case"

    def carry(self, session, budget):
        try:
            return " ".join(session.aggregate(Case, session.labels["case"]).texts)
        except AggregateNotFound:
            return None

    def caption(self, event):
        return f"noted that {event.data.text}"


class Grading(Feature):
    events = (Noted,)

    def __init__(self, grader):
        self.grader = grader

    def before_compaction(self, session, extractor):
        grade = yield Outside("The grader", partial(self.grader, session.context()))
        session.execute(Notes, lambda _: [Noted(grade)])

    def carry(self, session, budget):
        return " ".join(session.state(Notes).texts)


TURNS = [
    message
    for turn in range(3)
    for message in (Message.user(f"question {turn}"), Message.assistant(f"answer {turn}"))
]


def on_a_case(user=None, owner=None):
    ledger = Ledger("memory://", features=[Cases()])
    ledger.aggregate(Case, "c", user=owner).execute(lambda _: [Noted("the parcel is lost")])
    return ledger, ledger.create("s", user=user, labels={"case": "c"}, history=TURNS)


def told(session):
    return "\n".join([*(message.text for message in session.context()), *session.injected])


def test_carried_text_survives_a_compaction_and_handoffs_and_reaches_a_briefing():
    ledger, session = on_a_case()
    session.compact(keep_turns=1)
    assert "## The case\nthe parcel is lost" in told(session)
    assert "## The case\nthe parcel is lost" in ledger.briefing(session_id="s")
    assert "## The case\nthe parcel is lost" in told(session.handoff().handoff())


def test_a_kept_label_outlives_the_erasure_of_the_predecessor():
    ledger, session = on_a_case()
    session.label({"topic": "parcels"})
    session.handoff("next")
    ledger.erase(session_id="s")
    labels = ledger.session("next").labels
    assert labels["case"] == "c" and "topic" not in labels


def test_erasing_an_aggregate_erases_what_was_carried_from_it():
    ledger, session = on_a_case()
    session.compact(keep_turns=1)
    successor = session.handoff()
    ledger.erase(aggregate=(Case, "c"))
    assert "parcel" not in told(session) + told(successor)


@pytest.mark.parametrize(("user", "shown"), [("alice", True), ("bob", False), (None, False)])
def test_a_label_does_not_reach_another_users_aggregate(user, shown):
    _, session = on_a_case(user, owner="alice")
    session.compact(keep_turns=1)
    assert ("parcel" in told(session)) == shown


def test_a_step_sees_the_messages_before_they_go_and_erasure_follows_its_event():
    ledger = Ledger("memory://", features=[Grading(lambda said: f"graded {len(said)}")])
    session = ledger.create("s", history=TURNS)
    session.compact(keep_turns=1)
    assert "## Grading\ngraded 6" in told(session)
    ledger.erase(session_id="s", versions=[ledger.events(type="features.noted")[0].version])
    assert "graded" not in told(session)


def test_a_step_may_await_a_model():
    async def grader(said):
        return "graded later"

    async def compacted():
        async with AsyncLedger("memory://", features=[Grading(grader)]) as ledger:
            session = await ledger.create(history=TURNS)
            await session.compact(keep_turns=1)
            return (await session.context())[0].text

    assert "graded later" in asyncio.run(compacted())


def test_a_step_that_fails_leaves_the_session_as_it_was():
    session = Ledger("memory://", features=[Grading(lambda _: 1 / 0)]).create(history=TURNS)
    with pytest.raises(ZeroDivisionError):
        session.compact(keep_turns=1)
    assert len(session.context()) == len(TURNS)


def test_a_long_text_crowds_out_no_other():
    class Long(Feature):
        def carry(self, session, budget):
            return "word " * 5000

    class Short(Feature):
        def carry(self, session, budget):
            return "Keep this."

    session = Ledger("memory://", features=[Long(), Short()]).create(history=TURNS)
    (briefing,) = session.handoff(budget=600).injected
    assert "## Long\nword" in briefing and "## Short\nKeep this." in briefing
    assert estimate_tokens(briefing) <= 600


def test_a_feature_captions_its_own_events_and_no_others():
    ledger, _ = on_a_case()
    captions = [ledger.caption(event) for event in ledger.events()]
    assert captions[0] == "noted that the parcel is lost" and "user: question 0" in captions


def test_a_misused_feature_is_refused_with_the_cause():
    class Awaiting(Feature):
        async def carry(self, session, budget):
            return "text"

    with pytest.raises(InvalidArgument, match=r"not an instance of turnledger.extend.Feature"):
        Ledger("memory://", features=[object()])
    with pytest.raises(InvalidArgument, match=r"an instance, as in features=\[Cases\(\)\]"):
        Ledger("memory://", features=[Cases])
    session = Ledger("memory://", features=[Awaiting()]).create(history=TURNS)
    with pytest.raises(InvalidArgument, match=r"Awaiting.carry returned coroutine"):
        session.compact(keep_turns=1)


def carrying(carry, url="memory://", **members):
    feature = type(
        "Carrying", (Cases,), {"carry": lambda _, session, __: carry(session), **members}
    )
    return Ledger(url, features=[feature()])


def the_case(session):
    return " ".join(session.aggregate(Case, "c").texts)


def test_a_carry_that_raises_leaves_the_session_as_it_was():
    ledger = carrying(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        ledger.create("s", history=TURNS).compact(keep_turns=1)
    assert len(ledger.resume("s").context()) == len(TURNS)


def test_a_handoff_that_a_carry_stops_archives_nothing():
    texts = []
    ledger = carrying(lambda _: texts[0])
    with pytest.raises(IndexError):
        ledger.create("s", history=TURNS).handoff("next")
    assert not ledger.exists("next") and ledger.info("s").status == "active"
    texts.append("the parcel is lost")
    assert "parcel" in told(ledger.session("s").handoff("next"))


def test_a_damaged_aggregate_is_said_to_be_missing_and_stops_no_compaction(tmp_path, caplog):
    path = tmp_path / "log.db"
    with carrying(the_case, f"sqlite:///{path}") as ledger:
        ledger.aggregate(Case, "c").execute(lambda _: [Noted("the parcel is lost")])
    spoil(path, "stream LIKE '%/c'")
    with carrying(the_case, f"sqlite:///{path}") as ledger:
        session = ledger.create(history=TURNS)
        session.compact(keep_turns=1)
        for text in (told(session), told(session.handoff())):
            assert "## The case\nThis is missing" in text and "parcel" not in text
    assert "Carrying carries nothing" in caplog.text


@pytest.mark.parametrize("out_of_reach", ["another user's", "another tenant's", "erased"])
def test_an_aggregate_that_is_out_of_reach_stops_no_compaction(out_of_reach):
    ledger = carrying(the_case)
    holder = ledger.for_tenant("other") if out_of_reach == "another tenant's" else ledger
    owner = "bob" if out_of_reach == "another user's" else "alice"
    holder.aggregate(Case, "c", user=owner).execute(lambda _: [Noted("the parcel is lost")])
    if out_of_reach == "erased":
        ledger.erase(aggregate=(Case, "c"))
    session = ledger.create(user="alice", history=TURNS)
    assert session.compact(keep_turns=1)
    assert "The case" not in told(session) + told(session.handoff())


@pytest.mark.parametrize("occasion", ["compaction", "handoff"])
def test_text_that_is_erased_while_it_is_being_carried_is_not_kept(tmp_path, occasion):
    url = f"sqlite:///{tmp_path}/log.db"

    def overtaken(session):
        if text := the_case(session):
            with Ledger(url) as lacking:
                lacking.erase(user="alice", aggregate=(Case, "c"))
        return text

    with carrying(overtaken, url) as ledger:
        ledger.aggregate(Case, "c", user="alice").execute(lambda _: [Noted("the parcel is lost")])
        session = ledger.create(user="alice", history=TURNS)
        session.compact(keep_turns=1) if occasion == "compaction" else session.handoff()
        assert "parcel" not in repr(list(ledger.events())) and ledger.verify().ok


def test_a_briefing_is_erased_with_what_was_read_as_well_as_what_it_names():
    ledger = carrying(lambda session: Briefing(the_case(session), [Source.of(2)]))
    ledger.aggregate(Case, "c").execute(lambda _: [Noted("the parcel is lost")])
    session = ledger.create(history=TURNS)
    session.compact(keep_turns=1)
    assert "parcel" in told(session)
    ledger.erase(aggregate=(Case, "c"))
    assert "parcel" not in told(session)


def test_text_from_a_view_must_name_its_sources():
    class Empty(Projection):
        name = "empty"

        def apply(self, connection, events):
            pass

    view = Empty()
    ledger = carrying(lambda session: session.query(view, lambda _: "row"), projections=[view])
    with pytest.raises(InvalidArgument, match="erasure could not follow"):
        ledger.create(history=TURNS).compact(keep_turns=1)


def test_a_carry_cannot_write():
    ledger = carrying(lambda session: session.execute(Notes, lambda _: [Noted("again")]))
    with pytest.raises(InvalidArgument, match="cannot write"):
        ledger.create(history=TURNS).compact(keep_turns=1)
    assert not ledger.events(type="features.noted")


@pytest.mark.parametrize("caption", [lambda _, event: {}[event.data.text], lambda *_: 7])
def test_a_broken_caption_gives_way_to_the_fields_and_logs_no_content(caption, caplog):
    ledger = carrying(the_case, caption=caption)
    ledger.aggregate(Case, "c").execute(lambda _: [Noted("parcel")])
    assert ledger.caption(ledger.events()[0]) == 'text: "parcel"'
    assert "Carrying.caption" in caplog.text and "parcel" not in caplog.text


@pytest.mark.parametrize("member", [{"kept_labels": "case"}, {"events": Noted}])
def test_a_forgotten_comma_is_refused(member):
    with pytest.raises(InvalidArgument, match="a list or a tuple"):
        carrying(the_case, **member)
