"""Finds a real endpoint, or starts llama-server. CONTRIBUTING.md lists the variables."""

import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx2
import pytest

HOW = (
    "Set TURNLEDGER_LIVE_GGUF to a GGUF model file, with llama-server on PATH or named in "
    "TURNLEDGER_LIVE_SERVER. Or set TURNLEDGER_LIVE_URL to a running endpoint, with its true "
    "context size in TURNLEDGER_LIVE_WINDOW."
)
LONGEST_START = 120


@dataclass(frozen=True)
class Endpoint:
    url: str
    window: int
    model: str
    key: str
    is_ours: bool = False


def setting(name, default=None):
    return os.environ.get(f"TURNLEDGER_LIVE_{name}") or default


def stop(reason):
    pytest.exit(f"{reason} {HOW}", returncode=1)


@pytest.fixture(scope="session")
def endpoint(tmp_path_factory):
    url, window = setting("URL"), setting("WINDOW", "" if setting("URL") else "1024")
    if not window.isdecimal():
        stop("TURNLEDGER_LIVE_WINDOW is not a number of tokens.")
    rest = int(window), setting("MODEL", "local"), setting("KEY", "none")
    if url:
        yield Endpoint(url.rstrip("/").removesuffix("/v1"), *rest)
    else:
        with llama_server(window, tmp_path_factory.mktemp("llama") / "server.log") as url:
            yield Endpoint(url, *rest, is_ours=True)


@contextmanager
def llama_server(window, log):
    program, model = shutil.which(setting("SERVER", "llama-server")), setting("GGUF")
    if not model or not Path(model).is_file():
        stop(f"There is no file {model}." if model else "There is no model to test against.")
    if not program:
        stop("llama-server was not found.")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    # Slots would divide the context between them.
    command = [program, "-m", model, "-c", window, "-np", "1", "-t", setting("THREADS", "2")]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    command += ["--jinja", "--chat-template-file", str(Path(__file__).with_name("strict.jinja"))]
    with log.open("wb") as out, subprocess.Popen(command, stdout=out, stderr=out) as server:
        try:
            url = f"http://127.0.0.1:{port}"
            if not becomes_ready(server, url):
                said = log.read_text(errors="replace")[-2000:]
                pytest.exit(f"llama-server did not start:\n{said}", returncode=1)
            yield url
        finally:
            server.kill()


def becomes_ready(server, url):
    deadline = time.monotonic() + LONGEST_START
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(httpx2.TransportError):
            if httpx2.get(f"{url}/health", trust_env=False).status_code == 200:
                return True
        time.sleep(0.2)
    return False
