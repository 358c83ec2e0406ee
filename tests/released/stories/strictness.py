"""A server that refuses a request's first shape, and gives a call id that holds a signature."""

from support.provider_errors import openai_error
from support.provider_server import Call, Failure, ProviderServer, Said
from turnledger import ContextGuard, Message


def refused_shape(ledger):
    session, guard = ledger.create("calls-strict", user="bob"), ContextGuard(8000)
    session.append(Message.user("Hello?"), Message.system("Be brief."), Message.user("Track it"))
    call_id = "c1__thought__" + "c2lnbmVk" * 40
    with ProviderServer() as server:
        refusal = Failure(400, openai_error("Conversation roles must alternate.", None))
        server.queue(refusal, Said(calls=[Call(call_id, "track")]), "It is in Lyon.")
        guard.call(session, server.create("openai-chat"), format="openai-chat", model="m")
        session.resolve(call_id, result="Lyon")
        guard.call(session, server.create("openai-chat"), format="openai-chat", model="m")
        return {session.id: server.requests}
