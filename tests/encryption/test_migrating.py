"""An operator's `migrate` and replication, on a store that has a keyring."""

import secrets
import shutil
from base64 import b64encode

import psycopg
import pytest

from support.conversation import user
from support.embedder import Topics
from support.encryption import MASTER
from support.postgres import with_options
from turnledger import Keyring, Ledger


@pytest.mark.parametrize("name", ["sqlite:///store/log.db", "jsonl:///store/log"])
def test_a_check_changes_no_file_even_of_a_restored_store(
    name, cli, keyring, keys_url, tmp_path, monkeypatch
):
    def check():
        def files():
            return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

        before, ran = files(), cli("migrate", "--check", "--json", store=name)
        assert files() == before
        return ran.status, ran.json["missing"]

    monkeypatch.setenv("TURNLEDGER_KEYRING", keys_url)
    monkeypatch.setenv("TURNLEDGER_MASTER_KEY", b64encode(MASTER).decode())
    assert check() == (1, ["the log"])
    assert cli("migrate", store=name).status == 0
    with Ledger(name, keyring=keyring) as ledger:
        ledger.create("hers", user="alice")
    shutil.copytree("store", "backup")
    with Ledger(name, keyring=keyring) as ledger:
        ledger.erase(user="alice")
    shutil.rmtree("store")
    shutil.move("backup", "store")
    assert check() == (0, [])


def test_the_log_the_views_and_the_keyring_can_be_written_under_a_publication(postgres_server):
    database = f"published_{secrets.token_hex(4)}"
    postgres_server.ask(f"CREATE DATABASE {database}")
    url = f"{postgres_server.url.rpartition('/')[0]}/{database}"
    keyring = Keyring(with_options(url, schema="keys"), master=MASTER)
    with psycopg.connect(url, autocommit=True) as admin:
        admin.execute("CREATE PUBLICATION everything FOR ALL TABLES")
        with Ledger(url, keyring=keyring, embedder=Topics()) as ledger:
            ledger.create("s", user="alice").append(user("zebra"))
            assert len(ledger.search("zebra")) == 1
            assert ledger.erase(user="alice").events == 2
            ledger.rebuild()
            assert ledger.verify().ok
        tables = admin.execute("SELECT schemaname, tablename FROM pg_publication_tables").fetchall()
        assert ("keys", "turnledger_keyring_keys") in tables
        for schema, table in tables:
            admin.execute(f"DELETE FROM {schema}.{table} WHERE false")
