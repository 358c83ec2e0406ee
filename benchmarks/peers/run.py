"""What a row is given."""

from dataclasses import dataclass
from pathlib import Path

from benchmarks.peers.databases import sqlite_file


@dataclass(frozen=True)
class Run:
    folder: Path
    scale: float

    def scaled(self, count: int) -> int:
        return max(round(count * self.scale), 1)

    def file(self, name: str) -> Path:
        return sqlite_file(self.folder, name)
