"""Sends one recorded call again, with changes. No tool runs, and nothing is stored."""

from collections.abc import Awaitable, Callable
from functools import partial
from itertools import dropwhile, takewhile
from typing import Any

import msgspec
from msgspec.structs import replace

from turnledger.api.async_ledger import AsyncLedger
from turnledger.api.ledger import Ledger
from turnledger.core.steps import Outside, Steps, drive, drive_async, in_thread
from turnledger.features.model_calls import replay, requests
from turnledger.features.model_calls.credentials import Credentials
from turnledger.features.model_calls.parameters import Parameters, recordable
from turnledger.testing.conversation import parameters_of, recorded_messages
from turnledger.testing.recording import blocking
from turnledger.testing.script import read_script
from turnledger_domain.errors import Erased, InvalidArgument, ReplyIncomplete
from turnledger_domain.messages import Message
from turnledger_domain.model_calls.history import ModelCall
from turnledger_infrastructure import formats
from turnledger_infrastructure.llm.replies import read_reply
from turnledger_infrastructure.llm.tools import functions_in, is_run_by_the_host, write_function

_OUTPUT_LIMITS = {
    "anthropic": "max_tokens",
    "openai-chat": "max_completion_tokens",
    "openai-responses": "max_output_tokens",
}
_USUAL_OUTPUT = 4096
_STREAMING = ("stream", "stream_options")
_RUN_BY_THE_PROVIDER = ("mcp_servers", "web_search_options", "container")
_ABOUT_TOOLS = ("tools", "tool_choice", "parallel_tool_calls")


class Rerun(msgspec.Struct, frozen=True):
    """The `recorded` call and the `new` one, each with its messages in `reply`.

    `request` is what was sent, without credentials. `left_out` names the recorded tools that the
    provider would have run by itself.
    """

    recorded: ModelCall
    new: ModelCall
    request: dict[str, Any]
    left_out: tuple[str, ...] = ()


def rerun(
    ledger: Ledger,
    id: str,
    number: int,
    send: Callable[..., Any],
    /,
    *,
    format: str | None = None,
    **changes: Any,
) -> Rerun:
    """Give `send` that attempt's request with `changes`, of which None leaves a parameter out.

    `system=` takes the place of the whole system prompt. `format` is that of `send`, and is
    needed if it is not the recorded one, as for a call that a framework made.
    """
    return drive(_rerun(ledger, id, number, send, format, changes))


async def arerun(
    ledger: Ledger | AsyncLedger,
    id: str,
    number: int,
    send: Callable[..., Awaitable[Any]],
    /,
    *,
    format: str | None = None,
    **changes: Any,
) -> Rerun:
    """`rerun`, for an async client."""
    return await drive_async(_rerun(ledger, id, number, send, format, changes), in_thread)


def _rerun(
    source: Ledger | AsyncLedger,
    id: str,
    number: int,
    send: Callable[..., Any],
    format: str | None,
    changes: dict[str, Any],
) -> Steps[Rerun]:
    ledger = blocking(source)
    sent = replay.sent(ledger._scope, id, number)
    recorded = _with_its_reply(ledger, id, sent)
    if format is None and sent.attempt.format not in formats.FORMATS:
        raise InvalidArgument(
            f"Attempt {number} was made by {sent.attempt.format}, so say which format to send it "
            f"in: {', '.join(formats.FORMATS)}."
        )
    formats.require_format(format := format or sent.attempt.format)
    if Parameters(changes).recorded.get("stream"):
        raise InvalidArgument("A rerun reads one whole reply. Leave out stream.")
    params, left_out = _harmless(_parameters(sent, format), changes)
    request = _conversation(ledger, id, sent, format, params | changes, changes) | params
    request |= {name: value for name, value in changes.items() if name != "system"}
    request = {n: v for n, v in request.items() if v is not None or changes.get(n, 0) is not None}
    if "model" not in request and "prompt" not in request:
        raise InvalidArgument(f"Attempt {number} does not record its model. Name one.")

    began = ledger._scope.now()
    reply = read_reply(format, (yield Outside("`send`", partial(send, **request))))
    if reply.error is not None:
        raise ReplyIncomplete(f"The provider reported a failure: {reply.error.get('message')}")
    outcome: Any = "cut_off" if reply.cut_off else "replied" if reply.messages else "empty"
    new = replace(
        ModelCall(number, "reply", recorded.version, began, outcome, format),
        model=reply.model or request.get("model"),
        usage=reply.usage,
        seconds=(ledger._scope.now() - began).total_seconds(),
        response_id=reply.id,
        stop_reason=reply.stop_reason,
        reply=reply.messages,
        dropped=reply.dropped,
    )
    return Rerun(recorded, new, recordable(request, Credentials()), left_out)


