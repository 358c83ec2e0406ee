"""An auditor verifies a signed export with no store, by our command or their own checker."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support import export_checker
from support.conversation import assistant, sql, turns, user
from support.export_checker import check_export
from support.keys import make_pair
from turnledger import InvalidArgument, Ledger, SessionQuarantined, verify_export


@pytest.fixture
def key():
    return make_pair()


@pytest.fixture
def lines(ledger, key):
    """A fork within a commit, with an erased message, among other sessions."""
    parent = ledger.create("parent", user="alice")
    parent.append(
        user("Pay 10 to Zoë\u2028"), assistant("Paid"), user("PRIVATE in the same commit")
    )
    fork = parent.fork('chat "😀"', version=3)
    parent.append(assistant("PRIVATE later"))
    parent.fork("PRIVATE-sibling")
    ledger.create("PRIVATE-other", user="alice").append(user("PRIVATE"))
    fork.append(user("card 4242"), assistant("Noted"))
    ledger.erase(session_id=fork.id, versions=[5])
    return list(ledger.export(session_id=fork.id, sign=key.private))


def test_a_signed_export_verifies_and_shows_nothing_of_other_sessions(lines, key, clock):
    file = b"".join(lines)
    report = verify_export(file, public_key=key.public)
    assert (report.ok, report.events, report.blank, report.signed_at) == (True, 8, 2, clock())
    assert report.heads == {"default/session/parent": 4, 'default/session/chat "😀"': 7}
    assert b"PRIVATE" not in file and b"card 4242" not in file
    assert verify_export(file).signed_at is None
    Path("chat.jsonl").write_bytes(file)
    with Ledger("memory://") as elsewhere:
        assert len(elsewhere.import_file("chat.jsonl")) == 2


def test_an_import_with_a_public_key_takes_only_what_that_key_signed(ledger, lines, key, cli):
    Path("signed.jsonl").write_bytes(b"".join(lines))
    Path("unsigned.jsonl").write_bytes(b"".join(ledger.export(session_id="parent")))
    Path("chat.json").write_text('[{"role": "user", "content": "Pay 99"}]')
    blanked = re.sub(rb'"body":.*', b'"body":null,"erased":true}', lines[2])
    Path("blanked.jsonl").write_bytes(b"".join([*lines[:2], blanked, *lines[3:]]))
    assert verify_export("blanked.jsonl").ok  # Only the signature gives it away.
    with Ledger("memory://") as elsewhere:
        for file in ("unsigned.jsonl", "chat.json", "blanked.jsonl"):
            with pytest.raises(InvalidArgument, match=r"not signed|altered|not the line"):
                elsewhere.import_file(file, public_key=key.public)
        assert not elsewhere.sessions()
        assert elsewhere.import_file("signed.jsonl", public_key=key.public)[0].warnings == []
    new = "sqlite:///new.db"
    assert cli("import", "blanked.jsonl", "--public-key", key.public, store=new).status == 1
    assert "signature was not checked" in cli("import", "signed.jsonl", store=new).err


def test_a_checker_that_has_only_the_manual_agrees(lines, key):
    Path("chat.jsonl").write_bytes(b"".join(lines))
    # With no site-packages, it could not import Turnledger if it tried.
    command = [sys.executable, "-I", "-S", export_checker.__file__, "chat.jsonl", key.public]
    assert subprocess.run(command, capture_output=True, check=True).stdout.strip() == b"8"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_export_saved_on_windows_still_verifies(lines, key, encoding):
    text = b"".join(lines).decode().replace("\n", "\r\n")
    for saved in (text, text.rstrip(), text + "\r\n"):
        assert verify_export(saved.encode(encoding), public_key=key.public).ok
        assert encoding == "utf-16" or check_export(saved.encode(encoding), key.public) == 8


def with_opening(lines, **fields):
    return [json.dumps(json.loads(lines[0]) | fields).encode() + b"\n", *lines[1:]]


def as_if(mark, lines):
    blanked = re.sub(rb',"body":.*', b',"body":null,"%b":true}' % mark, lines[2])
    return [*lines[:2], blanked, *lines[3:]]


def test_any_change_fails_even_one_that_leaves_the_hashes_sound(lines, key, ledger):
    def signature(line):
        return json.loads(line)["signature"]

    other = list(ledger.export(session_id="PRIVATE-other", sign=key.private))
    heads, fork = json.loads(lines[0])["heads"], 'default/session/chat "😀"'
    parent_only = {name: head for name, head in heads.items() if name != fork}
    anchor = ledger.verify(save_anchor=True, sign=key.private).anchor
    sound = {
        "unsigned": list(ledger.export(session_id='chat "😀"')),
        "another key": list(ledger.export(session_id='chat "😀"', sign=make_pair("b").private)),
        "as if erased": as_if(b"erased", lines),
        "as if withheld": as_if(b"withheld", lines),
        "withheld called erased": [line.replace(b'"withheld"', b'"erased"') for line in lines],
        "cut with its head": with_opening(lines, heads=parent_only)[:5],
        "a session added": with_opening(lines, heads=heads | json.loads(other[0])["heads"])
        + other[1:],
        "an excerpt added": [*lines, other[2][:-2] + b',"excerpt":true}\n'],
        "another export's signature": with_opening(lines, signature=signature(other[0])),
        "an anchor's signature": with_opening(lines, signature=signature(anchor)),
        "an anchor as an export": with_opening([anchor], turnledger_export=1, heads={}),
    }
    unsound = {
        "edited": [line.replace(b"Pay 10", b"Pay 99") for line in lines],
        "cut mid-line": [*lines[:-1], lines[-1][:40]],
        "doubled": [*lines, lines[-1]],
        "swapped": [lines[0], lines[2], lines[1], *lines[3:]],
        "two exports": lines + other,
        **{f"cut at {end}": lines[:end] for end in range(1, len(lines))},
        **{f"without {at}": lines[:at] + lines[at + 1 :] for at in range(1, len(lines))},
    }
    for name, changed in (sound | unsound).items():
        file = b"".join(changed)
        report = verify_export(file, public_key=key.public)
        assert (report.problems[0].cause, report.signed_at) == ("unproven", None), name
        assert verify_export(file).ok == (name in sound), name
        with pytest.raises((AssertionError, KeyError), match="signature"):
            check_export(file, key.public)


def test_a_users_export_is_signed_with_its_excerpts(ledger, key):
    ledger.create("hers", user="alice").append(*turns(1))
    ledger.create("his", user="bob").append(user("PRIVATE"))
    ledger.acting_as("alice").resume("his").append(assistant("She said this"))
    file = b"".join(ledger.export(user="alice", sign=key.private))
    assert b'"excerpt":true' in file and b"PRIVATE" not in file
    assert verify_export(file, public_key=key.public).events == check_export(file, key.public) == 4
    [problem] = verify_export(file.replace(b"She said", b"He said")).problems
    assert (problem.session_id, problem.version) == ("his", 3)
    with pytest.raises(InvalidArgument, match="Sign the record"):
        ledger.export(user="alice", readable=True, sign=key.private)


def test_a_session_that_was_set_back_is_not_signed(on_disk, path, key):
    session = on_disk.create("chat")
    [(hash,)] = sql(path, "SELECT hash FROM turnledger_heads WHERE stream LIKE '%/chat'")
    session.append(user("Pay 10"))
    sql(path, "DELETE FROM turnledger_events WHERE version = 2")
    with pytest.raises(SessionQuarantined):
        on_disk.export(session_id="chat", sign=key.private)
    sql(path, "UPDATE turnledger_heads SET version = 1, hash = ? WHERE version = 2", hash)
    with pytest.raises(SessionQuarantined, match="version 2"):
        on_disk.export(session_id="chat", sign=key.private)


def test_the_auditors_command_needs_no_store_and_makes_none(cli, on_disk, key, monkeypatch):
    on_disk.create("chat").append(user("Pay 10"))
    desk = Path("desk").absolute()
    desk.mkdir()
    assert cli("export", "chat", "--sign", key.private, "-o", desk / "chat").status == 0
    assert cli("export", "chat", "--sign", key.private, "--html").status == 2
    monkeypatch.chdir(desk)

    def audit(file, *more):
        return cli("verify", "--export", file, *more, store=None)

    ran = audit("chat", "--public-key", key.public)
    assert (ran.status, ran.err) == (0, "")
    assert "default/session/chat" in ran.out and "Signed by this key at" in ran.out
    assert "agrees with itself" in audit("chat").err
    assert audit("chat", "--anchor", "a.json").status == 2
    for file, cause in (("absent", "No such file"), (key.public, "export --record")):
        assert (audit(file).status, cause in audit(file).err) == (1, True)
    Path("chat").write_bytes(Path("chat").read_bytes().replace(b"Pay 10", b"Pay 99"))
    ran = audit("chat", "--public-key", key.public, "--json")
    assert (ran.status, [p["version"] for p in ran.json["problems"]]) == (4, [None, 2])
    assert [file.name for file in desk.iterdir()] == ["chat"]
