"""A commit whose connection is lost is stored once, and is never its own conflict."""

import select
import socket
import socketserver
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from threading import Thread

import pytest

from support.conversation import texts, user
from support.postgres import HOST, with_options
from turnledger import Conflict, Ledger, StoreError


class Proxy(socketserver.ThreadingTCPServer):
    """Hands the next append to `fault(request, server)`, and then hangs up on the client."""

    def __init__(self, port):
        super().__init__((HOST, 0), Relay)
        self.target, self.fault, self.is_down, self.cut_off = (HOST, port), None, False, []


class Relay(socketserver.BaseRequestHandler):
    def handle(self):
        proxy, client = self.server, self.request
        if proxy.is_down:
            return
        server = socket.create_connection(proxy.target)
        with suppress(ConnectionError):
            while data := (source := select.select([client, server], [], [])[0][0]).recv(1 << 16):
                if source is client and proxy.fault and b"turnledger_append" in data:
                    fault, proxy.fault = proxy.fault, None
                    proxy.cut_off.append((data, server))
                    fault(data, server)
                    return
                (server if source is client else client).sendall(data)
        server.close()


def deliver(request, server):
    server.sendall(request)
    assert server.recv(1 << 16)


@pytest.fixture
def proxy(postgres_server):
    with Proxy(postgres_server.port) as proxy:
        Thread(target=proxy.serve_forever, args=[0.01]).start()
        yield proxy
        proxy.shutdown()
        for _, server in proxy.cut_off:
            server.close()


@pytest.fixture
def proxied_url(url, proxy):
    return with_options(url, port=proxy.server_address[1], sslmode="disable")


@pytest.fixture
def session(proxied_url):
    with Ledger(proxied_url) as ledger:
        yield ledger.create("s")


@pytest.fixture
def direct(url):
    with Ledger(url) as ledger:
        yield ledger


def stored(ledger):
    assert ledger.verify().ok
    return texts(ledger.replay("s").history())


def test_a_commit_whose_reply_was_lost_is_acknowledged(session, proxy, direct):
    proxy.fault = deliver
    assert session.append(user("a"), user("b")).version == 3
    assert len(proxy.cut_off) == 1
    assert stored(direct) == ["a", "b"]


def test_it_is_recognised_even_after_others_have_appended_and_erased(session, proxy, direct):
    def deliver_and_overtake(request, server):
        deliver(request, server)
        direct.resume("s").append(user("theirs"))
        direct.erase(session_id="s", versions=[2])

    proxy.fault = deliver_and_overtake
    assert session.append(user("ours")).version == 2
    assert stored(direct)[1:] == ["theirs"]


def test_a_commit_that_arrives_after_its_repeat_is_not_stored_again(session, proxy, direct):
    proxy.fault = lambda request, server: None
    assert session.append(user("once")).version == 2
    deliver(*proxy.cut_off[0])
    assert stored(direct) == ["once"]


def test_a_commit_still_running_is_waited_out(session, proxy, direct, admin, wait_until):
    waiting = "SELECT count(*) FROM pg_locks WHERE NOT granted"
    proxy.fault = lambda request, server: server.sendall(request)
    with ThreadPoolExecutor() as pool:
        with admin.transaction():
            admin.execute("LOCK turnledger_events IN SHARE MODE")
            appended = pool.submit(session.append, user("once"))
            wait_until(lambda: admin.execute(waiting).fetchone() == (2,))
        assert appended.result().version == 2
    assert stored(direct) == ["once"]


def test_another_writers_commit_is_not_taken_for_ours(session, proxy, direct):
    proxy.fault = lambda request, server: direct.resume("s").append(user("same"))
    with pytest.raises(Conflict):
        session.append(user("same"))
    assert stored(direct) == ["same"]


def test_an_outcome_that_cannot_be_read_back_is_reported_as_unknown(proxied_url, proxy, direct):
    def deliver_and_go_down(request, server):
        deliver(request, server)
        proxy.is_down = True

    with Ledger(with_options(proxied_url, reconnect_timeout=0.1)) as ledger:
        session = ledger.create("s")
        proxy.fault = deliver_and_go_down
        with pytest.raises(StoreError, match="may or may not") as unknown:
            session.append(user("once"), key="k")
        with pytest.raises(StoreError, match="could not be written") as unsent:
            session.append(user("once"), key="k")
        assert (unknown.value.retryable, unsent.value.retryable) == (False, True)
        proxy.is_down = False
        assert session.append(user("once"), key="k").duplicate
    assert stored(direct) == ["once"]
