"""Any sequence of commands keeps the promises."""

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from support.conversation import (
    assistant,
    calls,
    context,
    result,
    system,
    turns,
    user,
    valid_renderings,
)
from turnledger import (
    CallConflict,
    InvalidArgument,
    InvalidMessage,
    KeyReused,
    Ledger,
    Message,
    SessionArchived,
    SessionHeld,
    Text,
    Usage,
)

words = st.sampled_from(["refund", "order 17", "退款", "a/b.py", "", " ", "nul\0"])
call_ids = st.sampled_from(["a", "b", "odd id!"])
picks = st.integers(0, 1000)


def thinking(text, id):
    content = [{"type": "thinking", "thinking": text, "signature": "sig"}]
    content += [{"type": "tool_use", "id": id, "name": "f", "input": {}}] if id else []
    return Message.parse("anthropic", {"role": "assistant", "content": content})[0]


def reasoning(text, id):
    items = [
        {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "x"},
        {"type": "function_call", "call_id": id, "name": "f", "arguments": text},
    ]
    return Message.parse("openai-responses", items)[0]


messages = st.one_of(
    st.builds(user, words),
    st.builds(assistant, words, usage=st.just(Usage(3, 1))),
    st.builds(system, words),
    st.builds(context, words),
    st.builds(calls, call_ids),
    st.builds(calls, call_ids, call_ids),
    st.builds(thinking, words, st.none() | call_ids),
    st.builds(reasoning, words, call_ids),
    st.builds(result, call_ids, words),
    st.just(Message("summary", (Text("foreign"),))),
)


def observe(session):
    names = "status interrupted open_calls unknown_calls pinned injected"
    names += " title labels user parent version"
    seen = {name: getattr(session, name) for name in names.split()}
    rendered = None if session.open_calls else valid_renderings(session)
    return {**seen, "context": session.context(), "rendered": rendered}


