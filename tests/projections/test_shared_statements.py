"""The ledgers of a process share their views' compiled SQL, and nothing else."""

from sqlalchemy.sql.compiler import SQLCompiler

from support.conversation import user
from support.encryption import MASTER
from turnledger import Keyring, Ledger
from turnledger_projections.runner import statements


def used(url, text, **options):
    with Ledger(url, **options) as ledger:
        ledger.create(user=text).append(user(text))
        return ledger.sessions(user=text)[0].title, [hit.text for hit in ledger.search(text)]


def test_a_second_ledger_reuses_the_sql_and_gets_its_own_answers(monkeypatch, is_encrypted):
    compiled, compile = [], SQLCompiler.__init__

    def noting(compiler, *arguments, **options):
        compile(compiler, *arguments, **options)
        compiled.append(compiler.string)

    monkeypatch.setattr(statements, "_compiled", {})
    assert used("memory://", "zebra") == ("zebra", ["zebra"])
    monkeypatch.setattr(SQLCompiler, "__init__", noting)
    assert used("memory://", "yak") == ("yak", ["yak"])
    inserts = [sql for sql in compiled if sql.startswith("INSERT INTO turnledger_view_catalog")]
    assert bool(inserts) == is_encrypted


def test_plain_and_encrypted_ledgers_of_one_process_each_keep_their_own_way(tmp_path, is_encrypted):
    def shows(name, **options):
        assert used(f"sqlite:///{name}.db", "zebra", **options) == ("zebra", ["zebra"])
        return b"zebra" in b"".join(file.read_bytes() for file in tmp_path.glob(f"{name}.db.v*"))

    assert shows("before") != is_encrypted
    for name in ("one", "other"):
        assert not shows(name, keyring=Keyring(f"sqlite:///keys-{name}.db", master=MASTER))
    assert shows("after") != is_encrypted
