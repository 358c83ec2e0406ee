"""Takes each line as a message or a command, and decides what a failure ends."""

import re
from collections.abc import Callable
from functools import partial

from turnledger import (
    Conflict,
    ContextOverflow,
    EmptySummary,
    InvalidMessage,
    ReplyIncomplete,
    SessionHeld,
)
from turnledger.cli.chat.agent import Agent
from turnledger.cli.chat.endpoint import NoReply
from turnledger.cli.chat.terminal import Terminal
from turnledger.printable import one_line

_HELP = """\
/compact  Summarise all but the last turn. The history keeps everything.
/retry    Ask again for a reply that failed or was stopped.
/help     Show this.
/quit     Leave, as Ctrl-D does. The session can be resumed.
Ctrl-C stops a reply."""

# A line that merely starts with a path is a message.
_COMMAND = re.compile(r"/\w+|/(compact|retry|help|quit)\s.*", re.DOTALL)
_SURVIVABLE = (NoReply, ContextOverflow, ReplyIncomplete, Conflict, EmptySummary, InvalidMessage)


class Conversation:
    def __init__(self, agent: Agent, terminal: Terminal) -> None:
        self._agent, self._terminal = agent, terminal

    def run(self) -> int:
        """The exit status. Piped input stops at a failure, since its next line expects a reply."""
        is_piped, failure = not self._terminal.is_interactive, None
        if not is_piped:
            self._terminal.tell("Type /help for the commands.")
        if self._agent.session.interrupted:
            failure = self._attempt(self._retry)
            # A message that can never fit must not bar the way: a later one lets it be compacted.
            if is_piped and failure and not isinstance(failure, ContextOverflow):
                return _status(failure)
        while (line := self._terminal.read()) is not None and line.strip() != "/quit":
            if line.strip():
                failure = self._attempt(partial(self._take, line))
                if is_piped and failure:
                    break
        return _status(failure) if is_piped else 0

    def _take(self, line: str) -> None:
        match line.strip():
            case "/help":
                self._terminal.tell(_HELP)
            case "/compact":
                self._compact()
            case "/retry":
                self._retry()
            case command if _COMMAND.fullmatch(command):
                self._terminal.warn(f"{one_line(command, 40)} is not a command. Try /help.")
            case _:
                self._agent.hear(line)
                self._reply()

    def _reply(self) -> None:
        self._agent.reply()
        self._terminal.gauge(self._agent.size())

    def _retry(self) -> None:
        self._agent.reload()
        session = self._agent.session
        if not session.interrupted:
            self._terminal.tell("No message is waiting for a reply.")
            return
        asked = next((m.text for m in reversed(session.context()) if m.role == "user"), "")
        self._terminal.tell(f"Answering the interrupted turn: {one_line(asked, 60)}")
        self._reply()

    def _compact(self) -> None:
        before = self._agent.size().tokens
        self._terminal.tell("Compacting.")
        if self._agent.compact():
            size = self._agent.size()
            self._terminal.tell(f"Compacted {before:,} tokens to {size.tokens:,}.")
            self._terminal.gauge(size)
        else:
            self._terminal.tell("There is nothing to compact before the last turn.")

    def _attempt(self, step: Callable[[], None]) -> BaseException | None:
        """Give back the failure, if the session can go on after it."""
        try:
            step()
        except SessionHeld:
            raise
        except (KeyboardInterrupt, *_SURVIVABLE) as failure:
            self._agent.reload()
            self._terminal.warn(self._explain(failure))
            return failure
        return None

    def _explain(self, failure: BaseException) -> str:
        said = "Stopped." if isinstance(failure, KeyboardInterrupt) else str(failure)
        session = self._agent.session
        if isinstance(failure, Conflict):
            said = f"Another writer changed session {session.id}, so that was not added to it."
        if not session.interrupted:
            return said
        if isinstance(failure, ContextOverflow):
            return f"{said}\nYour message is saved. Send a shorter one, or raise --window."
        again = "type /retry" if self._terminal.is_interactive else f"resume {session.id}"
        return f"{said}\nYour message is saved: {again} for its reply."


def _status(failure: BaseException | None) -> int:
    return 0 if failure is None else 130 if isinstance(failure, KeyboardInterrupt) else 1
