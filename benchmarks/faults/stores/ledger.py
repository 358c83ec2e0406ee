"""Turnledger through its own API. It has no runner, so the loop is the one in its manual."""

from collections.abc import Callable

from turnledger import Ledger, Message, ToolCall

from ..store import REQUEST, SESSION, Fault, Store, Tool, is_from_user


class LedgerStore(Store):
    title = "Turnledger"
    promises = frozenset(Fault)

    def open(self) -> None:
        self.ledger = self.cleanup.enter_context(Ledger(f"sqlite:///{self.path}"))

    def read(self) -> list[str]:
        return [message.text for message in self.ledger.resume(SESSION).context()]

    def append(self, number: int, text: str) -> None:
        message = Message.user(text) if is_from_user(number) else Message.assistant(text)
        self.ledger.session(SESSION, create=True).append(message, key=f"message-{number}")

    def reply(self, compose: Callable[[], str]) -> None:
        session = self.ledger.resume(SESSION)
        session.append(Message.assistant(compose()))

    def run_agent(self, refund: Tool) -> None:
        session = self.ledger.create(SESSION)
        session.append(Message.user(REQUEST))
        session.append(Message.assistant(tool_calls=[ToolCall("c1", "refund", "{}")]))
        session.start_call("c1")
        session.append(Message.tool_result("c1", refund()))

    def recorded_calls(self) -> list[str]:
        return open_calls(self.ledger)

    def resume_agent(self, refund: Tool) -> None:
        self.ledger.resume(SESSION).append(Message.assistant("Done."))

    def compact(self, summary: str) -> None:
        self.ledger.resume(SESSION).compact(lambda request: summary, keep_turns=1)

    def past_views(self) -> list[list[str]]:
        return replays(self.ledger)

    def erase(self) -> None:
        fill_views(self.ledger)
        self.ledger.erase(session_id=SESSION)


def open_calls(ledger: Ledger) -> list[str]:
    return [call.name for call in ledger.session(SESSION).open_calls]


def replays(ledger: Ledger) -> list[list[str]]:
    return [
        [message.text for message in ledger.replay(SESSION, version=version).context()]
        for version in range(1, ledger.session(SESSION).version + 1)
    ]


def fill_views(ledger: Ledger) -> None:
    """Views are built on demand, and an erasure with none to clean would have it too easy."""
    ledger.sessions()
    ledger.transcript(SESSION)
    ledger.search("password")
