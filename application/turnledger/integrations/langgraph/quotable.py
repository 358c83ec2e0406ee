"""Finds the messages that a value in a graph's state may have been copied from."""

from collections import defaultdict

from turnledger import Message
from turnledger.integrations.langgraph.content import joined_text


class Quotable:
    """Versions by whole text, and each call's version and index by its id, which may repeat."""

    def __init__(self) -> None:
        self.by_text = defaultdict[str, list[int]](list)
        self.by_call = defaultdict[str, list[tuple[int, int]]](list)

    def add(self, version: int, message: Message) -> None:
        for text in {message.text, joined_text(message)}:
            self.by_text[text].append(version)
        for index, call in enumerate(message.tool_calls):
            self.by_call[call.id].append((version, index))
