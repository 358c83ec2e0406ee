"""Anchors of every tenant, as values, and signed."""

import asyncio
import json
import sys
import traceback
from pathlib import Path

import pytest

from support.conversation import sql, turns, user
from support.export_checker import check_signature
from support.keys import make_pair, openssl
from turnledger import AsyncLedger, InvalidArgument, Ledger, MissingExtra, verify_export


@pytest.fixture
def key():
    return make_pair()


def fill(ledger):
    for tenant in ("default", "acme", 'Zoë "b"/c'):
        for id in ("chat", "😀 \\ \uff5e"):
            ledger.for_tenant(tenant).create(id, user="alice").append(*turns(1))
    return ledger


def signed(ledger, key):
    return ledger.verify(all_tenants=True, save_anchor=True, sign=key.private).anchor


@pytest.mark.every_store
def test_a_signed_anchor_of_every_tenant_holds_after_growth_erasure_and_a_copy(ledger, key):
    fill(ledger).resume("chat").fork("fork")
    ledger.erase(session_id="chat", versions=[2])
    ledger.release(ledger.preserve(user="alice", reason="case").id, reason="closed")
    anchor = signed(ledger, key)
    ledger.resume("chat").append(user("more"))
    ledger.for_tenant("acme").erase(tenant="acme")
    ledger.erase(session_id="fork")
    with Ledger("memory://") as copy:
        assert ledger.copy_to(copy, all_tenants=True).ok
        for each in (ledger, copy):
            report = each.verify(all_tenants=True, anchor=anchor, public_key=key.public)
            assert (report.problems, report.warnings) == ([], [])


def test_a_tenant_that_vanished_whole_is_named(ledger, key, cli, on_disk):
    Path("anchor.json").write_bytes(signed(fill(ledger), key))
    for tenant in set(ledger.tenants()) - {"acme"}:
        ledger.for_tenant(tenant).copy_to(on_disk.for_tenant(tenant))
    assert on_disk.verify(all_tenants=True).ok
    report = on_disk.verify(all_tenants=True, anchor="anchor.json", public_key=key.public)
    assert [p.stream.tenant for p in report.problems] == ["acme", "acme"]
    assert "all of tenant acme" in str(report.problems[0])
    for tenant in ([], ["--tenant", "acme"]):
        ran = cli(*tenant, "verify", "--anchor", "anchor.json", "--public-key", key.public)
        assert (ran.status, "all of tenant acme" in ran.out) == (4, True)
    own = on_disk.verify(anchor="anchor.json", public_key=key.public)
    assert own.ok and own.warnings == [
        "The anchor covers every tenant, and only default was checked."
    ]


def test_an_anchor_names_no_more_than_its_ledger_may_see(ledger):
    assert b"acme" not in fill(ledger).verify(save_anchor=True).anchor
    whole = ledger.verify(all_tenants=True, save_anchor="whole.json").anchor
    for options in ({"save_anchor": True}, {"anchor": whole}):
        for everyone in (False, True):
            with pytest.raises(InvalidArgument, match="user"):
                ledger.for_user("alice").verify(all_tenants=everyone, **options)
    with pytest.raises(InvalidArgument, match="anchors every tenant"):
        ledger.verify(save_anchor="whole.json")
    assert Path("whole.json").read_bytes() == whole


def test_an_anchor_and_its_keys_can_be_values_and_survive_a_json_column(ledger, key):
    anchor = fill(ledger).verify(save_anchor=True, sign=key.private.read_text()).anchor
    assert sorted(file.name for file in Path().iterdir()) == ["key.pem", "key.pub"]
    reformatted = json.dumps(json.loads(anchor), indent=2, sort_keys=True)
    windows = reformatted.replace("\n", "\r\n").encode("utf-8-sig")
    public = key.public.read_text().replace("\n", "\r\n")
    for value in (anchor, anchor.decode(), reformatted, windows):
        for public_key in (public, public.encode("utf-16"), str(key.public)):
            assert ledger.verify(anchor=value, public_key=public_key).ok
    assert "not checked" in ledger.verify(anchor=anchor).warnings[0]
    check_signature(json.loads(signed(ledger, key)), [], key.public)


ALTERED = {
    "unsigned": lambda anchor: anchor.pop("signature"),
    "stream dropped": lambda anchor: anchor["heads"].popitem(),
    "head set back": lambda anchor: anchor["heads"]["acme/session/chat"].__setitem__(0, 1),
    "narrowed": lambda anchor: anchor.update(tenant="acme"),
    "redated": lambda anchor: anchor.update(signed_at="2030-01-01T00:00:00Z"),
    "annotated": lambda anchor: anchor.update(note="approved"),
    "null signature": lambda anchor: anchor.update(signature=None),
    "empty signature": lambda anchor: anchor.update(signature=""),
    "garbled signature": lambda anchor: anchor.update(signature="é!"),
}


