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


def make_folder(path: Path, *, like: Path | None = None) -> None:
    """Make it and its parents. It is open to whoever may use the file that it is `like`."""
    if not path.is_dir():
        make_folder(path.parent)
        with suppress(FileExistsError):
            path.mkdir(FOLDER_MODE)
            _share(path, like)


def make_file(path: Path, *, like: Path | None = None) -> None:
    """Make an empty file if there is none. It is open to whoever may use the one it is `like`."""
    with suppress(FileExistsError):
        path.touch(FILE_MODE, exist_ok=False)
        _share(path, like)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A draft that takes the place and permissions of `path` once the block has written it."""
    draft = path.with_name(f".{path.name}.{token_hex(4)}")
    try:
        make_file(draft, like=path)
        with draft.open("wb") as file:
            yield file
        draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()


def _share(path: Path, like: Path | None) -> None:
    """Ownership goes with the mode, or a command run as root would lock the owner out."""
    if like is None or not hasattr(os, "chown") or not like.exists():
        return
    model = like.stat()
    mode = stat.S_IMODE(model.st_mode) & 0o666 | FILE_MODE
    try:
        os.chown(path, model.st_uid if os.geteuid() == 0 else -1, model.st_gid)
    except OSError:
        mode &= ~stat.S_IRWXG  # It was meant for another group than the one that the file has.
    with suppress(OSError):  # Some file systems have no modes.
        path.chmod(mode | (mode & 0o444) >> 2 if path.is_dir() else mode)
