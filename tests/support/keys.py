"""Signing keys, as the real `openssl` writes them."""

import subprocess
from pathlib import Path
from typing import NamedTuple


class Pair(NamedTuple):
    private: Path
    public: Path


def openssl(*arguments):
    return subprocess.run(["openssl", *map(str, arguments)], check=True, capture_output=True).stdout


def make_pair(name="key", algorithm="ed25519"):
    pair = Pair(Path(f"{name}.pem").absolute(), Path(f"{name}.pub").absolute())
    openssl("genpkey", "-algorithm", algorithm, "-out", pair.private)
    openssl("pkey", "-in", pair.private, "-pubout", "-out", pair.public)
    return pair
