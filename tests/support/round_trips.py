"""Counts the times that a client waits for a PostgreSQL server, from a relay between the two."""

import select
import socket
import socketserver
from contextlib import contextmanager, suppress
from threading import Thread

from support.postgres import HOST, with_options
from turnledger import ContextGuard, Ledger, Message

TARGETS = {"resume": 2, "resume, first in its process": 2, "guarded turn": 8, "list": 3}


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        client, last = self.request, None
        with socket.create_connection(self.server.target) as server, suppress(ConnectionError):
            while data := (source := select.select([client, server], [], [])[0][0]).recv(1 << 16):
                if source is client and last is not client:
                    self.server.requests.append(data)
                (server if source is client else client).sendall(data)
                last = source


@contextmanager
def relayed(server):
    """Yields a URL, and the list that has the start of each request sent to it."""
    with socketserver.ThreadingTCPServer((HOST, 0), _Relay) as relay:
        relay.target, relay.requests = (HOST, server.port), []
        Thread(target=relay.serve_forever, args=[0.01]).start()
        try:
            yield with_options(server.url, port=relay.server_address[1]), relay.requests
        finally:
            relay.shutdown()


def _send(**_):
    return {"role": "assistant", "content": [{"type": "text", "text": "Noted."}]}


def requests_by_work(server, schema):
    """Of a web service whose connections are open, and which takes a new handle each time."""
    guard, found = ContextGuard(window=100_000), {}

    def turn(ledger):
        session = ledger.session("s")
        with session.turn(Message.user("Refund order 17")):
            guard.call(session, _send, format="anthropic", model="m", max_tokens=10)

    def note(name, work):
        requests.clear()
        work()
        found[name] = list(requests)

    with relayed(server) as (url, requests), Ledger(with_options(url, schema=schema)) as ledger:
        ledger.create("s", user="alice")
        for _ in range(6):
            turn(ledger), ledger.sessions()
        note("guarded turn", lambda: turn(ledger))
        note("resume", lambda: ledger.resume("s"))
        ledger.sessions()
        note("list", ledger.sessions)
        with Ledger(with_options(url, schema=schema)) as other:
            note("resume, first in its process", lambda: other.resume("s"))
    return found
