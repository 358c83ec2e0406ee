"""Files and folders that hold users' text are made for their owner alone.

Whatever is already there keeps its mode, so an operator can share a store with a group.
"""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from secrets import token_hex
from typing import BinaryIO

FILE_MODE, FOLDER_MODE = 0o600, 0o700


def make_folder(path: Path, mode: int = FOLDER_MODE) -> None:
    """`Path.mkdir` would give the parents that it makes the default mode."""
    if not path.is_dir():
        make_folder(path.parent, mode)
        path.mkdir(mode, exist_ok=True)


def mode_of(path: Path, otherwise: int = FILE_MODE) -> int:
    try:
        return stat.S_IMODE(path.stat().st_mode)
    except FileNotFoundError:
        return otherwise


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A draft that takes the place of `path`, and its mode, once the block has written it whole."""
    draft = path.with_name(f".{path.name}.{token_hex(4)}")
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, FILE_MODE)) as file:
            draft.chmod(mode_of(path))
            yield file
        draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()
