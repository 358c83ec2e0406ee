"""What must hold behind every framework, as cases for any adapter."""

import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

import pytest

from turnledger import (
    CallUnrecorded,
    Erased,
    Ledger,
    LedgerError,
    SessionBusy,
    SessionErased,
    SessionHeld,
    ToolCall,
    TurnAnswered,
    Usage,
)
from turnledger.testing.workers import Report, Worker

SECRET = "ZQSECRET"


def _nothing() -> None:
    pass


@dataclass
class Scene:
    """One run's script. The adapter's model calls `reply`, and its one tool calls `refund`.

    Run it on session `id` of `ledger`, for `user`, and give the adapter the `options`: `wait`,
    `lease` and `unanswered`. With `needs_approval`, the framework must pause before the tool.
    `key` is the request's, for retries.
    """

    ledger: Ledger
    folder: Path
    replies: list[str | ToolCall]
    needs_approval: bool = False
    options: dict[str, Any] = field(default_factory=dict)
    in_model: Callable[[], object] = _nothing
    in_tool: Callable[[], object] = _nothing
    sent: list[str] = field(default_factory=list)
    key: str | None = None

    id: ClassVar[str] = "chat"
    user: ClassVar[str] = "alice"
    usage: ClassVar[Usage] = Usage(11, 7)
    """What the model reports for each reply."""

    def reply(self, sent: object) -> str | ToolCall:
        """`sent` is the model's whole input, in any form whose `repr` shows the text."""
        self.sent.append(repr(sent))
        self.in_model()
        return self.replies.pop(0)

    def refund(self, order: int) -> str:
        with (self.folder / "bank").open("a") as bank:
            print(order, file=bank)
        self.in_tool()
        return "Paid by the tool."


@dataclass
class Order:
    """A type of the host's own."""

    number: int


