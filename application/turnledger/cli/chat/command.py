"""The command's options, and the choice of a session."""

import shlex
import sys
from collections.abc import Iterator
from enum import StrEnum
from itertools import pairwise
from typing import Annotated, Any

import typer

from turnledger import Ledger, SessionNotFound
from turnledger.cli.chat.agent import Agent, Settings
from turnledger.cli.chat.conversation import Conversation
from turnledger.cli.chat.endpoint import connect
from turnledger.cli.chat.terminal import Terminal
from turnledger.cli.ids import was_erased, whole_id
from turnledger.cli.options import may_hold_secret, open_ledger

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

    The key comes from OPENAI_API_KEY or ANTHROPIC_API_KEY. A local server needs none.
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
