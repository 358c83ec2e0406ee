"""Short ways to say things in tests."""

import json
import sqlite3
from contextlib import closing

from support.validators import problems
from turnledger import Message, ToolCall

FORMATS = ("anthropic", "openai-chat", "openai-responses")

user, assistant, system, context = Message.user, Message.assistant, Message.system, Message.context


def calls(*ids, name="refund"):
    return assistant(tool_calls=[ToolCall(id, name, '{"order":17}') for id in ids])


def result(id, text="done"):
    return Message.tool_result(id, text)


def turns(count, start=0):
    numbers = range(start, start + count)
    return [message for n in numbers for message in (user(f"q{n}"), assistant(f"a{n}"))]


def texts(messages):
    return [message.text for message in messages]


def roles(messages):
    return [message.role for message in messages]


def valid_renderings(session):
    """Check the session's rendering for every provider, and return them all as text."""
    rendered = {format: session.render(format) for format in FORMATS}
    assert {format: problems(format, body) for format, body in rendered.items()} == {
        format: [] for format in FORMATS
    }
    return [json.dumps(body) for body in rendered.values()]


def sql(path, statement, *parameters):
    """Go behind the ledger's back."""
    with closing(sqlite3.connect(path)) as connection, connection:
        return connection.execute(statement, parameters).fetchall()


def spoil(path, where):
    """Add a byte to these bodies, be they plain or encrypted. `mend` takes it off again."""
    sql(path, f"UPDATE turnledger_events SET body = CAST(body || ' ' AS BLOB) WHERE {where}")


def mend(path, where):
    shorter = "substr(body, 1, length(body) - 1)"
    sql(path, f"UPDATE turnledger_events SET body = {shorter} WHERE {where}")
