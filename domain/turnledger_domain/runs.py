"""Lists of versions, written as inclusive ranges so that long ones stay small."""

from collections.abc import Iterable, Iterator
from typing import TypeAlias

Runs: TypeAlias = tuple[tuple[int, int], ...]


def to_runs(versions: Iterable[int]) -> Runs:
    """Keep the order: 1, 2, 9, 5, 6 becomes (1, 2), (9, 9), (5, 6)."""
    runs: list[tuple[int, int]] = []
    for version in versions:
        if runs and runs[-1][1] == version - 1:
            runs[-1] = (runs[-1][0], version)
        else:
            runs.append((version, version))
    return tuple(runs)


def versions_in(runs: Runs) -> Iterator[int]:
    for first, last in runs:
        yield from range(first, last + 1)


def describe_runs(runs: Runs) -> str:
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)