def _with_its_reply(ledger: Ledger, id: str, sent: replay.Sent) -> ModelCall:
    version = sent.state.version
    steps = read_script(ledger._scope, id, range(version, version + 1)).models
    if not steps:
        raise InvalidArgument(
            f"Attempt {sent.attempt.number} was recorded without its request, so it cannot be "
            "sent again."
        )
    if any(message.erased for message in steps[0].call.reply):
        raise Erased(f"The reply to attempt {sent.attempt.number} of {id} has been erased.")
    call = ledger.call(id, sent.attempt.number)
    return call if call.outcome == "unknown" else steps[0].call


def _parameters(sent: replay.Sent, format: str) -> dict[str, Any]:
    """In another format, only those that mean the same there."""
    params = {n: v for n, v in parameters_of(sent.arguments).items() if n not in _STREAMING}
    if format == sent.attempt.format:
        return params
    names = ("model",) if format == "anthropic" else ("model", "temperature", "top_p")
    kept = {name: params[name] for name in names if params.get(name) is not None}
    limit = next(filter(None, map(params.get, _OUTPUT_LIMITS.values())), None)
    if limit or format == "anthropic":
        kept[_OUTPUT_LIMITS[format]] = limit or _USUAL_OUTPUT
    tools = [write_function(format, function) for function in functions_in(params.get("tools"))]
    return kept | ({"tools": tools} if tools else {})


def _harmless(
    params: dict[str, Any], changes: dict[str, Any]
) -> tuple[dict[str, Any], tuple[str, ...]]:
    """Without the tools that a provider runs while it replies, unless they are asked for anew."""
    left_out = [name for name in _RUN_BY_THE_PROVIDER if params.get(name) is not None]
    kept = {name: value for name, value in params.items() if name not in left_out}
    if "tools" not in changes and (tools := params.get("tools")):
        left_out += [
            str(t.get("name") or t.get("type")) for t in tools if not is_run_by_the_host(t)
        ]
        kept["tools"] = list(filter(is_run_by_the_host, tools))
    if not (kept | changes).get("tools") and params.get("tools"):
        kept = {name: value for name, value in kept.items() if name not in _ABOUT_TOOLS}
    return kept, tuple(name for name in left_out if name not in changes)


def _conversation(
    ledger: Ledger,
    id: str,
    sent: replay.Sent,
    format: str,
    params: dict[str, Any],
    changes: dict[str, Any],
) -> dict[str, Any]:
    attempt, is_same = sent.attempt, format == sent.attempt.format
    if is_same and not changes.keys() & {"system", "model", "tools"}:
        return {n: v for n, v in sent.arguments.items() if n not in parameters_of(sent.arguments)}
    prompts: dict[str, Any] = {}
    if attempt.sent:
        messages = recorded_messages(ledger, id, sent, None)
    else:
        messages = list(sent.state.live.values())
        prompts = {n: sent.params[n] for n in ("system", "instructions") if n in sent.params}
        if not is_same and (text := prompts.pop("instructions", None)):
            messages.insert(0, Message.system(text))
    if "system" in changes:
        messages = list(dropwhile(lambda message: message.role == "system", messages))
        # It goes where the old one went.
        name = "instructions" if is_same and "instructions" in sent.arguments else "system"
        prompts = {name: changes["system"]} if changes["system"] else {}
    # Anthropic binds thinking to its tools and system text, but needs it inside a tool loop.
    in_loop = any(m.result for m in takewhile(lambda m: m.role != "assistant", messages[::-1]))
    is_rebound = format == "anthropic" and changes.keys() & {"system", "tools"} and not in_loop
    reasoning_from = sent.state.version if is_rebound else attempt.reasoning_from
    strict = attempt.strict if is_same else ()
    given = sent.state, format, params | {"system": None} | prompts, reasoning_from
    context = requests.build(*given, strict=strict, instead=messages).context
    return context | {n: text for n, text in prompts.items() if n == "instructions"}
