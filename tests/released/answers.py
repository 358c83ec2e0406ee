"""What a released store is asked, as pairs of a question and its answer. Only add to them."""

import asyncio
import dataclasses
from datetime import datetime
from hashlib import sha256

import msgspec
import pydantic

from released import frameworks
from released.acme import Budget, Ratings
from turnledger import LedgerError
from turnledger.integrations.openai_agents import LedgerSession
from turnledger.integrations.pydantic_ai import LedgerConversationStore

TENANTS = ("acme", "globex")
FORMATS = ("anthropic", "openai-chat", "openai-responses")

_OF_A_SESSION = "version user title labels parent forked_at status pinned injected"
_OF_A_WORK = "status user draft plans tasks notes agent delegations reviews verdicts"
_WORDS = ("teapot", "flamingo", "pelican", "wardrobe", "hammock", "piano", "MySQL", "swordfish")


def from_the_log(ledger):
    for tenant in map(ledger.for_tenant, TENANTS):
        # Only a digest: the events are in the store, and a change is a change whichever it is.
        events = [(e.hash.hex(), e.actor, e.key, e.erased) for e in tenant.events()]
        yield f"{tenant.tenant}: events", sha256(msgspec.json.encode(events)).hexdigest()
        for info in tenant.sessions(limit=None):
            for question, answer in of_a_session(tenant, info.id):
                yield f"{tenant.tenant}/{info.id}: {question}", answer
    for work in ledger.works():
        yield f"work {work.name}", _attributes(ledger.work(work.name).state, _OF_A_WORK)
    yield "works", ledger.works()
    yield "budget", ledger.for_user("alice").aggregate(Budget, "refunds").state.cents
    yield "erased session", _or_error(ledger.session, "gone")


def from_the_views(ledger):
    for tenant in map(ledger.for_tenant, TENANTS):
        yield f"{tenant.tenant}: order", [info.id for info in tenant.sessions(limit=None)]
        for info in tenant.sessions(limit=None):
            name, entries = f"{tenant.tenant}/{info.id}", tenant.transcript(info.id)
            yield f"{name}: info", info
            yield f"{name}: transcript", [(e.version, e.kind, e.replaced) for e in entries]
        yield f"{tenant.tenant}: knowledge", tenant.knowledge(superseded=True)
        for word in _WORDS:  # Ranking is free to improve, so only what is found is compared.
            hits = tenant.search(word, limit=100)
            yield f"{tenant.tenant}: search {word}", sorted((h.session_id, h.version) for h in hits)
    yield "bob's sessions", sorted(s.id for s in ledger.for_user("bob").sessions(limit=None))


def from_the_adapters(ledger):
    for id in ("openai", "from-sqlite-session"):
        yield f"openai-agents {id}", asyncio.run(LedgerSession(id, ledger).get_items())
    store = LedgerConversationStore(ledger)
    for id in ("pydantic", "pydantic-fork", "pydantic-deleted"):
        yield f"pydantic-ai {id}", asyncio.run(store.load(id))
        yield f"pydantic-ai {id}: record", asyncio.run(store.read_record(id))
    graph = frameworks.graph(ledger)
    for id in ("graph", "graph-edited", "graph-fork", "graph-deleted"):
        states = graph.get_state_history(frameworks.thread(id))
        yield f"langgraph {id}", [(s.values, s.next, s.interrupts, s.metadata) for s in states]
    saved = frameworks.nested_graph(ledger).checkpointer.list(frameworks.thread("graph-nested"))
    yield "langgraph graph-nested", [(s.config, s.checkpoint, s.pending_writes) for s in saved]


QUESTIONS = (from_the_log, from_the_views, from_the_adapters)


def of_a_session(ledger, id):
    session = ledger.session(id)
    yield "facts", _attributes(session, _OF_A_SESSION)
    yield "tool calls", (session.open_calls, session.unknown_calls)
    yield "resume", _or_error(lambda: ledger.resume(id).interrupted)
    history = session.history()
    yield "history", history
    yield "context", [m if m not in history else m.version for m in session.context()]
    for format in FORMATS:
        yield f"rendering for {format}", _or_error(session.render, format)
    yield "memory", (session.note(), session.snapshots())
    yield "ratings", session.state(Ratings).stars
    yield "model calls", (calls := ledger.calls(id))
    for number in filter(None, (call.number for call in calls)):
        yield f"request {number}", _or_error(ledger.request, id, number)
    moments = (_or_error(_live_at, ledger, id, n) for n in range(1, session.version + 1))
    yield "past contexts", list(dict.fromkeys(moments))


def _live_at(ledger, id, version):
    return " ".join(str(m.version) for m in ledger.replay(id, version=version).context())


def _attributes(value, names):
    return {name: getattr(value, name) for name in names.split()}


def _or_error(ask, *arguments):
    try:
        return ask(*arguments)
    except LedgerError as error:
        return f"raises {error.code}"


def as_json(value, fields):
    """`fields` has the names to read of each class, and takes in those of a class that it lacks.

    So a field that a later release adds changes no answer, and one that it removes is an error.
    """
    if names := _field_names(value):
        kind = type(value).__name__
        found = ((name, getattr(value, name)) for name in fields.setdefault(kind, names))
        value = {"$": kind} | {name: item for name, item in found if item or type(item) is int}
    if hasattr(value, "items"):
        return {str(key): as_json(item, fields) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item, fields) for item in value]
    return value.isoformat() if isinstance(value, datetime) else msgspec.to_builtins(value)


def _field_names(value):
    if isinstance(value, pydantic.BaseModel):
        return list(type(value).model_fields)
    if dataclasses.is_dataclass(value):
        return [field.name for field in dataclasses.fields(value) if field.name[0] != "_"]
    return list(getattr(value, "__struct_fields__", ()))
