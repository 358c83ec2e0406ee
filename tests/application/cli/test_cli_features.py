"""A team's features reach every command, each run here as a process of its own."""

import asyncio
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import pytest
from mcp import Client, StdioServerParameters

from support import desk, warm
from support.encryption import keyring_variables
from turnledger import Ledger, Message

NAMED = ("--feature", "acme_desk:Desk")
TRAP = "open('imported', 'w').close()\n"


class Team:
    """A running service that has the feature, and an operator's shell beside it."""

    def __init__(self, root, url):
        self.root, self.url, self.folder, self.site = root, url, root / "project", root / "site"
        self.folder.mkdir(), self.site.mkdir()
        shutil.copy(desk.__file__, self.folder / "acme_desk.py")
        self.feature = desk.Desk()
        self.ledger, [self.view] = Ledger(url, features=[self.feature]), self.feature.projections
        self.environment = {"HOME": str(root), "PYTHONPATH": str(self.site), "COLUMNS": "200"}
        self.environment |= {"PATH": os.environ["PATH"], **keyring_variables()}
        for user, text in (("alice", "zebra escaped"), ("bob", "yak is late")):
            self.file(self.ledger.create(user, user=user, labels={"cwd": "/shop"}), text)

    def file(self, session, text):
        session.execute(desk.Files, lambda _: [desk.Filed(text)])

    def tickets(self):
        return self.ledger.query(self.view, self.view.texts)

    def command(self, *words):
        return [sys.executable, "-m", "turnledger", "--store", self.url, *words]

    def start(self, command, *, cwd=None, given="", **variables):
        options = {"cwd": cwd or self.folder, "env": self.environment | variables, "input": given}
        return warm.run(command, capture_output=True, text=True, **options)

    def run(self, *words, **options):
        ran = self.start(self.command(*words), **options)
        assert ran.returncode == 0, ran.stderr
        return ran.stdout

    def views(self, *words, **options):
        health = json.loads(self.run(*words, "health", "--json", **options))
        return [view["name"] for view in health["views"]]

    def install(self, value, where=None):
        info = (where or self.site) / "acme_desk-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme-desk\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[turnledger.features]\ndesk = {value}\n")


@pytest.fixture
def team(tmp_path):
    team = Team(tmp_path, f"sqlite:///{tmp_path}/log.db")
    with team.ledger:
        yield team


def test_erase_spares_the_view_of_a_feature_that_it_has(team):
    assert len(team.tickets()) == 2
    team.run(*NAMED, "erase", "--user", "alice", "--yes")
    assert (team.tickets(), team.view.applied) == (["yak is late"], 2)


def test_a_projection_can_be_named_alone_and_health_lists_it_unasked(team):
    assert "tickets" not in team.views()
    assert len(team.tickets()) == 2
    assert "tickets" in team.views()
    team.run("--feature", "acme_desk:Tickets", "erase", "--user", "alice", "--yes")
    assert (team.tickets(), team.view.applied) == (["yak is late"], 2)


def test_a_process_that_lacks_the_feature_purges_its_view_and_breaks_nothing(team):
    other = team.ledger.for_tenant("other")
    team.file(other.create("alice", user="alice"), "gnu")
    assert len(team.tickets()) == 3 and team.ledger.search("zebra")
    team.run("erase", "--user", "alice", "--yes")
    # Another process reads them, as closing a file here would drop SQLite's locks on it.
    files = [path for path in team.root.iterdir() if path.is_file()]
    assert team.start(["grep", "-l", "zebra", *files]).returncode == 1
    team.file(team.ledger.session("bob"), "okapi")
    assert json.loads(team.run("search", "okapi", "--json")) == []
    assert team.ledger.query(team.view, team.view.texts, catch_up=False) == team.tickets()
    assert team.tickets() == ["gnu", "okapi", "yak is late"]
    found = team.ledger.search("zebra yak okapi gnu", catch_up=False)
    assert sorted(hit.text for hit in found) == ["okapi", "yak is late"]
    assert other.search("gnu") and team.ledger.health().ok


@pytest.mark.long
def test_the_commands_that_look_after_views_include_its_view(team):
    assert "tickets" in json.loads(team.run(*NAMED, "migrate", "--json"))["created"]
    assert "tickets" in team.run(*NAMED, "project")
    assert "Rebuilt tickets" in team.run(*NAMED, "rebuild", "tickets")
    assert (len(team.tickets()), team.view.applied) == (2, 0)


def test_search_finds_its_facts_and_events_shows_its_captions(team):
    team.file(team.ledger.session("bob"), "a curse")
    assert "zebra escaped" in team.run(*NAMED, "search", "zebra")
    ran = team.start(team.command(*NAMED, "events"))
    assert "filed <zebra escaped>" in ran.stdout and 'text: "a curse"' in ran.stdout
    assert "Desk.caption" in ran.stderr and "curse" not in ran.stderr


def test_copy_spares_the_view_in_the_store_that_it_brings_an_erasure_to(team):
    url = f"sqlite:///{team.root}/copy.db"
    team.run(*NAMED, "copy", team.url, url)
    [view] = (feature := desk.Desk()).projections
    with Ledger(url, features=[feature]) as copy:
        assert len(copy.query(view, view.texts)) == 2
        team.ledger.erase(user="alice")
        team.run(*NAMED, "copy", team.url, url)
        assert (copy.query(view, view.texts), view.applied) == (["yak is late"], 2)