class Sessions(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.url = f"sqlite:///{self.folder}/ledger.db"
        self.ledger = Ledger(self.url)
        self.live_at = {}
        self.histories = {}

    @initialize()
    def create(self):
        self.session = self.ledger.create("s0", user="alice", labels={"a": "0"})
        self.session.append(system("rules"), *turns(2))

    def attempt(self, command, *arguments, **options):
        """A refused command must leave no trace."""
        version = self.session.version
        try:
            command(*arguments, **options)
        except (InvalidArgument, SessionHeld, SessionArchived, CallConflict, KeyReused):
            assert self.ledger.session(self.session.id).version == version

    def some_call(self, pick):
        ids = [call.id for call in self.session.open_calls] or ["a", "b"]
        return ids[pick % len(ids)]

    def some_message(self, pick):
        live = self.session.context()
        return live[pick % len(live)].version if live else 1

    @rule(batch=st.lists(messages, min_size=1, max_size=2), key=st.none() | st.sampled_from("kl"))
    def append(self, batch, key):
        self.attempt(self.session.append, *batch, key=key)

    @rule(text=words, id=call_ids, length=st.integers(2, 4))
    def take_a_turn(self, text, id, length):
        turn = [user(text), thinking(text, id), result(id), assistant(text)]
        self.attempt(self.session.append, *turn[:length])

    @rule(batch=st.lists(messages, min_size=1, max_size=5))
    def adopt(self, batch):
        self.attempt(self.session.adopt, batch)

    @rule(text=words)
    def inject(self, text):
        self.attempt(self.session.inject, text)

    @rule(pick=picks, step=st.sampled_from(["start", "renew", "ask", "approve", "deny"]))
    def advance_a_call(self, pick, step):
        session = self.session
        command, options = {
            "start": (session.start_call, {"lease": 0, "again": True}),
            "renew": (session.renew_lease, {}),
            "ask": (session.request_approval, {}),
            "approve": (session.decide, {"approved": True}),
            "deny": (session.decide, {"approved": False}),
        }[step]
        self.attempt(command, self.some_call(pick), **options)

    @rule(pick=picks, text=st.none() | words)
    def resolve(self, pick, text):
        self.attempt(self.session.resolve, self.some_call(pick), result=text)

    @rule()
    def restart(self):
        with suppress(SessionHeld, SessionArchived):
            self.ledger.resume(self.session.id, unanswered="unknown")
        self.session = self.ledger.session(self.session.id)

    @rule(keep_turns=st.integers(0, 2))
    def compact(self, keep_turns):
        pinned, open_calls = self.session.pinned, self.session.open_calls
        self.attempt(self.session.compact, keep_turns=keep_turns)
        assert (self.session.pinned, self.session.open_calls) == (pinned, open_calls)

    @rule(start=picks, length=st.integers(0, 3), new=st.lists(messages, max_size=2))
    def rewrite(self, start, length, new):
        live = self.session.context()
        start %= len(live) + 1
        self.attempt(self.session.rewrite, [*live[:start], *new, *live[start + length :]])

    @rule(chosen=st.lists(picks, min_size=1, max_size=6) | st.just([-1]))
    def retract(self, chosen):
        self.attempt(self.session.retract, [self.some_message(pick) for pick in chosen])

    @rule(pick=picks, on=st.booleans())
    def pin(self, pick, on):
        self.attempt(self.session.pin if on else self.session.unpin, self.some_message(pick))

    @rule(title=words, name=st.sampled_from("ab"), value=st.none() | words)
    def describe(self, title, name, value):
        self.attempt(self.session.retitle, title)
        self.remember()
        labels, remove = ({}, [name]) if value is None else ({name: value}, [])
        self.attempt(self.session.label, labels, remove=remove)

    @rule(pick=picks, archive_first=st.booleans())
    def fork(self, pick, archive_first):
        if archive_first:
            self.attempt(self.session.archive)
            self.remember()
        version = self.session.version - pick % self.session.version
        with suppress(InvalidMessage):
            base = self.ledger.replay(self.session.id, version=version)
            self.session = self.session.fork(f"s{len(self.histories)}", version=version)
            assert self.session.context() == base.context()
        if self.session.status == "archived":
            self.session = self.session.fork(f"s{len(self.histories)}")

    @rule()
    def move_the_views_on(self):
        self.answers(self.ledger)

    @invariant()
    def remember(self):
        session = self.session
        seen = self.live_at[session.id, session.version] = observe(session)
        assert observe(self.ledger.session(session.id)) == seen
        history, earlier = session.history(), self.histories.get(session.id, [])
        assert history[: len(earlier)] == earlier
        assert all(message in history for message in session.context())
        self.histories[session.id] = history

    def answers(self, ledger):
        sessions = ledger.sessions(limit=None)
        searches = [ledger.search(query, limit=500) for query in ("refund order", "退款", "b.py")]
        return sessions, [ledger.transcript(info.id) for info in sessions], searches

    def teardown(self):
        try:
            self.check_replays()
            self.check_views()
            assert self.ledger.verify().ok
        finally:
            self.ledger.close()
            shutil.rmtree(self.folder)

    def check_replays(self):
        for (id, version), seen in self.live_at.items():
            assert observe(self.ledger.replay(id, version=version)) == seen

    def check_views(self):
        incremental = sessions, transcripts, _ = self.answers(self.ledger)
        for info, entries in zip(sessions, transcripts, strict=True):
            session = self.ledger.session(info.id)
            assert (info.status, info.labels) == (session.status, session.labels)
            assert [entry.message for entry in entries if entry.message] == session.history()
            assert info.messages == len(session.history())
            replaced = {entry.version for entry in entries if entry.replaced_by}
            assert replaced.isdisjoint(message.version for message in session.context())
        self.ledger.rebuild()
        assert self.answers(self.ledger) == incremental
        self.ledger.close()
        for file in self.folder.iterdir():
            if file.name != "ledger.db":
                file.unlink()
        self.ledger = Ledger(self.url)
        assert self.answers(self.ledger) == incremental


TestSessions = Sessions.TestCase
TestSessions.settings = settings(
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],  # Shrinking a failure here takes many minutes.
    max_examples=40 if os.environ.get("TURNLEDGER_TEST_FAULTS") == "full" else 6,
    stateful_step_count=40,
    suppress_health_check=list(HealthCheck),
)
