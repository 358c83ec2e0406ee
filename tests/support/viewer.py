"""Ways to visit the viewer: in process, or through a server on loopback."""

import html
import re
from contextlib import contextmanager
from threading import Thread

from starlette.testclient import TestClient

from turnledger import create_viewer
from turnledger.web import server

TOKEN = "a-token-for-these-tests"


def visitor(ledger, address="http://localhost", **options):
    """It opens no socket, whatever the address."""
    return TestClient(create_viewer(ledger, **options), base_url=address)


def words(response):
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", response.text)).split())


def links(response, text=None):
    found = re.findall(r'<a [^>]*?href="([^"]*)"[^>]*>([^<]*)', response.text)
    return [html.unescape(url) for url, said in found if text in (None, said)]


def versions(response):
    return [int(version) for version in re.findall(r' id="v(\d+)"', response.text)]


@contextmanager
def served(app):
    with server.listen("127.0.0.1", 0) as listener:
        running = server.Server(app)
        thread = Thread(target=running.run, args=([listener],))
        thread.start()
        try:
            yield server.url_of(listener)
        finally:
            running.should_exit = True
            thread.join()