class AdapterConformance:
    """Subclass it under a name that pytest collects, and say how to run the framework.

    Use its real runner, with a scripted model. The methods are synchronous, and may be called in
    any thread or process. `lacks` maps what the framework does not have to the reason, with which
    those cases are skipped: `bare`, `clearing`, `encryption`, `keys` or `state`.
    """

    lacks: ClassVar[Mapping[str, str]] = {}

    def run(self, scene: Scene, prompt: str) -> object:
        """One run, set up by the adapter's one step. Return whatever `resume` needs."""
        raise NotImplementedError

    def resume(self, scene: Scene, paused: object) -> object:
        """Go on with no new input and no decision. After a crash, `paused` is None."""
        raise NotImplementedError

    def approve(self, scene: Scene, paused: object) -> object:
        """Approve the paused call in the framework's own way, and go on."""
        raise NotImplementedError

    def run_bare(self, scene: Scene, prompt: str) -> object:
        """One run with the store alone, as if it were the framework's own."""
        raise NotImplementedError

    def run_encrypted(self, scene: Scene, prompt: str) -> object:
        """One run with the framework's own encryption of items."""
        raise NotImplementedError

    def clear(self, scene: Scene) -> None:
        """Empty the chat in the framework's own way."""
        raise NotImplementedError

    def stored_and_loaded(self, scene: Scene, value: object, *, stock: bool) -> object:
        """Keep a value in a run's state, and read it back from the `stock` store or the ledger."""
        raise NotImplementedError

    @pytest.fixture
    def stage(self, tmp_path: Path) -> Iterator["_Stage"]:
        stage = _Stage(tmp_path)
        yield stage
        stage.close()

    def test_a_run_is_one_turn_with_its_model_calls_and_their_usage(self, stage: "_Stage") -> None:
        self.run(stage.scene(_refund(), "Done."), "Refund order 17")
        session = stage.ledger.session(Scene.id)
        assert stage.said() == ["Refund order 17", "Paid by the tool.", "Done."]
        assert (session.status, session.user, session.unknown_calls) == ("active", Scene.user, [])
        calls = stage.ledger.calls(Scene.id)
        assert [(call.outcome, call.usage) for call in calls] == [("replied", Scene.usage)] * 2
        assert "Paid by the tool." in repr(stage.ledger.request(Scene.id, 2))

    def test_each_model_call_and_tool_call_is_counted_once(self, stage: "_Stage") -> None:
        self.run(stage.scene(_refund(), "Done."), "Refund order 17")
        paused = self.run(stage.scene(_refund("c2"), needs_approval=True), "And again")
        assert [call.state for call in stage.ledger.tool_calls()] == ["waiting", "succeeded"]
        self.approve(stage.scene("Done.", needs_approval=True), paused)
        assert [call.state for call in stage.ledger.tool_calls()] == ["succeeded"] * 2
        self._failed(stage)
        (row,) = stage.ledger.usage(by="user")
        assert (row.user, row.calls, row.total) == (Scene.user, 5, 4 * Scene.usage.total)
        assert stage.ledger.info(Scene.id).tokens == row.total

    def test_what_the_host_encrypts_is_counted_once(self, stage: "_Stage") -> None:
        self._needs("encryption")
        self.run_encrypted(stage.scene(_refund(), "Done."), "Refund order 17")
        (row,) = stage.ledger.usage(by=())
        assert (row.calls, row.total) == (2, 2 * Scene.usage.total)
        assert [(c.name, c.state) for c in stage.ledger.tool_calls()] == [("refund", "succeeded")]

    def test_a_tool_is_on_disk_as_started_before_it_runs(self, stage: "_Stage") -> None:
        self._killed_in_the_tool(stage)
        calls = stage.ledger.session(Scene.id).open_calls
        assert [(call.name, call.state) for call in calls] == [("refund", "started")]

    @pytest.mark.parametrize("how", ["new input", "resumed"])
    def test_a_held_session_stops_a_run_before_any_model_or_tool(
        self, stage: "_Stage", how: str
    ) -> None:
        self._killed_in_the_tool(stage)
        scene = stage.scene(_refund("c2"), "Done.", wait=60)
        with pytest.raises(SessionHeld):
            self._go_on(scene, how)
        assert (scene.sent, stage.refunds()) == ([], 1)
        assert stage.ledger.session(Scene.id).status == "held"

    @pytest.mark.parametrize("how", ["new input", "resumed"])
    def test_a_run_may_go_on_with_the_outcome_unknown(self, stage: "_Stage", how: str) -> None:
        self._killed_in_the_tool(stage)
        self._go_on(scene := stage.scene("Let me check.", wait=60, unanswered="unknown"), how)
        assert "may or may not have run" in scene.sent[0] and stage.refunds() == 1
        assert [call.id for call in stage.ledger.session(Scene.id).unknown_calls] == ["c1"]

    @pytest.mark.parametrize("how", ["new input", "resumed"])
    def test_a_resolved_call_gives_its_result_and_is_not_run(
        self, stage: "_Stage", how: str
    ) -> None:
        self._killed_in_the_tool(stage)
        stage.ledger.session(Scene.id).resolve("c1", result="Paid, says the bank.")
        self._go_on(scene := stage.scene("Done.", wait=60), how)
        assert scene.sent[0].count("Paid, says the bank.") == 1 and stage.refunds() == 1
        assert stage.said().count("Paid, says the bank.") == 1
        assert stage.ledger.session(Scene.id).status == "active"

    @pytest.mark.parametrize("host", ["resumes", "approves"])
    def test_a_denied_call_is_not_run(self, stage: "_Stage", host: str) -> None:
        paused = self._paused(stage)
        stage.ledger.session(Scene.id).decide("c1", approved=False, reason="It is fraud.")
        scene = stage.scene("I may not.", needs_approval=True)
        (self.resume if host == "resumes" else self.approve)(scene, paused)
        assert "It is fraud." in scene.sent[0] and stage.refunds() == 0
        session = stage.ledger.session(Scene.id)
        assert [m.result.outcome for m in session.context() if m.result] == ["denied"]
        assert session.status == "active"

    @pytest.mark.parametrize("where", ["ledger", "framework"])
    def test_an_approved_call_runs_once(self, stage: "_Stage", where: str) -> None:
        paused = self._paused(stage)
        if where == "ledger":
            stage.ledger.session(Scene.id).decide("c1", approved=True)
        scene = stage.scene("Done.", needs_approval=True)
        (self.resume if where == "ledger" else self.approve)(scene, paused)
        assert stage.said() == ["Refund order 17", "Paid by the tool.", "Done."]
        assert stage.refunds() == 1

    def test_a_pause_that_is_resumed_twice_runs_its_tool_once(self, stage: "_Stage") -> None:
        paused = self._paused(stage)
        self.approve(stage.scene("Done.", needs_approval=True), paused)
        _refused_or_not(lambda: self.approve(stage.scene("Done.", needs_approval=True), paused))
        assert stage.refunds() == 1

    def test_new_input_does_not_pass_a_call_that_waits(self, stage: "_Stage") -> None:
        self._paused(stage)
        with pytest.raises(SessionHeld):
            self.run(scene := stage.scene("Hello.", needs_approval=True), "Are you there?")
        assert (scene.sent, stage.ledger.session(Scene.id).status) == ([], "waiting")

    @pytest.mark.parametrize("during", ["in_model", "in_tool"])
    def test_of_two_runs_that_overlap_one_is_refused(self, stage: "_Stage", during: str) -> None:
        first, second = stage.scene(_refund(), "Answer to A"), stage.scene("Answer to B")
        errors: list[BaseException | None] = []

        def meanwhile() -> None:
            with ThreadPoolExecutor(1) as thread:
                errors.append(thread.submit(self.run, second, "B").exception())

        setattr(first, during, meanwhile)
        self.run(first, "A")
        assert {type(error) for error in errors} == {SessionBusy} and second.sent == []
        self.run(second, "B")
        assert stage.said() == ["A", "Paid by the tool.", "Answer to A", "B", "Answer to B"]

    def test_a_run_that_fails_frees_the_session(self, stage: "_Stage") -> None:
        self._failed(stage)
        self.run(stage.scene("Hello."), "Are you there?")
        assert stage.said()[-2:] == ["Are you there?", "Hello."]
        assert [call.outcome for call in stage.ledger.calls(Scene.id)] == ["failed", "replied"]

    def test_a_request_that_comes_again_is_not_run_again(self, stage: "_Stage") -> None:
        self._needs("keys")
        self.run(stage.scene(_refund(), "Done.", key="a"), "Refund order 17")
        self.run(stage.scene("Goodbye.", key="b"), "Thanks")
        with pytest.raises(TurnAnswered) as answered:
            self.run(again := stage.scene(_refund("c2"), "Done.", key="a"), "Refund order 17")
        assert [reply.text for reply in answered.value.replies] == ["", "Done."]
        assert (again.sent, stage.refunds(), len(stage.said())) == ([], 1, 5)

    @pytest.mark.parametrize("after", ["no tool", "a tool"])
    def test_a_retry_of_a_failed_request_repeats_none_of_it(
        self, stage: "_Stage", after: str
    ) -> None:
        self._needs("keys")
        calls = [_refund()] if after == "a tool" else []
        with pytest.raises(IndexError):  # The script has no more replies.
            self.run(stage.scene(*calls, key="a"), "Refund order 17")
        self.run(again := stage.scene("Done.", key="a"), "Refund order 17")
        assert again.sent[0].count("Refund order 17") == 1 and stage.refunds() == len(calls)
        assert stage.said() == ["Refund order 17", *["Paid by the tool."] * len(calls), "Done."]
        with pytest.raises(TurnAnswered):
            self.run(stage.scene("Done.", key="a"), "Refund order 17")

    def test_a_retry_of_a_killed_request_is_held_and_then_goes_on(self, stage: "_Stage") -> None:
        self._needs("keys")
        self._killed_in_the_tool(stage, key="a")
        with pytest.raises(SessionHeld):
            self.run(stage.scene("Done.", key="a", wait=60), "Refund order 17")
        stage.ledger.session(Scene.id).resolve("c1", result="Paid, says the bank.")
        self.run(stage.scene("Done.", key="a"), "Refund order 17")
        assert stage.said() == ["Refund order 17", "Paid, says the bank.", "Done."]
        assert stage.refunds() == 1

    def test_erasing_the_user_reaches_a_first_run_that_failed(self, stage: "_Stage") -> None:
        self._failed(stage)
        stage.ledger.erase(user=Scene.user)
        assert not stage.has_on_disk(SECRET)

    @pytest.mark.parametrize("during", ["in_model", "in_tool"])
    def test_a_session_that_is_erased_during_a_run_stays_erased(
        self, stage: "_Stage", during: str
    ) -> None:
        self.run(stage.scene("Noted."), f"My card is {SECRET}")
        scene = stage.scene(_refund(), f"Your card is {SECRET}")
        setattr(scene, during, lambda: stage.ledger.erase(user=Scene.user))
        with pytest.raises(SessionErased):
            self.run(scene, "Forget me")
        assert not stage.ledger.exists(Scene.id) and not stage.has_on_disk(SECRET)

    @pytest.mark.parametrize("during", ["in_model", "in_tool"])
    def test_a_message_that_is_erased_during_a_run_stays_erased(
        self, stage: "_Stage", during: str
    ) -> None:
        self.run(stage.scene("Noted."), f"My card is {SECRET}")
        card = stage.ledger.session(Scene.id).context()[0].version
        scene = stage.scene(_refund(), f"Your card is {SECRET}")
        setattr(scene, during, lambda: stage.ledger.erase(session_id=Scene.id, versions=[card]))
        with pytest.raises(Erased):
            self.run(scene, "Forget my card")
        self.run(later := stage.scene("Hello."), "Are you there?")
        assert SECRET not in later.sent[0] and not stage.has_on_disk(SECRET)
        assert stage.said().count("Paid by the tool.") == stage.refunds()

    def test_a_cleared_chat_reaches_nothing_later(self, stage: "_Stage") -> None:
        self._needs("clearing")
        self.run(stage.scene("Noted."), f"My card is {SECRET}")
        self.clear(stage.scene())
        self.run(later := stage.scene("Hello."), "Are you there?")
        ledger = stage.ledger
        shown = [later.sent, ledger.sessions(), ledger.briefing(user=Scene.user)]
        assert SECRET not in repr(shown) and not ledger.search(SECRET)
        assert SECRET in repr(ledger.session(Scene.id).history())

    def test_the_hosts_types_come_back_as_from_the_stock_store(self, stage: "_Stage") -> None:
        self._needs("state")
        expected = self.stored_and_loaded(stage.scene("Noted."), Order(17), stock=True)
        got = _refused_or_not(
            lambda: self.stored_and_loaded(stage.scene("Noted."), Order(17), stock=False)
        )
        assert isinstance(got, LedgerError) or (type(got), got) == (type(expected), expected)

    def test_what_the_host_encrypts_has_no_plain_copy(self, stage: "_Stage") -> None:
        self._needs("encryption")
        call = ToolCall("c1", "refund", '{"order": 4111222233334444}')
        scene = stage.scene(call, f"Your card is {SECRET}")
        _refused_or_not(lambda: self.run_encrypted(scene, f"My card is {SECRET}"))
        assert not any(map(stage.has_on_disk, (SECRET, "4111222233334444", "Paid by the tool.")))

    def test_a_bare_store_does_not_pass_for_protected(self, stage: "_Stage") -> None:
        self._needs("bare")
        scene, open_calls = stage.scene(_refund(), "Done."), list[object]()
        scene.in_tool = lambda: open_calls.extend(
            stage.ledger.session(Scene.id).open_calls if stage.ledger.exists(Scene.id) else ()
        )
        error = _refused_or_not(lambda: self.run_bare(scene, "Refund order 17"))
        assert open_calls or isinstance(error, CallUnrecorded)
        assert stage.said().count("Paid by the tool.") == stage.refunds()

    def _needs(self, what: Literal["bare", "clearing", "encryption", "keys", "state"]) -> None:
        if what in self.lacks:
            pytest.skip(self.lacks[what])

    def _go_on(self, scene: Scene, how: str) -> object:
        return self.run(scene, "Did it work?") if how == "new input" else self.resume(scene, None)

    def _paused(self, stage: "_Stage") -> object:
        paused = self.run(stage.scene(_refund(), needs_approval=True), "Refund order 17")
        assert (stage.ledger.session(Scene.id).status, stage.refunds()) == ("waiting", 0)
        return paused

    def _failed(self, stage: "_Stage") -> None:
        def fail() -> None:
            raise ConnectionError("The provider is down.")

        (scene := stage.scene()).in_model = fail
        with pytest.raises(ConnectionError):
            self.run(scene, f"My card is {SECRET}")

    def _killed_in_the_tool(self, stage: "_Stage", key: str | None = None) -> None:
        with Worker(self._die_in_the_tool, stage.folder, key) as worker:
            assert list(worker.reports()) == []
        assert stage.refunds() == 1

    def _die_in_the_tool(self, report: Report, folder: Path, key: str | None) -> None:
        scene = _Stage(folder).scene(_refund(), lease=0.3, key=key)
        scene.in_tool = lambda: os._exit(1)  # As sudden as SIGKILL, which Windows lacks.
        self.run(scene, "Refund order 17")


