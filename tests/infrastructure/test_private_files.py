import os
import stat
from pathlib import Path

import pytest

from support.conversation import user
from turnledger import Ledger

LOGS = {"sqlite": "a/store", "jsonl": "a/store/log.json"}


@pytest.fixture(autouse=True, params=[0o000, 0o077])
def umask(request):
    before = os.umask(request.param)
    yield
    os.umask(before)


def modes(folder="a"):
    paths = [Path(folder), *Path(folder).rglob("*")]
    return {path: stat.S_IMODE(path.stat().st_mode) for path in paths}


def use(ledger):
    session = ledger.create(user="alice")
    session.append(user("one"), user("two")), session.remember("fact")
    ledger.erase(session_id=session.id, versions=[2]), ledger.search("two")


@pytest.mark.parametrize("views", [None, "sqlite:///a/b/views"])
@pytest.mark.parametrize("kind", LOGS)
def test_every_file_and_folder_is_made_private(kind, views):
    with Ledger(f"{kind}:///a/store", views=views) as ledger:
        use(ledger), ledger.notes("a/c/notes"), ledger.verify(save_anchor="a/anchor")
        found = modes()
    assert len(found) > 10
    assert found == {path: 0o700 if path.is_dir() else 0o600 for path in found}


@pytest.mark.parametrize("kind", LOGS)
def test_views_and_side_files_are_open_to_whoever_may_use_the_log(kind):
    Ledger(f"{kind}:///a/store").close()
    owner = (1234, 4321) if os.geteuid() == 0 else (os.getuid(), os.getgid())
    Path(LOGS[kind]).chmod(0o660), os.chown(LOGS[kind], *owner)
    before = modes()
    with Ledger(f"{kind}:///a/store") as ledger:
        use(ledger)
        new = {path: mode for path, mode in modes().items() if path not in before}
        assert {(path.stat().st_uid, path.stat().st_gid) for path in new} == {owner}
        assert modes().items() >= before.items()
    assert len(new) >= 5
    assert new == {path: 0o770 if path.is_dir() else 0o660 for path in new}


def test_a_file_that_is_written_again_keeps_its_mode():
    with Ledger("jsonl:///a/store") as ledger:
        session = ledger.create("s")
        session.append(user("one"), user("two"))
        ledger.notes("a/notes"), ledger.verify(save_anchor="a/anchor")
        for path in modes():
            path.chmod(0o750 if path.is_dir() else 0o640)
        before = modes()
        ledger.erase(session_id="s", versions=[2])
        ledger.notes("a/notes"), ledger.verify(save_anchor="a/anchor")
        assert {path: mode for path, mode in modes().items() if path in before} == before
