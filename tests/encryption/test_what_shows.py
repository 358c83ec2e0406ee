"""No file or dump of an encrypted store has what users said, and every answer is as without."""

import os
import re
import subprocess
from base64 import b64encode
from pathlib import Path

import pytest
from sqlalchemy import Column, Integer, select

from support.conversation import assistant, calls, result, sql, turns, user
from support.embedder import Topics
from support.encryption import MASTER
from support.postgres import program
from turnledger import Ledger, Message, ToolCall, Usage
from turnledger.extend import Projection, SecretBytes, SecretText, message_of
from turnledger_projections.columns import digest
from turnledger_projections.search import memory_index

WORDS = (  # noqa: SIM905
    "mktext mktitle mklabel mkvalue mkuser mkactor mkkey mkspeaker mktool mkargument mkresult "
    "mkfact mkarea mktopic mknote mkgoal mkreason mkheld mklong mkclaimer mkrelabel"
).split()


class Said(Projection):
    """A team's own view, written as the manual says."""

    name = "said"

    def __init__(self):
        self.rows = self.table(
            "rows",
            Column("position", Integer, primary_key=True),
            Column("actor", SecretText, index=True),
            Column("text", SecretBytes),
        )

    def apply(self, connection, events):
        for event in events:
            if message := message_of(event):
                row = {"position": event.position, "actor": event.actor}
                connection.execute(self.rows.insert(), row | {"text": message.text.encode()})

    def by(self, actor):
        c = self.rows.c
        query = select(c.actor, c.text).where(c.actor.in_([actor])).order_by(c.position)
        return lambda connection: list(map(tuple, connection.execute(query)))


def tell(ledger):
    ledger = ledger.acting_as("mkactor")
    session = ledger.create("s", user="mkuser", title="mktitle", labels={"mklabel": "mkvalue"})
    session.append(Message.user("mktext zebra refund", name="mkspeaker"), key="mkkey")
    call = ToolCall("c1", "mktool", '{"city": "mkargument"}')
    usage = Usage(input_tokens=5, output_tokens=2)
    session.append(Message.assistant("", tool_calls=[call], model="m1", usage=usage))
    session.append(result("c1", "mkresult"), assistant("mklong " * 2000), *turns(3))
    session.remember("mkfact about a horse", area="mkarea", key="mktopic", shared=True)
    session.checkpoint(goal="mkgoal")
    session.compact(keep_turns=1)
    session.fork("f").label({"mkrelabel": "mkvalue"})
    ledger.create("claimed").append(user("mktext train"), calls("c2"), result("c2"))
    ledger.session("claimed", user="mkclaimer")
    ledger.work("w", user="mkuser").note("issues", "mknote")
    ledger.create("gone", user="mkuser").append(user("mktext"))
    ledger.erase(session_id="gone", reason="mkreason")
    ledger.erase(session_id="claimed", versions=[1], reason="mkreason")
    ledger.preserve(user="mkuser", reason="mkheld")


def ask(ledger, view):
    queries = ("mktext", "zebras", '"zebra refund"', "horse pony", "mkspeaker mkresult", "q1 a2")
    filters = ({}, {"user": "mkuser"}, {"labels": {"mklabel": "mkvalue"}}, {"session_id": "f"})
    lists = ({}, {"user": "mkclaimer"}, {"labels": {"mkrelabel": ""}}, *filters[1:3])
    return [
        [ledger.search(query, **where) for query in queries for where in filters],
        [list(ledger.sessions(**where)) for where in lists],
        [ledger.knowledge(user=name) for name in ("mkuser", "mkclaimer", None)],
        str(ledger.briefing(user="mkuser")),
        [(entry.version, entry.message) for entry in ledger.transcript("f")],
        [event.hash for event in ledger.events()],
        ledger.usage(by=("model", "user")),
        [list(ledger.tool_calls(name="mktool")), list(ledger.for_user("mkclaimer").tool_calls())],
        ledger.query(view, view.by("mkactor")),
    ]


