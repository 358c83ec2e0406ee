"""Medians of work done in turns, so that a slow moment of the machine falls on everyone."""

from collections.abc import Awaitable, Callable, Iterable
from random import Random
from statistics import median
from time import perf_counter


async def milliseconds(work: Awaitable[object]) -> float:
    started = perf_counter()
    await work
    return (perf_counter() - started) * 1000


async def medians(
    names: Iterable[str], rounds: int, measure: Callable[[str, int], Awaitable[float]]
) -> dict[str, float]:
    """`measure` is given a name and the round's number."""
    samples: dict[str, list[float]] = {name: [] for name in names}
    random = Random(0)
    for number in range(rounds):
        # In a fixed order, each would always inherit the same neighbour's caches and disk queue.
        for name in random.sample(list(samples), len(samples)):
            samples[name].append(await measure(name, number))
    return {name: median(taken) for name, taken in samples.items()}
