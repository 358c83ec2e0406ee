"""Model calls. Each story returns the requests that were really sent, by session."""

from contextlib import suppress

from released.stories.sessions import PIXEL
from support.provider_errors import anthropic_error, openai_error
from support.provider_server import (
    Call,
    Events,
    Failure,
    ProviderServer,
    Said,
    reply_body,
    reply_events,
)
from turnledger import ContextGuard, Media, Message, ReplyIncomplete, Summary, Text, Usage

_SCHEMA = {"type": "object", "properties": {"order": {"type": "integer"}}}
_PARAMETERS = {
    "anthropic": {"max_tokens": 50, "tools": [{"name": "track", "input_schema": _SCHEMA}]},
    "openai-chat": {
        "max_completion_tokens": 50,
        "tools": [{"type": "function", "function": {"name": "track", "parameters": _SCHEMA}}],
    },
    "openai-responses": {
        "max_output_tokens": 50,
        "tools": [{"type": "function", "name": "track", "parameters": _SCHEMA}],
    },
}
_TOO_LONG = {
    "anthropic": anthropic_error("Input is too long for requested model"),
    "openai-chat": openai_error("The input is too long.", "context_length_exceeded"),
    "openai-responses": openai_error("The input is too long.", "context_length_exceeded"),
}


def guarded(ledger):
    return {f"calls-{format}": _conversation(ledger, format) for format in _PARAMETERS}


def _conversation(ledger, format):
    session = ledger.create(f"calls-{format}", user="alice")
    summary = Summary("The parcel is in Lyon.", usage=Usage(200, 8), model="small", provider="acme")
    settings = {"summarizer": lambda request: summary, "keep_turns": 1, "max_result_tokens": 100}
    guard, eager = ContextGuard(2000, **settings), ContextGuard(2000, threshold=0.05, **settings)
    options = {"format": format, "model": "m", "system": "Be kind.", **_PARAMETERS[format]}
    with ProviderServer() as server:

        def ask(*answers, guard=guard, **changed):
            server.queue(*answers)
            guard.call(session, server.create(format), **options | changed)

        session.append(Message("user", (Text("Track this"), Media("image", "image/png", PIXEL))))
        ask(Said(calls=[Call("c1", "track", {"order": 17})], thinking="Track it.", id="r1"))
        session.resolve("c1", result=" ".join(f"Scan {n}: Lyon." for n in range(40)))
        ask(Said("It is in Lyon. " * 30, id="r2"))
        session.append(Message.user("When will it arrive?"))
        ask(Failure(400, _TOO_LONG[format]), Said("On Friday.", thinking="Two days.", id="r3"))
        session.append(Message.user("And order 18?"))
        cut = Said("Let me see.", [Call("c2", "track", '{"ord')], stop="length", id="r4")
        ask(cut, guard=eager, system="Be brief.")
        session.append(Message.user("Go on"))
        events = reply_events(format, Said("It has not left yet.", id="r5"))
        server.queue(Events(events[: len(events) * 2 // 3]), Events(events))
        for _ in range(2):
            with suppress(ReplyIncomplete):
                list(guard.stream(session, server.create(format), **options))
        return server.requests


def handed_off(ledger):
    """The guard starts a new session in place of a compaction, and the server runs a tool."""
    session = ledger.create("calls-outgrown", user="bob")
    session.append(Message.user("Tell me about rivers"), Message.assistant("They flow. " * 100))
    session.remember("Bob likes rivers")
    session.append(Message.user("Look one up"))
    search = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}}
    found = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}
    reply = reply_body("anthropic", "The Loire.")
    guard = ContextGuard(2000, compaction="handoff", threshold=0.1, keep_turns=1)
    with ProviderServer() as server:
        server.queue(reply | {"content": [search, found, *reply["content"]]})
        guard.call(
            session, server.create("anthropic"), format="anthropic", model="m", max_tokens=50
        )
        return {session.id: server.requests}


def hosted(ledger):
    """The second call shares a commit with its input, sends more besides, and never ends."""
    session = ledger.create("calls-hosted", user="bob")
    session.append(Message.user("Name a river"))
    first = {"model": "m", "temperature": 0.5, **session.render("openai-chat")}
    session.commit(lambda batch: batch.begin_model_call("openai-chat", first))
    more = [{"role": "user", "content": "Another"}, {"role": "system", "content": "In France."}]
    second = {"model": "m", "messages": [*first["messages"], *more]}

    def answered(batch):
        batch.end_model_call(1, usage=Usage(12, 3), model="m", response_id="r1", stop_reason="stop")
        batch.append(Message.assistant("The Danube."))

    def asked_again(batch):
        batch.append(Message.user("Another"))
        batch.begin_model_call("openai-chat", second)

    session.commit(answered)
    session.commit(asked_again)
    return {"calls-hosted": [first, second]}


def routed(ledger):
    """A provider states a smaller window than the guard's, and then a host keeps a reply apart."""
    session = ledger.create("calls-routed", user="bob")
    session.append(Message.user("Hello"), Message.assistant("Hello. " * 400), Message.user("Well?"))
    refusal = anthropic_error("prompt is too long: 700 tokens > 600 maximum")
    with ProviderServer() as server:
        server.queue(Failure(400, refusal), Said("Which order?", id="r1"))
        options = {"format": "anthropic", "model": "m", "max_tokens": 50}
        ContextGuard(2000).call(session, server.create("anthropic"), **options)
    asked = {"model": "m", "messages": [{"role": "user", "content": "Which desk?"}]}

    def route(batch):
        batch.end_model_call(number := batch.begin_model_call("openai-chat", asked))
        batch.keep_reply(number, Message.assistant("Billing."))

    session.commit(route)
    return {"calls-routed": [*server.requests, asked]}
