"""Stock eventsourcing, with a plain session aggregate and the same loop as Turnledger's."""

from base64 import b64encode
from collections.abc import Callable
from uuid import NAMESPACE_URL, UUID, uuid5

from eventsourcing.application import Application
from eventsourcing.domain import Aggregate, event

from ..store import REQUEST, SESSION, Fault, Store, Tool

ENCRYPTION = {
    "CIPHER_TOPIC": "eventsourcing.cipher:AESCipher",
    "CIPHER_KEY": b64encode(bytes(32)).decode(),
}


class Conversation(Aggregate):
    def __init__(self) -> None:
        self.messages: list[str] = []
        self.calls: list[str] = []

    @staticmethod
    def create_id() -> UUID:
        return uuid5(NAMESPACE_URL, SESSION)

    @event("Appended")
    def append(self, text: str) -> None:
        self.messages.append(text)

    @event("CallStarted")
    def start_call(self, name: str) -> None:
        self.calls.append(name)

    @event("Compacted")
    def compact(self, summary: str) -> None:
        self.messages = [summary]


class EventsourcingStore(Store):
    title = "eventsourcing"
    promises = frozenset({Fault.TWO_WRITERS, Fault.COMPACTION})
    can_encrypt = True

    def open(self) -> None:
        settings = {"PERSISTENCE_MODULE": "eventsourcing.sqlite", "SQLITE_DBNAME": str(self.path)}
        self.application = Application[UUID](settings | ENCRYPTION if self.encrypted else settings)
        self.cleanup.callback(self.application.close)

    def read(self) -> list[str]:
        return self._load().messages

    def append(self, number: int, text: str) -> None:
        # Writing from the version that the sender saw lets the optimistic lock catch a retry.
        conversation = self._load(version=number + 1) if number else Conversation()
        conversation.append(text)
        self.application.save(conversation)

    def reply(self, compose: Callable[[], str]) -> None:
        conversation = self._load()
        conversation.append(compose())
        self.application.save(conversation)

    def run_agent(self, refund: Tool) -> None:
        conversation = Conversation()
        conversation.append(REQUEST)
        conversation.start_call("refund")
        self.application.save(conversation)
        conversation.append(refund())
        self.application.save(conversation)

    def recorded_calls(self) -> list[str]:
        return self._load().calls

    def resume_agent(self, refund: Tool) -> None:
        self.reply(lambda: "Done.")

    def compact(self, summary: str) -> None:
        conversation = self._load()
        conversation.compact(summary)
        self.application.save(conversation)

    def past_views(self) -> list[list[str]]:
        return [self._load(version).messages for version in range(1, self._load().version + 1)]

    def _load(self, version: int | None = None) -> Conversation:
        return self.application.repository.get(Conversation.create_id(), version=version)
