"""`make service`: one worker on loopback, with tokens to try it with."""

import os
import secrets
import socket
from contextlib import suppress

import uvicorn

from .identity import Caller, Tokens
from .settings import build

CALLERS = {
    "ALICE": Caller("acme", "alice"),
    "STAFF": Caller("acme", "sam", is_staff=True),
    "BOB": Caller("globex", "bob"),
}

listener = socket.create_server(("127.0.0.1", int(os.environ.get("SERVICE_PORT", "8480"))))
print("URL=http://{}:{}".format(*listener.getsockname()), flush=True)
if "SERVICE_SECRET" not in os.environ:  # Tokens for a real secret must not end up in a log.
    secret = os.environ["SERVICE_SECRET"] = secrets.token_urlsafe(32)
    for name, caller in CALLERS.items():
        print(f"{name}={Tokens(secret).issue(caller)}", flush=True)
with suppress(KeyboardInterrupt):
    uvicorn.Server(uvicorn.Config(build())).run([listener])
