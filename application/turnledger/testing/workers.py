"""Processes that report to their parent, and can be killed."""

import inspect
import multiprocessing
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import combinations
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self, TypeAlias

PATIENCE_SECONDS = 120

Report: TypeAlias = Callable[[Any], None]
Meet: TypeAlias = Callable[[], object]


class _Failure(str):
    """A worker's traceback."""


class Worker:
    """Runs `work(report, *arguments)`. The parent must hold no open store when it starts one.

    It forks, which is quick. Where there is no `fork` it starts a new Python, to which the work
    and its arguments are pickled.
    """

    def __init__(self, work: Callable[..., object], *arguments: object) -> None:
        self._reports, sender = multiprocessing.Pipe(duplex=False)
        context: Any = multiprocessing.get_context("fork" if hasattr(os, "fork") else "spawn")
        self._process = context.Process(
            target=_run, args=(sender, _inherited([self._reports]), work, arguments), daemon=True
        )
        with _importable(work, *arguments):
            self._process.start()
        sender.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.kill()
        self._reports.close()
        self._process.close()

    @property
    def has_ended(self) -> bool:
        return not self._process.is_alive()

    def kill(self) -> None:
        self._process.kill()
        self._process.join()

    def next_report(self) -> Any:
        if not self._reports.poll(PATIENCE_SECONDS):
            raise AssertionError(f"A worker has been silent for {PATIENCE_SECONDS} seconds.")
        report = self._reports.recv()
        if isinstance(report, _Failure):
            raise AssertionError(f"A worker failed:\n{report}")
        return report

    def reports(self) -> Iterator[Any]:
        """Those not yet read, until the process ends."""
        with suppress(EOFError, BrokenPipeError):  # Windows raises the second.
            while True:
                yield self.next_report()


def _run(
    sender: Connection,
    inherited: Sequence[Connection],
    work: Callable[..., object],
    arguments: Sequence[object],
) -> None:
    for end in inherited:
        end.close()
    try:
        work(sender.send, *arguments)
    except Exception:
        sender.send(_Failure(traceback.format_exc()))


def _inherited(ends: Sequence[Connection]) -> Sequence[Connection]:
    """A forked worker has a copy of every pipe, which would keep the others' ends open."""
    return ends if hasattr(os, "fork") else []


@contextmanager
def _importable(*values: object) -> Iterator[None]:
    """A new Python gets our path, but pytest can import a test's class from a folder not on it."""
    before = sys.path.copy()
    for method in filter(inspect.ismethod, values):
        module = type(method.__self__).__module__
        file, depth = getattr(sys.modules.get(module), "__file__", ""), module.count(".")
        sys.path += map(str, Path(file).parents[depth : depth + 1])
    try:
        yield
    finally:
        sys.path[:] = before


class _Abandoned(BaseException):
    """Another worker of the team has ended."""


@contextmanager
def team(work: Callable[..., object], shares: Sequence[Sequence[object]]) -> Iterator[list[Worker]]:
    """Runs `work(report, meet, *share)` for each share. `meet()` waits until all have called it.

    They meet over pipes, which close however a worker ends. The others then end quietly, so
    none is left waiting, and the failure that is reported is the cause.
    """
    ends: dict[tuple[int, int], Connection] = {}
    for one, other in combinations(range(len(shares)), 2):
        ends[one, other], ends[other, one] = multiprocessing.Pipe()

    with ExitStack() as stack:
        workers = []
        for number, share in enumerate(shares):
            own = [end for pair, end in ends.items() if pair[0] == number]
            others = _inherited([end for end in ends.values() if end not in own])
            workers.append(stack.enter_context(Worker(_take_part, own, others, work, share)))
        for end in ends.values():
            end.close()
        yield workers


def _take_part(
    report: Report,
    own: Sequence[Connection],
    inherited: Sequence[Connection],
    work: Callable[..., object],
    share: Sequence[object],
) -> None:
    def meet() -> None:
        try:
            for end in own:
                end.send_bytes(b"")
            for end in own:
                end.recv_bytes()
        except (EOFError, OSError):
            raise _Abandoned from None

    for end in inherited:
        end.close()
    with suppress(_Abandoned):
        work(report, meet, *share)