def stored(url, tmp_path, request):
    found = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    found += os.fsencode(" ".join(map(str, tmp_path.rglob("*"))))
    if url.startswith("postgres"):
        server = request.getfixturevalue("postgres_server")
        dump = [program("pg_dump"), "--schema", url.rpartition("=")[2], "--dbname", server.url]
        dumped = subprocess.run(dump, check=True, capture_output=True).stdout
        binary = (bytes.fromhex(run.decode()) for run in re.findall(rb"\\x([0-9a-f]+)", dumped))
        found += dumped + b"".join(binary)
    return found


def marks_in(content):
    """Each word as it is or in base64, a digest that would confirm a guess, and a vector."""
    found = {word for word in WORDS if word.encode() in content}
    for word in WORDS:
        forms = [b64encode(b"." * shift + word.encode() + b"..")[4:-4] for shift in range(3)]
        found |= {word} if any(len(form) >= 8 and form in content for form in forms) else set()
        guesses = digest("default", word), digest("", word)
        found |= {"a digest"} if any(guess in content for guess in guesses) else set()
    return found | ({"a vector"} if bytes.fromhex("f304353f" * 2) in content else set())


@pytest.mark.parametrize("is_locked", [True, False], ids=["encrypted", "plain"])
def test_no_word_can_be_read_in_any_file_or_dump(
    durable_url, keyring, tmp_path, request, is_locked
):
    view = Said()
    options = {"projections": [view], "embedder": Topics(), "search_tool_output": True}
    with Ledger(durable_url, keyring=keyring if is_locked else None, **options) as ledger:
        tell(ledger)
        ask(ledger, view)
        assert not any(status.error or status.lag for status in ledger.project())
        found = stored(durable_url, tmp_path, request)  # While the write-ahead logs are there.
    assert marks_in(found) == (set() if is_locked else {*WORDS, "a digest", "a vector"})
    assert MASTER not in found


@pytest.mark.long
@pytest.mark.parametrize(
    ("store", "embedder", "few"),
    [("memory", Topics(), 5000), ("sqlite", None, 0), ("postgres", Topics(), 0)],
)
def test_an_encrypted_copy_has_the_same_hashes_and_gives_the_same_answers(
    store, request, keyring, embedder, few, monkeypatch
):
    monkeypatch.setattr(memory_index, "FEW_PASSAGES", few)  # Past these, the index picks.
    url = request.getfixturevalue(f"{store}_url")
    views = Said(), Said()
    with (
        Ledger("memory://", projections=views[:1], embedder=embedder) as plain,
        Ledger(url, keyring=keyring, projections=views[1:], embedder=embedder) as copy,
    ):
        tell(plain)
        assert plain.copy_to(copy).ok
        expected = ask(plain, views[0])
        assert ask(copy, views[1]) == expected and all(map(any, expected))


def test_the_views_of_a_plain_store_are_cleared_when_its_encrypted_copy_takes_them(
    keyring, tmp_path, request
):
    views = f"sqlite:///{tmp_path}/views.db"
    with Ledger("memory://", views=views) as plain:
        tell(plain)
        plain.project()
        with Ledger("memory://", keyring=keyring, views=views) as copy:
            plain.copy_to(copy)
            assert len(copy.sessions()) == 3 and copy.search("mktext")
            assert marks_in(stored("", tmp_path, request)) == set()


def test_a_view_whose_values_do_not_decrypt_is_rebuilt(locked, path):
    locked.create("s", title="mktitle")
    locked.sessions()
    views = Path(f"{path}.views")
    [(table,)] = sql(views, "SELECT name FROM sqlite_master WHERE name LIKE '%catalog%sessions'")
    sql(views, f"UPDATE {table} SET entry = x'00'")
    assert [info.title for info in locked.sessions()] == ["mktitle"]


def test_postgresql_stores_a_long_message_compressed_as_it_would_a_plain_one(
    postgres_url, postgres_server, keyring
):
    with Ledger(postgres_url, keyring=keyring) as ledger:
        ledger.create("s").append(user("word " * 10_000))
        assert ledger.replay("s").context()[0].text == "word " * 10_000
    table = f"{postgres_url.rpartition('=')[2]}.turnledger_events"
    assert postgres_server.ask(f"SELECT max(length(body)) FROM {table}")[0][0] < 1000
