import re
import signal
import subprocess
import sys
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from support.viewer import TOKEN, serving
from turnledger.cli.demo import inquiry
from turnledger.web import app

STARTS_LIGHT = """
import sys
from turnledger.cli import main
assert not {"starlette", "jinja2", "uvicorn", "turnledger.web"} & set(sys.modules)
main()
"""


def test_serve_alone_loads_the_web_stack_and_it_logs_no_request(on_disk, url, monkeypatch):
    on_disk.create("chat-42")
    monkeypatch.setenv("TURNLEDGER_VIEWER_TOKEN", TOKEN)
    command = [sys.executable, "-c", STARTS_LIGHT, "--store", url, "serve", "--port", "0"]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            port = re.search(r"http://127\.0\.0\.1:(\d+)/ ", process.stdout.readline())[1]
            with closing(HTTPConnection("127.0.0.1", int(port))) as connection:
                connection.request("GET", "/", headers={"Authorization": f"Bearer {TOKEN}"})
                assert b"chat-42" in connection.getresponse().read()
        finally:
            process.send_signal(signal.SIGINT)
        assert (process.stdout.read(), process.wait()) == ("", 0)


def test_each_start_of_serve_has_a_token_of_its_own(on_disk, url):
    on_disk.create("chat-42")

    def status(address, query):
        with closing(HTTPConnection(urlsplit(address).netloc)) as connection:
            connection.request("GET", f"/sessions/chat-42?{query}")
            return connection.getresponse().status

    with serving(url) as first, serving(url) as second:
        queries = ["", urlsplit(first).query, urlsplit(second).query]
        assert [status(second, query) for query in queries] == [401, 401, 303]


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "audit.example"])
def test_serve_refuses_any_other_address_without_a_token(cli, on_disk, monkeypatch, host):
    monkeypatch.delenv("TURNLEDGER_VIEWER_TOKEN", raising=False)
    monkeypatch.setattr(app, "listen", lambda *where: pytest.fail("It would have listened."))
    ran = cli("serve", "--host", host)
    assert (ran.status, "TURNLEDGER_VIEWER_TOKEN" in ran.err) == (1, True)


def test_serve_creates_no_store(cli, path):
    assert cli("serve").status == 1 and not path.exists()


def test_a_taken_port_is_one_message(cli, on_disk):
    with app.listen("127.0.0.1", 0) as taken:
        ran = cli("serve", "--port", taken.getsockname()[1])
    assert (ran.status, "Choose another" in ran.err) == (1, True)


def test_an_exported_page_is_whole_and_refers_only_to_itself(cli, on_disk):
    inquiry.run(on_disk, "demo")
    page = cli("export", "demo-inquiry", "--html").out
    assert cli("export", "demo-inquiry", "-o", "page.html").status == 0
    assert Path("page.html").read_text("utf-8") == page == on_disk.html("demo-inquiry")
    targets = set(re.findall(r'(?:href|src)="(?!data:)([^"]*)"', page))
    assert targets and targets <= {f"#{id}" for id in re.findall(r' id="([^"]*)"', page)}
    assert "<script" not in page and "cycle 159" in page
    assert cli("export", "demo-inquiry", "--html", "--json").status == 2


def test_a_missing_extra_is_answered_with_its_install_command(cli, on_disk, monkeypatch):
    on_disk.create("s")
    monkeypatch.setitem(sys.modules, "starlette", None)
    for name in [name for name in sys.modules if name.startswith("turnledger.web")]:
        monkeypatch.delitem(sys.modules, name)
    for ran in (cli("serve"), cli("export", "s", "--html")):
        assert ran.err == "The viewer needs starlette. Install it:  pip install 'turnledger[web]'\n"
