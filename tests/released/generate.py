"""Writes a release: the same stories in each store, and the answers that each then gives.

PYTHONPATH=tests .venv/bin/python -m released.generate format-1
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

from released import answers, stores
from released.stories import STORIES
from support.encryption import MASTER
from support.postgres import PostgresServer, program
from turnledger import Keyring, Ledger, Message
from turnledger_infrastructure.formats import REVISION
from turnledger_infrastructure.stores.opening import open_store


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="the folder to make, such as format-1")
    parser.add_argument("--force", action="store_true", help="replace it: never once released")
    options = parser.parse_args(arguments)
    if not re.fullmatch(r"format-[\w.-]+", options.name):
        parser.error("The name starts with format-, as in format-1 or format-1.1.")
    target = stores.HOME / options.name
    if target.exists() and not options.force:
        sys.exit(
            f"{options.name} exists, and users may hold stores like it. Give a new name, "
            "or --force if it has not been released."
        )
    os.environ["PYDANTIC_AI_NO_VERSION_CHECK"] = "1"
    os.environ["LANGSMITH_TRACING"] = os.environ["LANGCHAIN_TRACING_V2"] = "false"
    with TemporaryDirectory() as scratch:
        _write(release := Path(scratch, options.name))
        _refuse_local_paths(release)
        shutil.rmtree(target, ignore_errors=True)
        shutil.copytree(release, target, copy_function=shutil.copyfile)
    size = sum(path.stat().st_size for path in target.rglob("*") if path.is_file())
    print(f"Wrote {options.name}: {size // 1000} kB.")


def _write(release):
    with PostgresServer() as server:
        given = {}
        for kind in stores.KINDS:
            (release / kind).mkdir(parents=True)
            url = server.url if kind == "postgres" else stores.file_url(kind, release)
            given[kind] = _record(url, _tell_stories(url), release / kind)
        _dump(server, release / "postgres" / "dump.sql")
    (release / "exports").mkdir()
    with stores.open_later(stores.file_url("sqlite", release)) as ledger:
        for id in ("retry-again", "redacted"):
            (release / "exports" / f"{id}.jsonl").write_bytes(
                b"".join(ledger.export(session_id=id))
            )
    write_encrypted(release / "encrypted")
    _tidy(release)

    common = set.intersection(*map(set, given.values()))
    (release / "answers.jsonl").write_text("".join(sorted(common)))
    for kind, lines in given.items():
        (release / kind / "answers.jsonl").write_text("".join(sorted(set(lines) - common)))
    (release / stores.CHECKSUMS).write_text(stores.checksums(release))


def write_encrypted(folder):
    """A backup of a log, and its keyring as it stood after two more erasures."""
    keyring = Keyring(f"sqlite:///{folder}/keys.db", master=MASTER)
    with TemporaryDirectory() as scratch:
        store = open_store(f"jsonl:///{scratch}/ledger", create=True)
        store._compresses_from = 1500  # As PostgreSQL's does.
        with Ledger(store, keyring=keyring, views="memory://", clock=stores.Clock()) as ledger:
            for id in ("kept", "erased before", "erased after"):
                said = map(Message.user, ["hello", "long " * 400, "regretted"])
                ledger.create(id, user="alice").append(*said, key="request-1")
            ledger.erase(session_id="erased before", reason="ticket 1")
            shutil.copytree(f"{scratch}/ledger", folder / "ledger")
            ledger.erase(session_id="erased after")
            ledger.erase(session_id="kept", versions=[4])


def _tell_stories(url):
    """Returns the requests that models were sent, by session."""
    sent = {}
    ledger = Ledger(url, tenant="acme", clock=stores.Clock())
    with ledger, TemporaryDirectory() as scratch, chdir(scratch):
        for story in STORIES:
            sent |= story(ledger) or {}
    return sent


def _record(url, sent, folder):
    """Saves an anchor, and returns a line for each answer."""
    fields = {}
    with stores.open_later(url) as ledger:
        given = {
            ask.__name__: answers.as_json(dict(ask(ledger)), fields) for ask in answers.QUESTIONS
        }
        assert ledger.verify(save_anchor=folder / "anchor.json").ok
        *_, mark, after = ledger.follow(timeout=0)
    for id, requests in sent.items():
        for number, request in enumerate(requests, 1):
            assert given["from_the_log"][f"acme/{id}: request {number}"] == request, (id, number)
    given["follow"] = {"cursor": mark.cursor, "then": [after.hash.hex()]}
    given |= {"fields": fields, "rendering": {"revision": REVISION}}
    rows = ([group, *pair] for group, pairs in given.items() for pair in pairs.items())
    return [json.dumps(row, separators=(",", ":")) + "\n" for row in rows]


def _dump(server, path):
    options = ["--no-owner", "--no-privileges", "--rows-per-insert=1000", "--dbname", server.url]
    dump = subprocess.run([program("pg_dump"), *options], check=True, capture_output=True).stdout
    # Only psql reads these two commands, and the comments name this machine's build.
    path.write_bytes(re.sub(rb"(?m)^(\\(un)?restrict |-- Dumped ).*\n", b"", dump))


def _tidy(release):
    """JSONL loses its views, and the others keep theirs. Git keeps no empty folder."""
    for path in release.glob("jsonl/ledger/views.db*"):
        path.unlink()
    for path in sorted(release.rglob("*"), reverse=True):
        if path.is_dir() and not any(path.iterdir()):
            path.rmdir()


def _refuse_local_paths(release):
    local = [f"{path}/" for path in (release.parents[1], Path.home(), stores.HOME.parents[1])]
    local = [path.encode() for path in (*local, sys.prefix) if len(path) > 2]
    for file in filter(Path.is_file, release.rglob("*")):
        content = file.read_bytes()
        for path in local:
            if path in content or path.hex().encode() in content:
                sys.exit(f"{file.relative_to(release)} holds the local path {path.decode()}.")


if __name__ == "__main__":
    main()
