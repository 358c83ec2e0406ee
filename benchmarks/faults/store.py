"""What a scenario may ask of a store. A store acts and reads; only a scenario judges."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from enum import StrEnum
from pathlib import Path
from typing import ClassVar, Self

SESSION = "chat-42"
DATABASE = "store.db"
REQUEST = "Refund order 17"

Tool = Callable[[], str]


class Fault(StrEnum):
    KILL = "Kill during a tool"
    TWO_WRITERS = "Two writers"
    RETRY = "Retried append"
    CHANGED_BYTE = "Changed byte"
    DELETED_ROW = "Deleted row"
    COMPACTION = "View before a compaction"
    ERASURE = "Erased text"


class NotOffered(Exception):
    """The store has no operation for this."""


class Store(ABC):
    """One conversation in a SQLite file, through connections of its own."""

    title: ClassVar[str]
    promises: ClassVar[frozenset[Fault]] = frozenset()
    can_encrypt: ClassVar[bool] = False

    def __init__(self, folder: Path, *, encrypted: bool = False) -> None:
        self.path = folder / DATABASE
        self.encrypted = encrypted
        self.cleanup = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as on_failure:
            on_failure.push(self.cleanup)
            self.open()
            on_failure.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self.cleanup.close()

    @abstractmethod
    def open(self) -> None:
        """Connects, and leaves on `cleanup` whatever must be closed."""

    @abstractmethod
    def read(self) -> list[str]:
        """The text of each message that a model would be sent next."""

    @abstractmethod
    def append(self, number: int, text: str) -> None:
        """Stores message `number`, from 0, using that number as it can to recognise a retry."""

    @abstractmethod
    def reply(self, compose: Callable[[], str]) -> None:
        """Reads the conversation, then calls `compose`, then stores what it returns."""

    @abstractmethod
    def run_agent(self, refund: Tool) -> None:
        """Starts a turn in which the model calls `refund`."""

    @abstractmethod
    def recorded_calls(self) -> list[str]:
        """The names of the tool calls that the store knows of."""

    @abstractmethod
    def resume_agent(self, refund: Tool) -> None:
        """Carries on after a crash, with a model that asks for no tool."""

    @abstractmethod
    def compact(self, summary: str) -> None:
        """Replaces older messages with the summary."""

    def past_views(self) -> list[list[str]]:
        """What `read` gave at each earlier moment that the store can return to."""
        return []

    def erase(self) -> None:
        """Deletes the whole conversation."""
        raise NotOffered


def is_from_user(number: int) -> bool:
    return number % 2 == 0
