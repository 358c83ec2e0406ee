"""Runs work in a fresh process, so that its peak memory is its own."""

import resource
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from time import perf_counter, process_time
from typing import NamedTuple, TypeVar

T = TypeVar("T")


class Cost(NamedTuple):
    """The times leave out starting Python. The peak of resident memory includes it."""

    events: int
    seconds: float
    cpu_seconds: float
    peak_bytes: int


def apart(work: Callable[..., T], *arguments: object) -> T:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(work, *arguments).result()


def cost_of(work: Callable[[], int]) -> Cost:
    """`work` returns how many events it handled."""
    started, cpu_started = perf_counter(), process_time()
    events = work()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak *= 1 if sys.platform == "darwin" else 1024
    return Cost(events, perf_counter() - started, process_time() - cpu_started, peak)
