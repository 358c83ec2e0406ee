"""The one place where a file's bytes become text. It reads what `json.loads` would."""

import json
from io import BytesIO
from pathlib import Path
from typing import IO

from turnledger_infrastructure.importers.conversation import BadLine


def decode(data: bytes, errors: str = "surrogatepass") -> str:
    """Windows and JavaScript leave half a pair when they cut text. It becomes U+FFFD later."""
    try:
        return data.decode(json.detect_encoding(data), errors)
    except UnicodeDecodeError as error:
        raise BadLine(
            decode(data[: len(data) - len(error.object) + error.start], "replace").count("\n") + 1,
            f"Byte 0x{error.object[error.start]:02X} is not valid {error.encoding.upper()}, so the "
            "file is binary, compressed, damaged or in another encoding. Save it as UTF-8 text.",
        ) from None


def open_utf8(path: Path) -> IO[bytes]:
    """For a reader that seeks by byte. A file that is UTF-8 already stays on disk."""
    file = path.open("rb")
    if json.detect_encoding(file.peek(4)).startswith("utf-8"):
        return file
    with file:
        return BytesIO(decode(file.read(), "replace").encode())
