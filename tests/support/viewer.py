"""Ways to visit the viewer: in process, or through a server on loopback."""

import html
import os
import random
import re
import subprocess
import sys
from contextlib import contextmanager
from threading import Thread

from starlette.testclient import TestClient

from support import warm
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
    with warm.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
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


AWKWARD = [
    *("2*3*4", "a/*.log b/*.log", "src/__init__.py", "- 500", "+ 20", "* 3", "> 5", "# of rows"),
    *("2**3**4", "f(**a, **b)", "**/*.py **/*.js", "rm *tmp*", "_private_", "~~5~~", "07) x"),
    *(
        "C:\\*\\_x\\[1]",
        "&lt; &#65;",
        "<b>x</b>",
        "a[i](j)",
        "![x](y 't')",
        "[a]: http://localhost",
    ),
    *("a  b", "    indented", "x\n===", "---", "a | b\n- | -", "A=`date`", "it`s and it`s"),
]
_OTHERS = [
    *("**bold words**", "`some code`", "*stress*", "http://localhost/a", "\n|a|b|\n|-|-|\n|1|2|\n"),
    *("\n```py\nx\n```\n", "\r\n", "\r", "\t", "\0", "\x1b[2J", "\x85", "\xa0", "\xad", "\u2028"),
    *("\u202e", "\u2067", "\u200f", "\u061c", "\ufeff", "\u200d", "\U000e0041", "\\u202e", "שלום"),
    *"*`_|#>-\\\"'<&",
]


def awkward_texts(count, seed=0):
    choose = random.Random(seed)
    for _ in range(count):
        pieces = choose.choices([*AWKWARD, *_OTHERS], k=choose.randint(1, 9))
        gaps = choose.choices(["", " ", " ", "  ", "\n", "\n\n"], k=len(pieces))
        yield "".join(gap + piece for gap, piece in zip(gaps, pieces, strict=True)) + gaps[0]
