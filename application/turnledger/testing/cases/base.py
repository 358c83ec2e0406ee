"""What a store's author supplies, and the fixtures made from it."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import ClassVar
from uuid import uuid4

import pytest

from turnledger_infrastructure.stores.base import Store

_ABILITIES = ("persistence", "processes", "erasure", "heads", "positions", "log_id")


class Cases:
    lacks: ClassVar[Mapping[str, str]] = {}

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if not isinstance(cls.lacks, Mapping) or not set(cls.lacks) <= set(_ABILITIES):
            raise TypeError(f"`lacks` maps any of {', '.join(_ABILITIES)} to a reason.")

    def open_store(self, location: Path) -> Store:
        """Open the log at this location, starting one if there is none.

        `location` is a folder, empty at first. Its name is a unique SQL identifier, so a store on
        a server can name a schema after it. This is also called in forked processes.
        """
        raise NotImplementedError("Define open_store(self, location) to return your store.")

    @pytest.fixture
    def location(self, tmp_path: Path) -> Path:
        """An empty folder for one case."""
        return new_location(tmp_path)

    @pytest.fixture
    def store(self, location: Path) -> Iterator[Store]:
        """A store opened there, and closed after the case."""
        with self._opened(location) as store:
            yield store

    def _opened(self, location: Path) -> "closing[Store]":
        return closing(self.open_store(location))

    def _needs(self, *abilities: str) -> None:
        for ability in abilities:
            if ability in self.lacks:
                pytest.skip(f"The store lacks {ability}: {self.lacks[ability]}")


def new_location(parent: Path) -> Path:
    location = parent / f"store_{uuid4().hex[:16]}"
    location.mkdir()
    return location
