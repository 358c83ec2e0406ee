"""The reference service, on PostgreSQL under two gunicorn workers. No test rests on timing."""

import base64
import json
import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import jwt
import pytest

from support.postgres import with_options
from support.provider_replies import Call, Said, reply_events
from turnledger import Ledger

ROOT = Path(__file__).parents[2]
SECRET = secrets.token_urlsafe(32)
PATIENCE = 120

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="It watches workers in /proc.")


def token(tenant, user, secret=SECRET, **claims):
    usual = {"tenant": tenant, "sub": user, "aud": "chat-service", "exp": time.time() + 3600}
    return jwt.encode(usual | claims, secret)


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def state_of(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(") ")[2][:1]
    except OSError:
        return ""


class Outside(BaseHTTPRequestHandler):
    """The model and the shop. They count what they are asked, and can be stopped midway."""

    def do_POST(self):
        request, world = (
            json.loads(self.rfile.read(int(self.headers["Content-Length"]))),
            self.server,
        )
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        with suppress(ConnectionError):
            if self.path == "/tool":
                world.tool_runs.append(request)
                self.pause("tool")
                self.wfile.write(b"Done by the shop.")
                return
            world.model_calls.append(request)
            for event in reply_events("anthropic", self.reply(request["messages"][-1]["content"])):
                if event["type"] == "message_delta":
                    self.pause("model")
                self.wfile.write(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode())

    def reply(self, content):
        last = {"text": content} if isinstance(content, str) else content[-1]
        names = re.findall("track|refund|teleport", last.get("text", ""))
        calls = [Call(secrets.token_hex(4), name, {"order": 17}) for name in names]
        return Said(calls=calls) if calls else f"Re: {last.get('text') or last['content']}"

    def pause(self, where):
        if gate := self.server.gates.pop(where, None):
            gate.reached.set()
            gate.opened.wait(PATIENCE)

    def log_message(self, *_):
        pass


class Gate:
    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()

    def wait(self):
        assert self.reached.wait(PATIENCE)


class Client:
    """One connection, and so one worker."""

    def __init__(self, port, token):
        self.connection, self.token = HTTPConnection("127.0.0.1", port, timeout=PATIENCE), token

    def send(self, method, path, body=None, *, by=None, **headers):
        usual = {"Authorization": f"Bearer {by or self.token}", "Content-Type": "application/json"}
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        self.connection.request(method, path, body and json.dumps(body), usual | headers)
        return self

    def say(self, chat, text, key="k1", **options):
        return self.send("POST", f"{chat}/turns", {"text": text}, Idempotency_Key=key, **options)

    def answer(self):
        response = self.connection.getresponse()
        body = response.read().decode()
        return response.status, json.loads(body) if body.startswith("{") or body[
            :1
        ] == "[" else body

    def get(self, path, **options):
        status, body = self.send("GET", path, **options).answer()
        assert status == 200, body
        return body

    def events(self):
        response, id = self.connection.getresponse(), None
        assert response.status == 200, response.read()
        for line in response:
            if line.startswith(b"id: "):
                id = int(line[4:])
            elif line.startswith(b"data: "):
                yield {**json.loads(line[6:]), "id": id}

    def done(self):
        *_, last = self.events()
        assert last["type"] == "done", last
        return last

    def reply(self):
        return self.done()["replies"][-1]["text"]

    def refusal(self):
        status, body = self.answer()
        return status, body["code"]

    def new_chat(self, **options):
        return f"/chats/{self.send('POST', '/chats', **options).answer()[1]['id']}"

    def texts(self, chat):
        return [message["text"] for message in self.get(f"{chat}/messages")["messages"]]


class Service:
    def __init__(self, port, folder, store, world, stack):
        self.port, self.folder, self.store, self.world, self.stack = (
            port,
            folder,
            store,
            world,
            stack,
        )
        self.tenant = secrets.token_hex(4)
        self.alice, self.staff = token(self.tenant, "alice"), token(self.tenant, "sam", staff=True)
        world.model_calls, world.tool_runs, world.gates = [], [], {}

    @property
    def counts(self):
        return len(self.world.model_calls), len(self.world.tool_runs)

    def client(self):
        client = Client(self.port, self.alice)
        self.stack.callback(client.connection.close)
        client.worker = int(client.get("/worker"))
        return client

    def on_both_workers(self):
        first = self.client()
        return first, self.client_apart_from(first)

    def client_apart_from(self, other):
        os.kill(other.worker, signal.SIGSTOP)
        try:
            until(lambda: state_of(other.worker) == "T")
            return self.client()
        finally:
            os.kill(other.worker, signal.SIGCONT)

    def kill(self, client):
        os.kill(client.worker, signal.SIGKILL)
        until(lambda: state_of(client.worker) in ("Z", ""))

    def stop_at(self, where):
        gate = self.world.gates[where] = Gate()
        self.stack.callback(gate.opened.set)
        return gate

    @contextmanager
    def waiting_for_a_turn(self, client):
        asked = self.folder / f"asked-{client.worker}"
        asked.unlink(missing_ok=True)
        yield
        until(asked.exists)

    def end_leases(self):
        with (self.folder / "minutes").open("a") as minutes:
            minutes.write("..")

    def ledger(self):
        return self.stack.enter_context(Ledger(self.store, tenant=self.tenant))


@pytest.fixture(scope="module")
def running(postgres_server, tmp_path_factory):
    folder, world = (
        tmp_path_factory.mktemp("service"),
        ThreadingHTTPServer(("127.0.0.1", 0), Outside),
    )
    store = with_options(postgres_server.url, schema=f"service_{secrets.token_hex(4)}")
    (folder / "minutes").touch()
    threading.Thread(target=world.serve_forever, args=(0.01,), daemon=True).start()
    settings = {"OUTSIDE": f"http://127.0.0.1:{world.server_port}", "STORE": store}
    settings |= {"FOLDER": str(folder), "HOME": str(folder), "SECRET": SECRET}
    settings["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(Path(__file__).parent)])
    options = "--preload --workers 2 --worker-class uvicorn_worker.UvicornWorker"
    options += f" --keep-alive {PATIENCE} --timeout {PATIENCE} --no-control-socket"
    with world, socket.create_server(("127.0.0.1", 0)) as listener:
        options += f" --bind fd://{listener.fileno()}"
        server = subprocess.Popen(
            [sys.executable, "-m", "gunicorn", *options.split(), "served:app"],
            env=os.environ | settings,
            cwd=folder,
            pass_fds=[listener.fileno()],
        )
        try:
            yield listener.getsockname()[1], folder, store, world
        finally:
            server.terminate()
            server.wait()
            world.shutdown()


@pytest.fixture
def service(running):
    with ExitStack() as stack:
        yield (service := Service(*running, stack))
        assert service.ledger().verify().ok


@pytest.mark.long
def test_a_retry_in_flight_gets_the_first_answer_and_pays_nothing(service):
    first, second = service.on_both_workers()
    chat, model = first.new_chat(), service.stop_at("model")
    events = first.say(chat, "Hello").events()
    assert [next(events)["type"], next(events)["type"]] == ["accepted", "delta"]
    with service.waiting_for_a_turn(second):
        second.say(chat, "Hello")
    model.opened.set()
    *_, done = events
    assert second.done() == done and done["replies"][0]["text"] == "Re: Hello"
    assert second.say(chat, "Something else").refusal() == (422, "key_reused")
    assert first.texts(chat) == ["Hello", "Re: Hello"] and service.counts == (1, 0)


def test_a_double_submit_with_one_key_runs_the_model_and_the_tool_once(service):
    clients = service.on_both_workers()
    chat = clients[0].new_chat()
    for client in clients:
        client.say(chat, "track it")
    assert [client.reply() for client in clients] == ["Re: Done by the shop."] * 2
    assert len(clients[0].texts(chat)) == 3 and service.counts == (2, 1)


def test_a_second_message_waits_for_the_reply_to_the_first(service):
    first, second = service.on_both_workers()
    chat, model = first.new_chat(), service.stop_at("model")
    first.say(chat, "One", "k1")
    model.wait()
    with service.waiting_for_a_turn(second):
        second.say(chat, "Two", "k2")
    model.opened.set()
    assert (first.reply(), second.reply()) == ("Re: One", "Re: Two")
    assert first.texts(chat) == ["One", "Re: One", "Two", "Re: Two"] and service.counts == (2, 0)


@pytest.mark.parametrize("during", ["model", "tool"])
def test_a_turn_whose_client_left_is_finished_and_not_run_again(service, during):
    first, second = service.on_both_workers()
    beside = service.client_apart_from(second)
    chat, gate = first.new_chat(), service.stop_at(during)
    first.say(chat, "track it")
    gate.wait()
    first.connection.close()
    beside.get("/chats")  # The worker has now seen the client go.
    gate.opened.set()
    until(lambda: second.get("/chats")["chats"][0]["status"] == "active")
    assert second.say(chat, "track it").reply() == "Re: Done by the shop."
    assert service.counts == (2, 1)


def test_a_worker_killed_in_a_model_call_is_taken_over_by_the_retry(service):
    first, second = service.on_both_workers()
    chat, model = first.new_chat(), service.stop_at("model")
    first.say(chat, "Hello")
    model.wait()
    service.kill(first)
    with service.waiting_for_a_turn(second):
        second.say(chat, "Hello")
    assert service.counts == (1, 0)
    service.end_leases()
    assert second.reply() == "Re: Hello"
    assert second.texts(chat) == ["Hello", "Re: Hello"] and service.counts == (2, 0)
    assert [row["calls"] for row in second.get("/usage")] == [2]


def test_a_worker_killed_in_a_tool_holds_the_chat_until_staff_say_what_happened(service):
    first, second = service.on_both_workers()
    chat, tool = first.new_chat(), service.stop_at("tool")
    first.say(chat, "track it")
    tool.wait()
    result = f"{chat}/calls/{service.world.tool_runs[0]['key']}/result", {"result": "It shipped."}
    assert second.send("POST", *result, by=service.staff).refusal() == (409, "session_busy")
    service.kill(first)
    service.end_leases()
    for key in ("k1", "k2"):
        assert second.say(chat, "track it", key).refusal() == (409, "session_held")
    [call] = second.get("/calls", by=service.staff)["calls"]
    assert call["state"] == "started" and call["key"] in result[0] and service.counts == (1, 1)
    assert second.send("POST", *result).answer()[0] == 403
    assert second.send("POST", *result, by=service.staff).reply() == "Re: It shipped."
    assert second.say(chat, "track it").reply() == "Re: It shipped." and service.counts == (2, 1)


@pytest.mark.parametrize("approved", [True, False])
def test_a_refund_waits_for_other_staff_and_runs_at_most_once(service, approved):
    clients = first, second = service.on_both_workers()
    chat = first.new_chat()
    [call] = first.say(chat, "refund it").done()["waiting"]
    path, choice = f"{chat}/calls/{call['key']}/decision", {"approved": approved}
    herself, stranger = token(service.tenant, "alice", staff=True), token("x", "sam", staff=True)
    refused = [first.send("POST", path, choice, by=by).answer() for by in (None, herself, stranger)]
    assert [status for status, _ in refused] == [403, 403, 404] and service.counts == (1, 0)
    for client in clients:
        client.send("POST", path, choice, by=service.staff)
    [reply] = {client.reply() for client in clients}
    assert ("Done by the shop" if approved else "denied") in reply
    reversal = second.send("POST", path, {"approved": not approved}, by=service.staff)
    assert reversal.refusal() == (409, "call_conflict") and service.counts == (2, int(approved))
    assert [event.type for event in service.ledger().events(actor="sam")] == [
        "call_decided",
        *([] if approved else ["appended"]),
    ]


def test_each_of_a_replys_calls_is_run_refused_or_decided_by_itself(service):
    client = service.client()
    chat = client.new_chat()
    waiting = client.say(chat, "refund, track, teleport and refund").done()["waiting"]
    assert len(waiting) == 2 and service.counts == (1, 1)
    for call, counts in zip(waiting, [(1, 2), (2, 3)], strict=True):
        path = f"{chat}/calls/{call['key']}/decision"
        client.send("POST", path, {"approved": True}, by=service.staff).done()
        assert service.counts == counts


def test_events_cross_workers_and_resume_where_the_client_stopped(service):
    first, second = service.on_both_workers()
    chat = first.new_chat()
    live = second.send("GET", f"{chat}/events").events()
    first.say(chat, "One", "k1").done()
    seen = [next(live), next(live)]
    second.connection.close()
    first.say(chat, "Two", "k2").done()
    resumed = service.client().send("GET", f"{chat}/events?after=0", Last_Event_ID=seen[-1]["id"])
    seen += (event for _, event in zip(range(6), resumed.events(), strict=False))
    assert [event.get("text", event["type"]) for event in seen] == [
        *("One", "turn_started", "Re: One", "turn_ended"),
        *("Two", "turn_started", "Re: Two", "turn_ended"),
    ]
    newest = first.get(f"{chat}/messages?last=3")
    oldest = first.get(f"{chat}/messages?last=3&cursor={newest['cursor']}")
    paged = [{**each, "id": each["version"]} for each in oldest["messages"] + newest["messages"]]
    assert paged == [event for event in seen if event["type"] == "message"]
    assert len(newest["messages"]) == 3 and oldest["cursor"] is None


def test_to_another_user_or_tenant_a_chat_does_not_exist(service):
    client = service.client()
    chat = client.new_chat()
    client.say(chat, "Hello").done()
    others = token(service.tenant, "bob"), token("x", "alice"), token("x", "alice", staff=True)
    for by in others:
        for method, path in [("GET", "/messages"), ("GET", "/events"), ("DELETE", "")]:
            missing = client.send(method, f"/chats/missing{path}", by=by).answer()
            assert client.send(method, chat + path, by=by).answer() == missing and missing[0] == 404
        assert client.say(chat, "Hello", by=by).answer() == missing
        assert client.get("/chats", by=by)["chats"] == client.get("/usage", by=by) == []
    for by in (service.alice, service.staff):
        [row] = client.get("/usage", by=by)
        assert (row["calls"], row["input_tokens"], row["output_tokens"]) == (1, 10, 5)

    def view(by):
        basic = f"Basic {base64.b64encode(f':{by}'.encode()).decode()}"
        page = f"/viewer{chat.replace('chats', 'sessions')}"
        status, text = client.send("GET", page, Authorization=basic).answer()
        return status, "Re: Hello" in text

    assert view(service.staff) == (200, True)
    refused = [view(by) for by in ("", service.alice, others[2])]
    assert refused == [(401, False), (403, False), (404, False)]


def test_identity_cannot_be_claimed_and_bad_input_is_refused(service):
    client, alice = service.client(), (service.tenant, "alice")
    chat = client.new_chat()
    unsigned = jwt.encode(
        jwt.decode(service.alice, options={"verify_signature": False}), "", "none"
    )
    wrong = token(*alice, secret="x" * 32), token(*alice, exp=1), token(*alice, aud="other")
    for by in ("alice", unsigned, *wrong):
        assert client.send("GET", "/chats", by=by).answer()[0] == 401
    assert client.send("GET", "/chats", Authorization="", X_User="alice").answer()[0] == 401
    assert client.send("POST", f"{chat}/turns", {"text": "No key"}).refusal() == (
        400,
        "invalid_argument",
    )
    for text in ("", "x" * 20_001, 17, "\ud800"):
        assert client.say(chat, text).refusal() == (400, "invalid_argument")
    assert client.say(chat, "Hello", "k" * 300).refusal() == (400, "invalid_argument")
    assert client.send("GET", f"{chat}/messages?cursor=x").refusal() == (400, "invalid_argument")
    for id in ("x", "99"):
        resumed = client.send("GET", f"{chat}/events", Last_Event_ID=id)
        assert resumed.refusal() == (400, "invalid_argument")
    assert client.texts(chat) == [] and service.counts == (0, 0)


@pytest.mark.parametrize("during", ["model", "tool"])
def test_a_user_erased_in_the_middle_of_a_turn_stays_erased(service, during):
    first, second = service.on_both_workers()
    namesake = token(f"{service.tenant}-2", "alice")
    chat, theirs = first.new_chat(), first.new_chat(by=namesake)
    first.say(theirs, "Hello", by=namesake).done()
    tab = service.client().send("GET", f"{chat}/events").events()
    gate = service.stop_at(during)
    first.say(chat, "track 4111")
    gate.wait()
    assert next(tab)["text"] == "track 4111"
    assert second.send("DELETE", "/me").answer()[0] == 204
    gate.opened.set()
    assert [*first.events()][-1]["code"] == "session_not_found"
    assert [*tab][-1]["whole"]
    assert second.say(chat, "track 4111").refusal() == (404, "session_not_found")
    assert service.counts == (2, int(during == "tool")) and second.get("/chats")["chats"] == []
    assert not re.search("4111|alice|shop", repr(service.ledger().events()))
    [row] = second.get("/usage", by=service.staff)
    assert (row["calls"], row["input_tokens"], row["output_tokens"]) == (1, 10, 5)
    assert second.send("DELETE", chat).answer() == second.send("DELETE", "/chats/never").answer()
    assert len(second.get(f"{theirs}/messages", by=namesake)["messages"]) == 2


@pytest.mark.long
def test_it_starts_on_sqlite_with_a_scripted_model_and_tokens_of_its_own(tmp_path):
    clean = {name: value for name, value in os.environ.items() if not name.startswith("SERVICE_")}
    with subprocess.Popen(
        [sys.executable, "-m", "examples.service"],
        env=clean | {"PYTHONPATH": str(ROOT), "SERVICE_PORT": "0"},
        stdout=subprocess.PIPE,
        text=True,
    ) as server:
        try:
            printed = dict(server.stdout.readline().strip().split("=") for _ in range(4))
            host, port = printed["URL"].removeprefix("http://").split(":")
            client = Client(int(port), printed["ALICE"])
            with closing(client.connection):
                chat = client.new_chat()
                [call] = client.say(chat, "Refund order 17").done()["waiting"]
                path = f"{chat}/calls/{call['key']}/decision"
                client.send("POST", path, {"approved": True}, by=printed["STAFF"])
                assert client.reply() == "Order 17 is refunded." and host == "127.0.0.1"
        finally:
            server.terminate()
    assert (tmp_path / ".turnledger/service.db").exists()
