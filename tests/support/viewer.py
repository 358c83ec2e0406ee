"""Ways to visit the viewer: in process, or through a server on loopback."""

import html
import os
import re
import subprocess
import sys
from contextlib import contextmanager
from threading import Thread

from starlette.testclient import TestClient

from turnledger import create_viewer
from turnledger.web.app import Server, listen, url_of

TOKEN = "a-token-for-these-tests"


def visitor(ledger, address="http://localhost", **options):
    """It opens no socket, whatever the address."""
    return TestClient(
        create_viewer(ledger, **options or {"hosts": ["localhost"]}), base_url=address
    )


def words(response):
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", response.text)).split())


def links(response, text=None):
    found = re.findall(r'<a [^>]*?href="([^"]*)"[^>]*>([^<]*)', response.text)
    return [html.unescape(url) for url, said in found if text in (None, said)]


def versions(response):
    return [int(version) for version in re.findall(r' id="v(\d+)"', response.text)]


@contextmanager
def serving(url):
    """The address that `turnledger serve` prints when it is given no token."""
    command = [sys.executable, "-m", "turnledger", "--store", url, "serve", "--port", "0"]
    environment = {**os.environ, "TURNLEDGER_VIEWER_TOKEN": ""}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield re.search(r"http://\S+", process.stderr.readline())[0]
        finally:
            process.terminate()
        assert process.stderr.read() == ""


@contextmanager
def served(app):
    with listen("127.0.0.1", 0) as listener:
        running = Server(app)
        thread = Thread(target=running.run, args=([listener],))
        thread.start()
        try:
            yield url_of(listener)
        finally:
            running.should_exit = True
            thread.join()