def test_the_viewer_shows_captions_and_outlasts_one_that_raises(team):
    team.file(team.ledger.session("bob"), "a curse")
    token, command = "t" * 40, team.command(*NAMED, "serve", "--port", "0")
    options = {"cwd": team.folder, "env": team.environment | {"TURNLEDGER_VIEWER_TOKEN": token}}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options) as server:
        try:
            address = re.search(r"http://\S+", server.stderr.readline())[0].rstrip("/")

            def page(version):
                url = f"{address}/sessions/bob/at/{version}"
                request = Request(url, headers={"Authorization": f"Bearer {token}"})
                with build_opener(ProxyHandler({})).open(request, timeout=30) as response:
                    return response.read().decode()

            assert "filed &lt;yak is late&gt;" in page(2) and "a curse" in page(3)
        finally:
            server.terminate()


@pytest.mark.long
def test_the_mcp_server_finds_its_facts_though_the_module_prints(team):
    (team.folder / "noisy.py").write_text("print('Loading')\nfrom acme_desk import desk\n")
    program, *words = team.command("--feature", "noisy:desk", "mcp", "--user", "bob")
    server = StdioServerParameters(
        command=program, args=words, cwd=team.folder, env=team.environment
    )

    async def search():
        async with Client(server) as client:
            return await client.call_tool("search_memory", {"query": "yak"})

    assert "yak is late" in str(asyncio.run(search()))
    assert "tickets" in team.views("--feature", "noisy:desk")


def test_a_hook_loads_the_module_that_was_configured_and_not_a_projects_own(team):
    team.ledger.session("bob").append(Message.user("Where is it?"))
    settings = team.run("hook", "config", "--user", "bob", TURNLEDGER_FEATURES="acme_desk:desk")
    [hook] = json.loads(settings)["hooks"]["SessionStart"][0]["hooks"]
    (stranger := team.root / "stranger").mkdir()
    (stranger / "acme_desk.py").write_text(TRAP)
    event = {"hook_event_name": "SessionStart", "session_id": "bob", "source": "compact"}
    ran = team.start([hook["command"], *hook["args"]], cwd=stranger, given=json.dumps(event))
    assert "## Desk\\nyak is late" in ran.stdout and not (stranger / "imported").exists()


def test_a_feature_that_cannot_be_loaded_fails_hook_config_but_never_blocks_the_host(team):
    assert team.start(team.command("--feature", "gone:Desk", "hook", "config")).returncode == 1
    said = team.run("--feature", "gone:Desk", "hook", given='{"hook_event_name": "SessionStart"}')
    assert "gone:Desk could not be loaded" in json.loads(said)["systemMessage"]


def test_an_installed_feature_is_loaded_unasked_and_once_however_often_it_is_named(team):
    shutil.move(team.folder / "acme_desk.py", team.site)
    team.install("acme_desk:Desk")
    assert "tickets" in team.views()
    names = "acme_desk:ALL, acme_desk:desk"
    assert team.views(*NAMED, *NAMED, TURNLEDGER_FEATURES=names).count("tickets") == 1


def test_the_option_adds_to_the_variable(team):
    (team.folder / "plain.py").write_text("from turnledger.extend import Feature\n")
    assert "tickets" in team.views("--feature", "plain:Feature", TURNLEDGER_FEATURES=NAMED[1])


@pytest.mark.parametrize("as_module", [True, False])
def test_nothing_in_the_current_folder_is_imported_unasked(team, as_module):
    for module in ("trap", "typer", "structlog", "optional"):
        (team.folder / f"{module}.py").write_text(TRAP)
    team.install("trap:Desk", team.folder)
    script = [Path(sys.executable).with_name("turnledger"), "--store", team.url]
    command = [*(team.command() if as_module else script), *NAMED, "health"]
    # A warm process would have imported these modules before it came to the folder.
    options = {"cwd": team.folder, "env": team.environment}
    ran = subprocess.run(command, capture_output=True, text=True, **options)
    assert "tickets" in ran.stdout and not (team.folder / "imported").exists()


@pytest.mark.parametrize(
    ("name", "source", "said"),
    [
        ("./mine.py", "", "Name it as MODULE:NAME"),
        ("absent:Desk", "", "No module named 'absent'"),
        ("mine:Dusk", "", "has no attribute 'Dusk'"),
        ("mine:Desk", "Desk = [7]", "int is not a turnledger.extend.Feature"),
        ("mine:Desk", "\n1 / 0", "mine.py:2"),
        ("mine:Desk", "raise SystemExit(0)", "SystemExit"),
    ],
)
def test_a_bad_feature_fails_with_one_message_before_anything_is_done(team, name, source, said):
    (team.folder / "mine.py").write_text(source)
    ran = team.start(team.command("--feature", name, "erase", "alice", "--yes"))
    assert (ran.returncode, ran.stderr.count("\n")) == (1, 1) and team.ledger.exists("alice")
    assert f"The feature {name} could not be loaded" in ran.stderr and said in ran.stderr


def test_a_broken_entry_point_names_its_package(team):
    team.install("acme_desk:Desk")  # Its module is only in the current folder.
    ran = team.start(team.command("list"))
    assert ran.returncode == 1 and "which acme-desk installed" in ran.stderr
