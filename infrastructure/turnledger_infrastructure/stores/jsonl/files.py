"""Writes that are on disk when they return. A new file has the permissions of `like`."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from turnledger_infrastructure import private_files


@contextmanager
def opened(path: Path, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def size_of(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def bytes_of(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return None


def listing(folder: Path, suffix: str = "", *, prefix: str = "") -> list[Path]:
    """Unlike a glob, this does not take a folder that it may not read for an empty one."""
    try:
        names = os.listdir(folder)  # noqa: PTH208 (a Path for each name costs ten times as much)
    except FileNotFoundError:
        return []
    return [folder / name for name in names if name.startswith(prefix) and name.endswith(suffix)]


def append(path: Path, lines: bytes, *, like: Path) -> int:
    """Start on a fresh line, whatever the file ends in, and return its new size."""
    with _writing(path, like) as descriptor:
        size = os.fstat(descriptor).st_size
        if size and os.pread(descriptor, 1, size - 1) != b"\n":
            lines = b"\n" + lines
        _write(descriptor, lines, size)
        _sync(descriptor)
    return size + len(lines)


def overwrite(path: Path, content: bytes, *, like: Path, durable: bool = True) -> None:
    """Write in place, which needs no free space, and is atomic within the first disk sector."""
    with _writing(path, like) as descriptor:
        _write(descriptor, content, 0)
        if os.fstat(descriptor).st_size > len(content):
            os.ftruncate(descriptor, len(content))
        if durable:
            _sync(descriptor)


def cut(path: Path, size: int) -> None:
    if size_of(path) > size:
        with opened(path, os.O_WRONLY) as descriptor:
            os.ftruncate(descriptor, size)
            _sync(descriptor)


def replace(path: Path, chunks: Iterable[bytes], *, like: Path) -> None:
    """Readers see the old file or the new one, which keeps the old one's mode and owner."""
    draft = draft_of(path)
    try:
        draft.unlink(missing_ok=True)
        private_files.make_file(draft, like=path if path.exists() else like)
        with draft.open("wb") as file:
            file.writelines(chunks)
            file.flush()
            _sync(file.fileno())
        draft.replace(path)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise
    sync_folder(path.parent)


def draft_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.tmp")


def remove(path: Path) -> None:
    with suppress(FileNotFoundError):
        path.unlink()
        sync_folder(path.parent)


def make_folder(path: Path, *, like: Path | None = None) -> None:
    if not path.is_dir():
        make_folder(path.parent)
        private_files.make_folder(path, like=like)
        sync_folder(path.parent)


def sync_file(path: Path) -> None:
    with opened(path, os.O_RDONLY) as descriptor:
        _sync(descriptor)
    sync_folder(path.parent)


def sync_folder(path: Path) -> None:
    with opened(path, os.O_RDONLY) as descriptor:
        os.fsync(descriptor)


@contextmanager
def _writing(path: Path, like: Path) -> Iterator[int]:
    is_new = not size_of(path)
    if is_new:
        make_folder(path.parent, like=like)
        private_files.make_file(path, like=like)
    with opened(path, os.O_RDWR) as descriptor:
        yield descriptor
    if is_new:
        sync_folder(path.parent)


def _write(descriptor: int, content: bytes, offset: int) -> None:
    view, done = memoryview(content), 0
    while done < len(view):
        done += os.pwrite(descriptor, view[done:], offset + done)


def _sync(descriptor: int) -> None:
    if sys.platform == "darwin":
        import fcntl

        # There, fsync leaves the data in the drive's cache.
        fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    else:
        os.fdatasync(descriptor)
