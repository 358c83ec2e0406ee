"""The order again, split into a file for each tenant.

It is filled a stretch at a time, and readers take what lies past its reach from the order itself.
Nothing in it is synced or trusted: whatever does not check out is made again from the order.
"""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from uuid import uuid4

import msgspec

from turnledger_domain.errors import StoreError
from turnledger_infrastructure import private_files
from turnledger_infrastructure.stores.base import prefix_in
from turnledger_infrastructure.stores.jsonl import checked, files, order
from turnledger_infrastructure.stores.jsonl.folder import Folder, file_name
from turnledger_infrastructure.stores.jsonl.lines import lines_near, open_to_seek
from turnledger_infrastructure.stores.jsonl.order import POSITION, Place

STRETCH = 256
_STEP = 8192


class _Run(msgspec.Struct):
    """`previous` is the tenant's position before this one, so that a missing line shows."""

    position: int
    previous: int
    stream: str
    version: int
    count: int = 1


class _Part(msgspec.Struct, frozen=True, array_like=True):
    """A tenant's last position, and the size of its file."""

    last: int = 0
    size: int = 0


class _Reach(msgspec.Struct, frozen=True):
    """`last` ties the index to the order. `gaps` are positions that follow ones of no stream."""

    build: str = ""
    last: Place = (0, "", 0)
    parts: dict[str, _Part] = {}
    gaps: tuple[int, ...] = ()


class _Unsound(Exception):
    pass


class TenantIndex:
    """Tenants are named by the prefix of their streams, and `end` is the log's last position."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._home = folder.path / "tenants"
        self._reach_file = self._home / "reach.json"
        self._cached: tuple[object, _Reach] = (None, _Reach())

    def prefixes(self, end: int) -> set[str]:
        reach = self._reach()
        return {*reach.parts, *(prefix_in(place[1]) for place in self._past(reach.last[0], end))}

    def last_position(self, prefix: str, end: int) -> int:
        reach = self._reach()
        own = (place[0] for place in self._past(reach.last[0], end) if place[1].startswith(prefix))
        return max(own, default=reach.parts.get(prefix, _Part()).last)

    def places(self, prefix: str, after: int, limit: int, end: int) -> tuple[list[Place], bool]:
        """The tenant's next places, and whether a position of no stream was passed over."""
        reach = self._reach()
        try:
            found = list(islice(self._indexed(prefix, reach, after), limit))
            if self._stored().build != reach.build:
                found, reach = [], _Reach()
        except _Unsound:
            self.discard()
            found, reach = [], _Reach()
        gaps, position = list(reach.gaps), max(after, reach.last[0])
        for place in self._past(position, end) if len(found) < limit else ():
            gaps += [place[0]] if place[0] != position + 1 else []
            found += [place] if place[1].startswith(prefix) else []
            position = place[0]
            if len(found) == limit:
                break
        last = found[-1][0] if len(found) == limit else end
        return found, position < last or any(after < gap <= last for gap in gaps)

    def is_behind(self, end: int) -> bool:
        return end - self._reach().last[0] >= 2 * STRETCH

    def extend(self, end: int) -> bool:
        """Take one short step, under the lock, and return whether it got anywhere."""
        with suppress(OSError, StoreError):  # Readers are only slower without it.
            return self._extend(self._reach(), end)
        return False

    def discard(self) -> None:
        with suppress(OSError):
            self._reach_file.unlink()

    def _extend(self, reach: _Reach, end: int) -> bool:
        if not reach.build:
            self.discard()  # First, so that a reader of the old files sees that they are gone.
        parts, gaps, last = dict(reach.parts), list(reach.gaps), reach.last
        runs = defaultdict[str, list[_Run]](list)
        for place in islice(self._past(last[0], end), _STEP):
            position, stream, version = place
            gaps += [position] if position != last[0] + 1 else []
            prefix = prefix_in(stream)
            part = parts.get(prefix, _Part())
            if runs[prefix] and last == (position - 1, stream, version - 1):
                runs[prefix][-1].count += 1
            else:
                runs[prefix].append(_Run(position, part.last, stream, version))
            parts[prefix], last = _Part(position, part.size), place
        if not runs:
            return False
        for prefix, new in runs.items():
            lines, part = b"".join(map(checked.encode, new)), parts[prefix]
            self._write(self._home / file_name(prefix), lines, part.size)
            parts[prefix] = _Part(part.last, part.size + len(lines))
        draft = files.draft_of(self._reach_file)
        reach = _Reach(reach.build or uuid4().hex, last, parts, tuple(gaps))
        self._write(draft, checked.encode(reach), 0)
        draft.replace(self._reach_file)
        return True

    def _write(self, path: Path, content: bytes, offset: int) -> None:
        private_files.make_folder(self._home, like=self._folder.identity)
        private_files.make_file(path, like=self._folder.identity)
        with path.open("r+b") as file:
            file.seek(offset)
            file.write(content)
            file.truncate()

    def _indexed(self, prefix: str, reach: _Reach, after: int) -> Iterator[Place]:
        part = reach.parts.get(prefix, _Part())
        if after >= part.last:
            return
        with suppress(OSError), open_to_seek(self._home / file_name(prefix)) as file:
            size = min(part.size, file.seek(0, os.SEEK_END))
            for line in lines_near(file, size, POSITION, after + 1):
                run = checked.decode(line, _Run)
                if run is None or run.previous > after or not run.stream.startswith(prefix):
                    break
                for position in range(max(run.position, after + 1), run.position + run.count):
                    yield position, run.stream, run.version + position - run.position
                    after = position
        if after != part.last:
            raise _Unsound

    def _past(self, position: int, end: int) -> Iterator[Place]:
        return order.places(self._folder, position + 1, end) if position < end else iter(())

    def _reach(self) -> _Reach:
        """An index of another order, as after a partial restore, counts as none."""
        reach = self._stored()
        position = reach.last[0]
        with suppress(StoreError):
            if position and list(self._past(position - 1, position)) == [reach.last]:
                return reach
        return _Reach()

    def _stored(self) -> _Reach:
        try:
            with self._reach_file.open("rb") as file:
                # It starts with its build and its last place, so these tell one from the next.
                start, (seen, reach) = file.read(128), self._cached
                mark = start, os.fstat(file.fileno()).st_mtime_ns
                if mark != seen:
                    reach = checked.decode(start + file.read(), _Reach) or _Reach()
                    self._cached = mark, reach
                return reach
        except OSError:
            return _Reach()
