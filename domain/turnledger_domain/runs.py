"""Lists of versions, written as inclusive ranges so that long ones stay small."""

from bisect import bisect_right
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


def merged(runs: Iterable[tuple[int, int]], *, gap: int = 1) -> Runs:
    """Sort the runs, and join those that overlap or are at most `gap` apart."""
    joined: list[tuple[int, int]] = []
    for first, last in sorted(runs):
        if joined and first - joined[-1][1] <= gap:
            joined[-1] = (joined[-1][0], max(last, joined[-1][1]))
        else:
            joined.append((first, last))
    return tuple(joined)


def includes(sorted_runs: Runs, version: int) -> bool:
    return overlaps(sorted_runs, version, version)


def overlaps(sorted_runs: Runs, first: int, last: int) -> bool:
    index = bisect_right(sorted_runs, last, key=lambda run: run[0])
    return first <= last and index > 0 and sorted_runs[index - 1][1] >= first
