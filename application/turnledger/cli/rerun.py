"""Sends one recorded model call again, and shows the two replies side by side."""

import json
from functools import partial
from typing import Annotated, Any

import msgspec
import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from turnledger import LedgerError, ModelCall
from turnledger.cli import output as out
from turnledger.cli.chat.provider import DIALECTS, NoReply, connect
from turnledger.cli.options import AsJson, Id, full_id, open_ledger
from turnledger.testing import rerun
from turnledger.text.describe import parts
from turnledger.text.escape import one_line, printable

# Anthropic's SDK refuses a long reply without streaming, unless the call names a timeout.
_SECONDS = 600


def rerun_call(
    context: typer.Context,
    id: Id,
    call: Annotated[int, typer.Option(metavar="N", min=1, help="As `calls` numbers them.")],
    model: Annotated[str | None, typer.Option(metavar="NAME", help="Another model.")] = None,
    system: Annotated[
        str | None, typer.Option(metavar="TEXT", help="In place of the whole system prompt.")
    ] = None,
    param: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=JSON", help="Set one, or with null leave it out. May repeat."),
    ] = None,
    format: Annotated[
        str | None,
        typer.Option(help="anthropic, openai-chat or openai-responses. By default, the call's."),
    ] = None,
    base_url: Annotated[
        str | None, typer.Option(metavar="URL", help="If not the provider's own.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Send a recorded model call again, with changes. No tool runs, and nothing is stored."""
    changes = dict(map(_parameter, param or ()))
    changes |= {n: v for n, v in (("model", model), ("system", system)) if v is not None}
    ledger = open_ledger(context, id=id)
    id = full_id(ledger, id)
    ledger.request(id, call)  # If it has been erased, say so before asking for a key.
    if (format := format or ledger.call(id, call).format) not in DIALECTS:
        raise typer.BadParameter(f"give --format as one of {', '.join(DIALECTS)}, not {format}")
    endpoint = connect(format, base_url)

    def send(**request: Any) -> Any:
        create = partial(endpoint.dialect.send(endpoint.client), timeout=_SECONDS)
        # The SDK may not know every parameter that a server does.
        known = {
            n: request.pop(n) for n in ("model", "messages", "input", "max_tokens") if n in request
        }
        with endpoint.explaining():
            return create(**known, extra_body=request)

    try:
        result = rerun(ledger, id, call, send, format=format, **changes)
    except NoReply as error:
        raise LedgerError(str(error)) from None
    if result.left_out:
        out.note(f"Left out, because the provider would run them: {out.listed(result.left_out)}.")
    if as_json:
        out.print_json(
            {
                "recorded": _as_json(result.recorded),
                "new": _as_json(result.new),
                "request": result.request,
                "left_out": result.left_out,
            }
        )
        return
    table = Table(expand=True, show_lines=True)
    for heading in (f"Recorded: call {call}", "Now"):
        table.add_column(heading, ratio=1, overflow="fold")
    for cell in (_facts, _reply):
        table.add_row(*(Text(printable(cell(each))) for each in (result.recorded, result.new)))
    Console().print(table)


def _parameter(given: str) -> tuple[str, Any]:
    name, equals, value = given.partition("=")
    if not (name and equals) or name == "format":
        raise typer.BadParameter(f"--param takes NAME=JSON, such as temperature=0, not {given!r}")
    try:
        return name, json.loads(value)
    except (ValueError, RecursionError):
        if value.lstrip().startswith(("{", "[", '"')):
            raise typer.BadParameter(f"the value of --param {name} is not valid JSON") from None
        return name, value


def _as_json(call: ModelCall) -> dict[str, Any]:
    return msgspec.structs.asdict(call) | {"reply": list(map(out.message_json, call.reply))}


def _facts(call: ModelCall) -> str:
    used = call.usage
    tokens = f"{used.total - used.output_tokens:,} in, {used.output_tokens:,} out" if used else ""
    seconds = None if call.seconds is None else f"{call.seconds:.1f} s"
    facts = (call.model, call.outcome, call.failure.kind if call.failure else None, tokens, seconds)
    return one_line(" · ".join(filter(None, facts)))


def _reply(call: ModelCall) -> str:
    said = (part for message in call.reply for part in parts(message))
    pieces = [f"[{one_line(caption)}]\n{text}" if caption else text for caption, text in said]
    pieces += [f"[cut off: {one_line(each.name)}]\n{each.arguments}" for each in call.dropped]
    return "\n\n".join(pieces) or "[no reply]"
