import pytest

from support.conversation import turns
from turnledger import Ledger
from turnledger_infrastructure.stores.jsonl.folder import file_name


class Files:
    """A JSONL store's folder, for going behind the ledger's back."""

    def __init__(self, root):
        self.root, self.url = root, f"jsonl:///{root}"
        self.order, self.tip = root / "order.jsonl", root / "tip.json"

    def events(self, id):
        return self.root / "streams" / file_name(f"default/session/{id}")

    def head(self, id):
        return self.root / "heads" / self.events(id).name

    def edit(self, path, change):
        path.write_bytes(b"".join(change(path.read_bytes().splitlines(keepends=True))))

    def extend(self, path, tail):
        path.write_bytes(path.read_bytes() + tail)

    def set_aside(self):
        return [file.read_bytes() for file in self.root.glob("set-aside/*")]

    def streams(self):
        return {file.name: file.read_bytes() for file in self.root.glob("streams/*")}

    def holding(self, text):
        return [f for f in self.root.rglob("*") if f.is_file() and text.encode() in f.read_bytes()]


@pytest.fixture
def files(tmp_path):
    return Files(tmp_path / "ledger")


@pytest.fixture
def jsonl(files, clock):
    """Sessions `other` and `s`, seven commits each. The log ends with version 7 of `s`."""
    with Ledger(files.url, clock=clock) as ledger:
        for id in ("other", "s"):
            session = ledger.create(id)
            for message in turns(3):
                session.append(message)
        yield ledger
