"""Turns a file's bytes into text, and never guesses at bytes that do not decode."""

import json

from turnledger_infrastructure.importers.conversation import BadLine

_COMPRESSED = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "Zstandard", b"PK\x03\x04": "zip"}


def decode(data: bytes) -> str:
    """Read UTF-8, UTF-16 or UTF-32, in either byte order, with or without a mark."""
    for magic, name in _COMPRESSED.items():
        if data.startswith(magic):
            raise BadLine(1, f"This is a binary file ({name}). Unpack it first.")
    encoding = json.detect_encoding(data)
    # Half a pair is what Windows and JavaScript leave when they cut UTF-16 text. It becomes
    # U+FFFD later, just as its escaped form does.
    errors = "surrogatepass" if encoding.startswith("utf-16") else "strict"
    try:
        text = data.decode(encoding, errors)
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(encoding, "replace")
        name = encoding.removesuffix("-sig").upper()
        raise BadLine(
            before.count("\n") + 1,
            f"Byte 0x{error.object[error.start]:02X} is not valid {name}, so the file is binary, "
            "damaged or in another encoding. Save it as UTF-8.",
        ) from None
    if (offset := text.find("\0")) >= 0:
        raise BadLine(
            text.count("\n", 0, offset) + 1,
            r"There is a NUL byte, so the file is binary or damaged. JSON writes NUL as \u0000.",
        )
    return text
