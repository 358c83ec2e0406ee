"""Forked processes that report to their parent, and can be killed."""

import multiprocessing
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import combinations
from multiprocessing.connection import Connection
from typing import Any, Self, TypeAlias

PATIENCE_SECONDS = 120

Report: TypeAlias = Callable[[Any], None]
Meet: TypeAlias = Callable[[], object]


class _Failure(str):
    """A worker's traceback."""


class Worker:
    """Runs `work(report, *arguments)`. The parent must hold no open store when it starts one.

    Forking is quick, and needs nothing to be importable or picklable except the reports.
    """

    def __init__(self, work: Callable[..., object], *arguments: object) -> None:
        context = multiprocessing.get_context("fork")
        self._reports, sender = context.Pipe(duplex=False)

        def run() -> None:
            self._reports.close()
            try:
                work(sender.send, *arguments)
            except Exception:
                sender.send(_Failure(traceback.format_exc()))

        self._process = context.Process(target=run, daemon=True)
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
        with suppress(EOFError):
            while True:
                yield self.next_report()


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

    def keep_ends_of(worker: int | None) -> None:
        for pair in [pair for pair in ends if pair[0] != worker]:
            ends.pop(pair).close()

    def meet() -> None:
        try:
            for end in ends.values():
                end.send_bytes(b"")
            for end in ends.values():
                end.recv_bytes()
        except (EOFError, OSError):
            raise _Abandoned from None

    def run(report: Report, worker: int) -> None:
        keep_ends_of(worker)
        with suppress(_Abandoned):
            work(report, meet, *shares[worker])

    with ExitStack() as stack:
        workers = [stack.enter_context(Worker(run, number)) for number in range(len(shares))]
        keep_ends_of(None)
        yield workers