@pytest.mark.parametrize("alter", ALTERED.values(), ids=ALTERED)
def test_an_altered_anchor_fails_and_no_new_one_is_signed(ledger, key, alter):
    anchor = json.loads(signed(fill(ledger), key))
    alter(anchor)
    report = ledger.verify(
        all_tenants=True,
        anchor=json.dumps(anchor),
        public_key=key.public,
        save_anchor="next.json",
        sign=key.private,
    )
    assert [problem.cause for problem in report.problems] == ["unproven"]
    assert (report.anchor, Path("next.json").exists()) == (None, False)


def test_an_anchor_signed_by_another_key_or_with_an_exports_signature_fails(ledger, key):
    theirs = signed(fill(ledger), make_pair("other"))
    opening = json.loads(next(ledger.export(user="nobody", sign=key.private)))
    moved = json.dumps(opening | {"turnledger_anchor": 1, "tenant": "default"})
    for anchor in (theirs, moved):
        [problem] = ledger.verify(anchor=anchor, public_key=key.public).problems
        assert "altered, or signed by another key" in str(problem)


def test_a_damaged_store_is_never_signed(on_disk, path, key):
    good = fill(on_disk).verify(all_tenants=True, save_anchor="a.json", sign=key.private).anchor
    sql(path, "UPDATE turnledger_events SET body = x'7b7d' WHERE stream LIKE 'acme/%'")
    report = on_disk.verify(all_tenants=True, save_anchor="a.json", sign=key.private)
    assert (report.ok, report.anchor, Path("a.json").read_bytes()) == (False, None, good)


def test_a_wrong_key_gets_its_cause_and_is_never_shown(ledger, key):
    ledger.create("chat")
    anchor, export = signed(ledger, key), b"".join(ledger.export(session_id="chat"))
    other = make_pair("other", "x25519")
    locked = openssl("pkey", "-in", key.private, "-aes256", "-passout", "pass:secret")
    secret = key.private.read_text().splitlines()[1]
    signing = [
        lambda given: ledger.verify(save_anchor="a.json", sign=given),
        lambda given: ledger.export(session_id="chat", sign=given),
    ]
    checking = [
        lambda given: ledger.verify(anchor=anchor, public_key=given),
        lambda given: verify_export(export, public_key=given),
    ]
    for uses, given, cause in (
        (signing, key.public, "is a public key"),
        (signing, other.private, "not an Ed25519 key"),
        (signing, locked, "passphrase"),
        (signing, openssl("pkey", "-in", key.private, "-outform", "DER"), "PEM"),
        (signing, key.private.read_text()[:-30], "PEM"),
        (checking, key.private, "is a private key"),
        (checking, key.private.read_text(), "is a private key"),
        (checking, other.public, "not an Ed25519 key"),
        (signing + checking, secret, "No such file"),
        (signing + checking, b"", "PEM"),
        (signing + checking, "", "cannot be read"),
        ([lambda given: ledger.verify(anchor=given)], key.private.read_text(), "as an anchor"),
        ([lambda given: ledger.verify(anchor=given)], b"", "as an anchor"),
        ([lambda given: ledger.verify(public_key=given)], key.public, "Give the anchor"),
        ([lambda given: ledger.verify(sign=given)], key.private, "where to save"),
    ):
        for use in uses:
            with pytest.raises(InvalidArgument, match=cause) as raised:
                use(given)
            assert secret[:30] not in "".join(traceback.format_exception(raised.value))
    assert not Path("a.json").exists()


def test_only_signatures_need_the_extra(ledger, key, monkeypatch):
    anchor = signed(fill(ledger), key)
    for name in [name for name in sys.modules if name.split(".")[0] == "cryptography"]:
        monkeypatch.setitem(sys.modules, name, None)
    assert ledger.verify(anchor=anchor, save_anchor=True).anchor
    with pytest.raises(MissingExtra, match=r"turnledger\[encryption\]"):
        ledger.verify(anchor=anchor, public_key=key.public)


def test_the_command_signs_and_checks_files_and_pipes(cli, on_disk, key):
    fill(on_disk)
    assert cli("verify", "--save-anchor", "a.json", "--sign", key.private).status == 0
    assert cli("verify", "--anchor", "a.json", "--public-key", key.public).status == 0
    piped = cli("verify", "--save-anchor", "-", "--sign", key.private)
    assert "no damage" in piped.err and len(json.loads(piped.out)["heads"]) == 6
    inside = cli("verify", "--save-anchor", "-", "--sign", key.private, "--json").json["anchor"]
    for value in (piped.out, json.dumps(inside)):
        ran = cli("verify", "--anchor", "-", "--public-key", key.public, stdin=value.encode())
        assert (ran.status, ran.err) == (0, "")
    ran = cli("verify", "--anchor", "a.json", "--public-key", make_pair("other").public)
    assert (ran.status, "Nothing is proven" in ran.out) == (4, True)
    assert cli("verify", "--public-key", key.public).status == 1


def test_an_async_ledger_signs_too(key):
    async def main():
        async with AsyncLedger("memory://") as ledger:
            await ledger.create("chat")
            anchor = (await ledger.verify(save_anchor=True, sign=key.private)).anchor
            assert (await ledger.verify(anchor=anchor, public_key=key.public)).ok
            return [line async for line in ledger.export(session_id="chat", sign=key.private)]

    assert verify_export(b"".join(asyncio.run(main())), public_key=key.public).ok
