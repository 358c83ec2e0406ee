"""The agent's loop: call the model through the guard, run the tools that it asks for, repeat."""

from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

from turnledger import (
    Compaction,
    ContextGuard,
    ContextSize,
    Ledger,
    Message,
    SessionHandle,
    SessionHeld,
)
from turnledger.cli.chat.provider import Endpoint, NoReply
from turnledger.cli.chat.terminal import Terminal
from turnledger.cli.chat.tools import TOOLS, Fetch, Memory, answer
from turnledger.text.escape import counted, one_line

# The guard clips an exchange's results to a quarter of the room. Half of that allows for a
# tokenizer that counts higher than the estimate.
_RESULTS_SHARE = 8
_SMALLEST_RESULT, _LARGEST_RESULT = 100, 4000
_LARGEST_SUMMARY = 4000
_LEASE = 6  # A person who resumes a chat that was killed waits this long at most.


@dataclass(frozen=True)
class Settings:
    model: str
    window: int
    max_tokens: int
    system: str
    tool_rounds: int


class Agent:
    def __init__(
        self,
        ledger: Ledger,
        session: SessionHandle,
        endpoint: Endpoint,
        settings: Settings,
        terminal: Terminal,
    ) -> None:
        self.session, self._ledger, self._terminal = session, ledger, terminal
        self._endpoint, self._dialect, self._settings = endpoint, endpoint.dialect, settings
        self._params = _params(endpoint, settings)
        self._guard = ContextGuard(
            settings.window,
            summarizer=self._dialect.summarizer(endpoint.client, model=settings.model),
            fetch_tool=Fetch.name if settings.tool_rounds else None,
            before_compaction=self._announce,
        )

    def resume(self) -> None:
        """Raises `SessionHeld`, having written nothing, if any open call is not this agent's."""
        if self.session.status == "running":
            self._terminal.tell("A turn is running, or was killed just now. Waiting for it to end.")
            with suppress(SessionHeld), self.session.turn(wait=_LEASE + 1, lease=_LEASE):
                pass
        self.reload()
        self._terminal.tell(f"Resumed session {self.session.id}.")

    def reload(self) -> None:
        """Start again from the log: a handle that was interrupted mid-command may be behind it."""
        session = self._ledger.session(self.session.id)
        are_ours = all(
            call.name in TOOLS and call.state != "waiting" for call in session.open_calls
        )
        if are_ours and session.status != "running":
            # These only read, so the model can safely ask again. It is not for us to rerun them.
            for call in session.open_calls:
                session.resolve(call)
                self._terminal.tell(f"{call.name} was interrupted. Its outcome is unknown.")
        self.session = self._ledger.resume(session.id)

    def take_turn(self, text: str | None) -> None:
        """With no text, finish the last turn."""
        said = [] if text is None else [Message.user(text)]
        with self.session.turn(*said, lease=_LEASE) as turn:
            if not turn.answered:
                self._reply()

    def _reply(self) -> None:
        """When its rounds are spent, the model must answer without tools."""
        rounds = self._settings.tool_rounds
        for _ in range(rounds):
            if not self._call_model():
                return
            self._run_tools()
        if self._call_model(**({"tool_choice": self._dialect.no_tool} if rounds else {})):
            for call in self.session.open_calls:
                self.session.resolve(call, result="Not run: no more tool calls.", is_error=True)
            raise NoReply(f"The model still asked for tools after {counted(rounds, 'round')}.")

    def compact(self) -> bool:
        """Summarise all but the last turn. False if there is nothing before it."""
        self.session.refresh()
        window = self.size().window
        summarizer: Any = self._dialect.summarizer(
            self._endpoint.client, model=self._settings.model, window=window * 9 // 10
        )
        budget = min(window // 10, _LARGEST_SUMMARY)
        with self._endpoint.explaining():
            return self.session.compact(summarizer, keep_turns=1, budget=budget) is not None

    def size(self) -> ContextSize:
        return self._guard.measure(self.session, **self._params)

    def _call_model(self, **more: Any) -> bool:
        """Stream one reply. True if it asks for tools."""
        send, cut_off = self._dialect.send(self._endpoint.client), False
        events = self._guard.stream(self.session, send, **self._params, **more)
        with closing(events), self._terminal.reply() as write:
            for event in self._endpoint.explained(events):
                if isinstance(text := self._dialect.text(event), str):
                    write(text)
                cut_off = cut_off or self._dialect.is_cut_off(event)
        if self.session.open_calls:
            return True
        if self.session.interrupted:
            hint = " Raise --max-tokens." if cut_off else ""
            raise NoReply(f"The model's reply was empty.{hint}")
        if cut_off:
            self._terminal.tell("The reply was cut off: see --max-tokens.")
        return False

    def _run_tools(self) -> None:
        session, calls, size = self.session, self.session.open_calls, self.size()
        share = (size.window - size.reserved) // _RESULTS_SHARE // len(calls)
        tokens = min(max(share, _SMALLEST_RESULT), _LARGEST_RESULT)
        for call in calls:
            self._terminal.tell(one_line(f"{call.name} {call.arguments}", 100))
            session.start_call(call)
            result, is_error = answer(call, Memory(self._ledger, session), tokens)
            session.resolve(call, result=result, is_error=is_error)

    def _announce(self, compaction: Compaction) -> None:
        self._terminal.tell(f"Compacting {counted(len(compaction.request.messages), 'message')}.")


def _params(endpoint: Endpoint, settings: Settings) -> dict[str, Any]:
    dialect = endpoint.dialect
    params = dialect.params(endpoint.client, settings.max_tokens)
    if settings.system:
        params["system"] = settings.system
    if settings.tool_rounds:
        params["tools"] = [
            dialect.tool(t.name, t.description, t.parameters()) for t in TOOLS.values()
        ]
    return {"format": dialect.format, "model": settings.model, **params}
