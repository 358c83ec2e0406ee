"""An encrypted store and its keyring, as a release wrote them, go on opening."""

import json
import re
import shutil
import zlib
from base64 import b64decode
from hashlib import sha256

import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from released import answers, stores
from released.test_reading import assert_as_recorded
from support.conversation import sql, texts, user
from support.embedder import Topics
from support.encryption import MASTER
from turnledger import Keyring, Ledger
from turnledger.extend import split_record


@pytest.fixture(params=sorted(stores.HOME.glob("*/encrypted")), ids=lambda path: path.parent.name)
def folder(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "encrypted")


def test_it_opens_catches_up_with_its_keyring_and_goes_on(folder):
    keyring = Keyring(f"sqlite:///{folder}/keys.db", master=MASTER)
    with Ledger(f"jsonl:///{folder}/ledger", keyring=keyring, create=False) as ledger:
        assert [(info.id, info.user) for info in ledger.sessions()] == [("kept", "alice")]
        session = ledger.resume("kept")
        assert texts(session.context()) == ["hello", "long " * 400, "[erased]"]
        assert ledger.events(session_id="erased before")[-1].data.reason == "ticket 1"
        assert texts(ledger.replay("kept", version=2).context()) == ["hello"]
        assert ledger.verify().ok
        session.append(user("more"))
        assert keyring.rotate(bytes(32)) == 2 and ledger.verify().ok


def phrases_in(value):
    if isinstance(value, dict | list):
        for part in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from phrases_in(part)
    elif isinstance(value, str):
        yield from re.findall("[A-Za-z]{2,} [A-Za-z ]{5,20}", value)


def test_an_encrypted_copy_of_every_event_type_answers_as_recorded_and_shows_no_text(tmp_path):
    """The stories have every adapter, importer and feature, and fill every view."""
    release = stores.releases()[-1]
    recorded, plain = (
        stores.recorded(release, "jsonl"),
        stores.copy_files(release, "jsonl", tmp_path),
    )
    bodies = [stores.parsed(record)[1] for record in stores.records_of(plain)]
    secrets = {*phrases_in(bodies), "alice", "wardrobe", "hammock", "piano"}
    keyring = Keyring(f"sqlite:///{tmp_path}/keys.db", master=MASTER)
    url = f"sqlite:///{tmp_path}/copy/ledger.db"
    with stores.open_later(plain) as old, stores.open_later(url, keyring=keyring) as new:
        assert old.copy_to(new, all_tenants=True).ok
        assert new.verify(anchor=release / "jsonl" / "anchor.json").ok
        for ask in (answers.from_the_log, answers.from_the_adapters):
            assert_as_recorded(recorded, ask, new)
        with stores.open_later(url, keyring=keyring, embedder=Topics()) as searching:
            assert not any(view.error or view.lag for view in searching.project())
        stored = b"".join(file.read_bytes() for file in (tmp_path / "copy").iterdir())
    assert len(secrets) > 150 and [each for each in secrets if each.encode() in stored] == []


def test_the_reference_says_enough_to_decrypt_it(folder):
    def decrypt(key, stored, context):
        return AESGCM(key).decrypt(stored[:12], stored[12:], context)

    rows = sql(folder / "keys.db", "SELECT stream, wrapped FROM turnledger_keyring_keys")
    keys = {stream: decrypt(MASTER, wrapped, b"turnledger key") for stream, wrapped in rows}
    forms, shut = set(), set()
    for record in stores.records_of(f"jsonl:///{folder}/ledger")[1:]:
        (header, body), stream = split_record(record.state), record.originator_id
        if body and (key := keys.get("/erasure/journal" if body[0] & 4 else stream)):
            context = body[:1] + f"{record.originator_version} {stream}".encode()
            plain = decrypt(key, body[1:], context)
            plain = zlib.decompress(plain) if body[0] & 2 else plain
            assert sha256(plain).digest() == b64decode(json.loads(header)["digest"])
            forms.add(body[0])
        elif body:
            shut.add(stream)
    assert (forms, shut) == ({1, 3, 5}, {"default/session/erased after"})