class _Stage:
    """Each scene has a ledger of its own on one SQLite file, as each worker would."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._ledgers = folder, list[Ledger]()

    @property
    def ledger(self) -> Ledger:
        return self._ledgers[0] if self._ledgers else self._open()

    def scene(
        self,
        *replies: str | ToolCall,
        needs_approval: bool = False,
        key: str | None = None,
        **options: Any,
    ) -> Scene:
        return Scene(self._open(), self.folder, list(replies), needs_approval, options, key=key)

    def said(self) -> list[str]:
        return [m.text for m in self.ledger.session(Scene.id).context() if m.text]

    def refunds(self) -> int:
        bank = self.folder / "bank"
        return len(bank.read_text().split()) if bank.exists() else 0

    def has_on_disk(self, text: str) -> bool:
        # Closing a file drops all of a process's locks on it, so another process reads them.
        with Worker(_look_for, text, self.folder) as worker:
            return bool(worker.next_report())

    def close(self) -> None:
        for ledger in self._ledgers:
            ledger.close()

    def _open(self) -> Ledger:
        self._ledgers.append(Ledger(f"sqlite:///{self.folder / 'ledger.db'}"))
        return self._ledgers[-1]


def _look_for(report: Report, text: str, folder: Path) -> None:
    report(any(text.encode() in file.read_bytes() for file in folder.glob("ledger*")))


def _refund(id: str = "c1") -> ToolCall:
    return ToolCall(id, "refund", '{"order": 17}')


def _refused_or_not(attempt: Callable[[], object]) -> object:
    try:
        return attempt()
    except LedgerError as error:
        return error
