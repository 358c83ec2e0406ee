"""Writes that are on disk when they return."""

import os
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def opened(path: Path, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o666)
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


def listing(folder: Path, suffix: str = "") -> list[Path]:
    """Unlike a glob, this does not take a folder that it may not read for an empty one."""
    try:
        return [path for path in folder.iterdir() if path.name.endswith(suffix)]
    except FileNotFoundError:
        return []


def append(path: Path, lines: bytes) -> int:
    """Start on a fresh line, whatever the file ends in, and return its new size."""
    with _writing(path) as descriptor:
        size = os.fstat(descriptor).st_size
        if size and os.pread(descriptor, 1, size - 1) != b"\n":
            lines = b"\n" + lines
        _write(descriptor, lines, size)
        _sync(descriptor)
    return size + len(lines)


def overwrite(path: Path, content: bytes, *, durable: bool = True) -> None:
    """Write in place, which needs no free space, and is atomic within the first disk sector."""
    with _writing(path) as descriptor:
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


def replace(path: Path, chunks: Iterable[bytes]) -> None:
    """Readers see the old file or the new one, which keeps the old one's mode and owner."""
    draft = draft_of(path)
    try:
        with draft.open("wb") as file:
            with suppress(FileNotFoundError, PermissionError):
                old = path.stat()
                os.fchmod(file.fileno(), stat.S_IMODE(old.st_mode))
                os.fchown(file.fileno(), old.st_uid, old.st_gid)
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


def make_folder(path: Path) -> None:
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(exist_ok=True)
        sync_folder(path.parent)


def sync_file(path: Path) -> None:
    with opened(path, os.O_RDONLY) as descriptor:
        _sync(descriptor)
    sync_folder(path.parent)


def sync_folder(path: Path) -> None:
    with opened(path, os.O_RDONLY) as descriptor:
        os.fsync(descriptor)


@contextmanager
def _writing(path: Path) -> Iterator[int]:
    is_new = not size_of(path)
    if is_new:
        make_folder(path.parent)
    with opened(path, os.O_RDWR | os.O_CREAT) as descriptor:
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
