"""The command's options, and the choice of a session."""

import re
import shlex
import sys
from collections.abc import Callable, Iterator
from enum import StrEnum
from functools import partial
from itertools import pairwise
from typing import Annotated, Any

import typer

from turnledger import (
    Conflict,
    ContextOverflow,
    EmptySummary,
    InvalidMessage,
    Ledger,
    ReplyIncomplete,
    SessionBusy,
    SessionHeld,
    SessionNotFound,
)
from turnledger.cli.chat.agent import Agent, Settings
from turnledger.cli.chat.provider import NoReply, connect
from turnledger.cli.chat.terminal import Terminal
from turnledger.cli.options import may_hold_secret, open_ledger, was_erased, whole_id
from turnledger.text.escape import one_line

_HELP = """\
/compact  Summarise all but the last turn. The history keeps everything.
/retry    Ask again for a reply that failed or was stopped.
/help     Show this.
/quit     Leave, as Ctrl-D does. The session can be resumed.
Ctrl-C stops a reply."""

# A line that merely starts with a path is a message.
_COMMAND = re.compile(r"/\w+|/(compact|retry|help|quit)\s.*", re.DOTALL)
_SURVIVABLE = (
    NoReply,
    ContextOverflow,
    ReplyIncomplete,
    Conflict,
    SessionBusy,
    EmptySummary,
    InvalidMessage,
)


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
                self._reply(line)

    def _reply(self, text: str | None = None) -> None:
        self._agent.take_turn(text)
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
        if isinstance(failure, SessionBusy):
            return f"Session {session.id} is answering someone else, so that was not added to it."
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


_SYSTEM = "You are a helpful assistant. Your replies are shown as plain text in a terminal."
_LONGEST_REPLY = 4096
_URL_OPTIONS = ("--base-url", "--store", "--views")


class Format(StrEnum):
    openai_chat = "openai-chat"
    openai_responses = "openai-responses"
    anthropic = "anthropic"


def _option(variable: str, metavar: str, help: str, **checks: Any) -> Any:
    # A plain TURNLEDGER_USER would seem to confine `mcp` and every other command too.
    return typer.Option(envvar=f"TURNLEDGER_CHAT_{variable}", metavar=metavar, help=help, **checks)


def chat(
    context: typer.Context,
    model: Annotated[str, _option("MODEL", "NAME", "The endpoint's name for the model.")],
    id: Annotated[
        str | None, typer.Argument(metavar="ID", help="A whole id: resumed, or else started.")
    ] = None,
    format: Annotated[
        Format, _option("FORMAT", "NAME", "anthropic, openai-chat or openai-responses.")
    ] = Format.openai_chat,
    base_url: Annotated[
        str | None, _option("BASE_URL", "URL", "By default, OPENAI_BASE_URL or ANTHROPIC_BASE_URL.")
    ] = None,
    window: Annotated[
        int, _option("WINDOW", "TOKENS", "The model's context window.", min=256)
    ] = 32_768,
    max_tokens: Annotated[
        int | None,
        _option("MAX_TOKENS", "TOKENS", "In a reply. By default, window / 8, up to 4096.", min=1),
    ] = None,
    system: Annotated[
        str | None, _option("SYSTEM", "TEXT", "Instructions, sent with every call.")
    ] = None,
    user: Annotated[
        str | None, _option("USER", "NAME", "Whose session it is. The model can search theirs.")
    ] = None,
    tool_rounds: Annotated[
        int, _option("TOOL_ROUNDS", "N", "The most in one turn. 0 offers no tools.", min=0)
    ] = 8,
) -> None:
    """Talk to a model, in a session that survives overflow and crashes.

    The key comes from OPENAI_API_KEY, ANTHROPIC_API_KEY or ANTHROPIC_AUTH_TOKEN.
    A local server needs none, but one that is set is sent to it.
    With openai-responses, summaries still use Chat Completions.
    Type /help in the chat for its commands.
    """
    endpoint = connect(format.value, base_url)
    context.call_on_close(endpoint.client.close)
    ledger = open_ledger(context, create=True, user=user, id=id)
    terminal, known = Terminal(), id is not None and ledger.exists(id)
    if id is not None and not known:
        _say_why_it_is_new(ledger, id, terminal)
    session = ledger.create() if id is None else ledger.session(id, create=True)

    settings = Settings(
        model=model,
        window=window,
        max_tokens=max_tokens or min(window // 8, _LONGEST_REPLY),
        system=_SYSTEM if system is None else system,
        tool_rounds=tool_rounds,
    )
    agent = Agent(ledger, session, endpoint, settings, terminal)
    if known:
        agent.resume()
    else:
        again = shlex.join(["turnledger", *_repeatable(), *([session.id] if id is None else [])])
        terminal.tell(f"Started session {session.id}. To resume it:\n  {again}")
    raise typer.Exit(Conversation(agent, terminal).run())


def _say_why_it_is_new(ledger: Ledger, id: str, terminal: Terminal) -> None:
    """The start of another id is no error here, or `notes` could not follow `notes-2`."""
    if was_erased(ledger, id):
        terminal.warn(f"Session {id} was erased. Its id is used for a new one.")
    try:
        whole_id(ledger, id)
    except SessionNotFound as suggestion:
        terminal.warn(str(suggestion))


def _repeatable() -> Iterator[str]:
    """This run's arguments, with the word URL for one that may hold a password or a key."""
    for before, word in pairwise(sys.argv):
        name, _, value = word.partition("=")
        if before in _URL_OPTIONS and may_hold_secret(word):
            yield "URL"
        else:
            yield f"{name}=URL" if name in _URL_OPTIONS and may_hold_secret(value) else word
