import json

import pytest

from turnledger_domain.errors import InvalidTranscript
from turnledger_infrastructure.importers.reader import read_conversations


@pytest.fixture(scope="session")
def read(tmp_path_factory):
    """Reads a file made of the given bytes or text, or of one JSON line for each value."""
    path = tmp_path_factory.mktemp("transcripts") / "chat.json"

    def read(*values):
        data = values[0]
        if not isinstance(data, str | bytes):
            data = "".join(json.dumps(value) + "\n" for value in values)
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        return read_conversations(path)

    return read


@pytest.fixture(scope="session")
def refusal(read):
    """The error for such a file, from its line number on."""

    def refusal(*values):
        with pytest.raises(InvalidTranscript) as caught:
            read(*values)
        _, name, rest = str(caught.value).partition("chat.json, ")
        assert name
        return rest

    return refusal
