"""An auditor's checker, written from docs/record.md alone. It imports nothing of Turnledger's."""

import json
import subprocess
import sys
from base64 import b64decode
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory


def check_signature(opening, lines, public_key):
    fields = {name: value for name, value in opening.items() if name != "signature"}
    first = json.dumps(fields, sort_keys=True, separators=(",", ":"), ensure_ascii=False).encode()
    digest = sha256(b"".join(line + b"\n" for line in [first, *lines])).digest()
    with TemporaryDirectory() as folder:
        message, signature = Path(folder, "message"), Path(folder, "signature")
        message.write_bytes(b"turnledger signature 1\n" + digest)
        signature.write_bytes(b64decode(opening["signature"]))
        command = ["openssl", "pkeyutl", "-verify", "-rawin", "-pubin", "-inkey", public_key]
        ran = subprocess.run([*command, "-in", message, "-sigfile", signature], capture_output=True)
    assert ran.returncode == 0, "the signature"


def value_after(prefix, text):
    """The JSON value that follows a prefix, its exact bytes, and the rest of the line."""
    assert text.startswith(prefix), "the layout"
    value, end = json.JSONDecoder().raw_decode(text, len(prefix))
    return value, text[len(prefix) : end].encode(), text[end:]


def check_export(file, public_key):
    stripped = (line.strip() for line in file.removeprefix(b"\xef\xbb\xbf").split(b"\n"))
    first, *lines = filter(None, stripped)
    opening = json.loads(first)
    assert opening["turnledger_export"] == 1
    check_signature(opening, lines, public_key)
    hashes, ends = {}, {}
    for line in lines:
        header, header_bytes, rest = value_after('{"header":', line.decode())
        body, body_bytes, _ = value_after(',"body":', rest)
        marks, stream, version = json.loads(line), header["stream"], header["version"]
        if body is not None:
            assert sha256(body_bytes).digest() == b64decode(header["digest"]), "a body"
        if marks.get("excerpt"):
            continue
        assert body is not None or marks.get("erased") or marks.get("withheld"), "a missing body"
        before = hashes[header.get("parent", stream), version - 1] if version > 1 else b""
        assert b64decode(header["prev"]) == before, "the chain"
        hashes[stream, version] = sha256(header_bytes).digest()
        ends[stream] = None if header.get("more") else (version, hashes[stream, version])
    heads = {stream: (at, b64decode(hash)) for stream, (at, hash) in opening["heads"].items()}
    assert ends == heads, "the heads"
    return len(lines)


if __name__ == "__main__":
    print(check_export(Path(sys.argv[1]).read_bytes(), sys.argv[2]))
