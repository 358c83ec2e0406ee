"""A provider on loopback, for the real `anthropic` and `openai` SDKs to talk to.

    with ProviderServer() as server:
        server.queue(Failure(429, body), Said("Hello."), "Plain text will do.")
        create = server.create("anthropic")     # also .stream(format), and asynchronous=True
        create(model="m", max_tokens=9, messages=[...])
        server.requests                         # the JSON bodies received

Each request takes the next queued answer. When none is left, `handler(format, request)` gives it,
and with no handler the request gets a 500. An answer is one of:

- a `Said` or a string: a reply in the endpoint's format, streamed if the request asks for that;
- a dict: the JSON of a 200;
- `Failure(status, body)`;
- `Events(events)`: a stream, such as `reply_events(format, said)` or a part of it. With
  `broken=True` the connection then drops, and the SDK raises; otherwise the stream just ends.
"""

import json
import ssl
import threading
from collections import deque
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import anthropic
import httpx2
import openai

from support.provider_events import events_of
from support.provider_replies import Call, Said, reply_body, reply_events

# The server speaks plain HTTP, and a client would spend 40 ms on loading certificates.
_NO_ROOTS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)

__all__ = [
    "Call",
    "Events",
    "Failure",
    "ProviderServer",
    "Said",
    "events_of",
    "least_request",
    "reply_body",
    "reply_events",
]

PATHS = {
    "/v1/messages": "anthropic",
    "/v1/chat/completions": "openai-chat",
    "/v1/responses": "openai-responses",
}


class Failure(NamedTuple):
    """`body` is sent as JSON, or as it is if it is text."""

    status: int
    body: object


class Events(NamedTuple):
    events: list[dict]
    broken: bool = False


def least_request(format):
    """The fewest arguments that the format's SDK method takes."""
    key = "input" if format == "openai-responses" else "messages"
    required = {"max_tokens": 64} if format == "anthropic" else {}
    return {"model": "test-model", key: [{"role": "user", "content": "Hello."}], **required}


class ProviderServer:
    def __init__(self, handler=None):
        self.handler = handler
        self.requests = []
        self._answers = deque()
        self._clients = {}

    def __enter__(self):
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._http.provider = self
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        self._thread = threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        for client in self._clients.values():
            client.close()
        self._http.shutdown()
        self._http.server_close()
        self._thread.join()

    def queue(self, *answers):
        self._answers.extend(answers)

    def client(self, format, *, asynchronous=False):
        """The format's real SDK client, which never retries and takes no proxy.

        An asynchronous client is new each time, since it belongs to one event loop.
        """
        sdk, name, url = (openai, "OpenAI", f"{self.url}/v1")
        if format == "anthropic":
            sdk, name, url = (anthropic, "Anthropic", self.url)
        if not asynchronous and name in self._clients:
            return self._clients[name]
        prefix = "Async" if asynchronous else ""
        http = getattr(httpx2, f"{prefix}Client")(trust_env=False, verify=_NO_ROOTS)
        client = getattr(sdk, prefix + name)(
            base_url=url, api_key="unused", max_retries=0, timeout=30, http_client=http
        )
        return client if asynchronous else self._clients.setdefault(name, client)

    def create(self, format, *, asynchronous=False):
        """The SDK's `create` method for the format."""
        return self._resource(format, asynchronous).create

    def stream(self, format, *, asynchronous=False):
        """The SDK's `stream` method for the format, which returns a context manager."""
        return self._resource(format, asynchronous).stream

    def _resource(self, format, asynchronous):
        client = self.client(format, asynchronous=asynchronous)
        if format == "anthropic":
            return client.messages
        return client.chat.completions if format == "openai-chat" else client.responses

    def _answer(self, format, request):
        self.requests.append(request)
        if self._answers:
            answer = self._answers.popleft()
        elif self.handler:
            answer = self.handler(format, request)
        else:
            answer = Failure(500, {"error": {"message": "The test queued no answer."}})
        if not isinstance(answer, Said | str):
            return answer
        if request.get("stream"):
            return Events(reply_events(format, answer))
        return reply_body(format, answer)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        format = PATHS.get(self.path.partition("?")[0])
        if format is None:
            answer = Failure(404, {"error": {"message": f"There is no {self.path}."}})
        else:
            answer = self.server.provider._answer(format, request)
        # A client may hang up as soon as it has seen enough.
        with suppress(ConnectionError):
            if isinstance(answer, Events):
                self._send_events(format, answer)
            else:
                self._send(*(answer if isinstance(answer, Failure) else (200, answer)))

    def _begin(self, status, headers):
        self.send_response(status)
        for name, value in (headers | {"Connection": "close"}).items():
            self.send_header(name, str(value))
        self.end_headers()

    def _send(self, status, body):
        is_text = isinstance(body, str)
        data = (body if is_text else json.dumps(body)).encode()
        kind = "text/html" if is_text else "application/json"
        self._begin(status, {"Content-Type": kind, "Content-Length": len(data)})
        self.wfile.write(data)

    def _send_events(self, format, answer):
        self._begin(200, {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"})
        for event in answer.events:
            name = "" if format == "openai-chat" else f"event: {event.get('type', 'error')}\n"
            self._send_chunk(f"{name}data: {json.dumps(event)}\n\n")
        if not answer.broken:
            if format == "openai-chat":
                self._send_chunk("data: [DONE]\n\n")
            self._send_chunk("")

    def _send_chunk(self, text):
        data = text.encode()
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def log_message(self, *_):
        pass
