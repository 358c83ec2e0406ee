"""What reading a transcript gives: conversations, or the line at which it had to stop."""

import msgspec

from turnledger_domain.messages import Message


class Conversation(msgspec.Struct, frozen=True):
    """One conversation of a file, in the format `openai-chat`, `anthropic` or `events`.

    Each message has passed `admit`, and each warning starts with its line number.
    """

    format: str
    messages: list[Message]
    warnings: list[str] = []


class BadLine(Exception):
    """Becomes an `InvalidTranscript` once the file's name is added."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(at_line(line, cause))


def at_line(line: int, text: str) -> str:
    return f"line {line}: {text}"
