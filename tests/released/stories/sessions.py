"""The core: messages, tool calls, edits of the live context and forks."""

from released.acme import Budget, Granted, Thumbed
from turnledger import Media, Message, Summary, Text, ToolCall, Usage
from turnledger.extend import Owned, with_original

PIXEL = (
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAA"
    "DUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)
FIRST_REQUEST = Message.user("Refund the teapot in order 17", "Alice", "2026-03-01T09:00:00+01:00")
TIER = "Alice is on the gold tier."


def calling(*ids):
    return Message.assistant(tool_calls=[ToolCall(id, "refund", '{"order": 17}') for id in ids])


def support(ledger):
    api = ledger.acting_as("api")
    session = api.create("support", user="alice", title="A refund", labels=["vip", "new"])
    session.append(Message.system("You are a support agent."))
    session.inject(TIER, key="tier")
    request = session.append(FIRST_REQUEST, key="first").version
    session.pin(request)
    session.append(calling("c1", "c2", "c3"))
    for call, approved in (("c1", True), ("c2", False)):
        session.request_approval(call, reason="Over the limit")
        session.decide(call, approved=approved, reason="The manager looked at it")
    session.start_call("c1", lease=30)
    session.renew_lease("c1", lease=90)
    session.resolve("c1", result="Refunded 24 euros")
    session.start_call("c3")
    session.resolve("c3")
    reply = session.append(Message.assistant("Refunded.", model="m", usage=Usage(9, 2, 4, 1)))
    session.resolve("c3", result="The bank declined it", is_error=True)
    session.commit(lambda batch: batch.record(Thumbed(reply.version, thumbs_up=True)))
    session.pin(reply.version)
    session.unpin(reply.version)
    session.append(Message.system("It is Monday.", turn_only=True))
    session.append(Message.user("And the saucer?"), calling("c1"))
    session.resolve("c1")
    session.append(Message.assistant("I cannot tell."))
    session.append(Message.user("Thanks anyway"), Message.assistant("You're welcome."))
    session.retitle("A teapot and a saucer")
    session.label({"channel": "web"}, remove=["new"])
    summary = Summary("One refund went through.", usage=Usage(80, 6), model="small")
    session.compact(lambda request: summary, keep_turns=1)
    session.append(Message.user("One more thing"))
    session.inject("The shop closes at six.")

    retry = session.fork("retry", version=reply.version, title="Another try")
    retry.rewrite([Message.system("Be brief."), *retry.context()[1:]], reason="A new prompt")
    retry.retract([retry.append(Message.user("Never mind")).version], reason="Sent by mistake")
    retry.archive(reason="Settled")
    retry.fork("retry-again").append(Message.user("Try the kettle"))

    budget = ledger.aggregate(Budget, "refunds", user="alice")
    budget.execute(lambda _: [Granted(5000)], key="grant", content=5000)


def open_calls(ledger):
    held = ledger.create("held", user="bob")
    held.append(Message.user("Refund all three"), calling("asked", "started", "waiting"))
    held.start_call("started")
    held.request_approval("waiting")

    paused = ledger.create("paused")
    paused.append(Message.user("Refund the lamp"), calling("c1"))
    paused.start_call("c1")
    paused.commit(lambda batch: batch.pause_call("c1", reason="The tool asked"))
    paused.commit(lambda batch: batch.end_wait("c1"))
    paused.commit(lambda batch: batch.record(Owned("bob")))


def every_block(ledger):
    session = ledger.create("blocks", user="bob")
    sound = Media("audio", "audio/wav", "UklGRg==")
    session.append(Message("user", (Text("Listen to this"), sound)), Message.assistant("A bell."))
    for format, messages in _AS_PROVIDERS_WRITE.items():
        session.append(*Message.parse(format, messages))
    # Each edit leaves the thinking that follows it stale.
    session.fork("blocks-retracted", version=7).retract([2])
    session.fork("blocks-placed", version=7).commit(lambda batch: batch.place([3, 2, 4, 5, 6, 7]))


def foreign_histories(ledger):
    history = [
        Message("summary", (Text("They spoke about bicycles."),), origin="elsewhere"),
        Message.tool_result("lost", "A result with no call"),
        Message.user("Fix my bicycle"),
        calling("dropped"),
        Message.user("Hello?"),
    ]
    session = ledger.create("foreign", history=history)

    def branch(batch):
        theirs = {"speaker": "customer", "body": "Fix my tandem", "ticket": 881}
        edit = batch.stage(with_original(Message.user(theirs["body"]), theirs), edit_of=4)
        batch.place([2, edit], reason="An edit")

    session.commit(branch)
    session.retract(session.context(), reason="Cleared")
    session.append(Message.user("Start again"))


def another_tenant(ledger):
    globex = ledger.for_tenant("globex")
    globex.create("support", user="alice").append(Message.user("Where is my teapot?"))
    odd = globex.create("A/b %é\n名", user="Zoë\x00")
    odd.append(Message.user('NUL \x00, CRLF \r\n, "\\", \u2028 and 🫖'))


_AS_PROVIDERS_WRITE = {
    "anthropic": [
        {
            "role": "user",
            "content": [
                {
                    "type": "image",
                    "source": {"type": "base64", "media_type": "image/png", "data": PIXEL},
                },
                {"type": "document", "source": {"type": "url", "url": "https://example.com/a.pdf"}},
                {"type": "text", "text": "What are these?", "cache_control": {"type": "ephemeral"}},
            ],
        },
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Look them up.", "signature": "signed"},
                {"type": "redacted_thinking", "data": "sealed"},
                {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}},
                {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []},
                {"type": "tool_use", "id": "toolu_1", "name": "zoom", "input": {"by": 2}},
            ],
        },
        {
            "role": "user",
            "content": [
                {
                    "type": "tool_result",
                    "tool_use_id": "toolu_1",
                    "content": [
                        {"type": "text", "text": "Zoomed"},
                        {
                            "type": "image",
                            "source": {"type": "url", "url": "https://example.com/z"},
                        },
                    ],
                }
            ],
        },
        {"role": "assistant", "content": "A dot and a report."},
    ],
    "openai-chat": [
        {"role": "developer", "content": "Answer in one line."},
        {
            "role": "user",
            "content": [
                {
                    "type": "file",
                    "file": {"filename": "b.pdf", "file_data": "data:application/pdf;base64,JVBE"},
                }
            ],
        },
        {
            "role": "assistant",
            "content": None,
            "tool_calls": [
                {"id": "call_1", "type": "function", "function": {"name": "read", "arguments": "{"}}
            ],
        },
        {"role": "tool", "tool_call_id": "call_1", "content": ""},
        {"role": "assistant", "content": None, "refusal": "I cannot read that."},
    ],
    "openai-responses": [
        {"role": "user", "content": [{"type": "input_text", "text": "Search the web, then"}]},
        {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "sealed"},
        {
            "type": "web_search_call",
            "id": "ws_1",
            "status": "completed",
            "action": {"type": "search", "query": "dots"},
        },
        {"type": "custom_tool_call", "call_id": "call_2", "name": "shell", "input": "ls"},
        {"type": "custom_tool_call_output", "call_id": "call_2", "output": "b.pdf"},
        {"role": "assistant", "content": "Nothing more."},
    ],
}
