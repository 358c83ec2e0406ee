"""Forked processes that report to their parent, and can be killed."""

import multiprocessing
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from threading import BrokenBarrierError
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


@contextmanager
def team(work: Callable[..., object], shares: Sequence[Sequence[object]]) -> Iterator[list[Worker]]:
    """Runs `work(report, meet, *share)` for each share. `meet()` waits until all have called it.

    When one worker fails the others end quietly, so the failure that is reported is the cause.
    """
    barrier = multiprocessing.get_context("fork").Barrier(len(shares))

    def run(report: Report, *share: object) -> None:
        try:
            with suppress(BrokenBarrierError):
                work(report, barrier.wait, *share)
        except Exception:
            barrier.abort()
            raise

    with ExitStack() as stack:
        yield [stack.enter_context(Worker(run, *share)) for share in shares]
