"""Work that has to call out midway, written once for sync and async callers.

Such work is a generator. It yields each outside call, and a driver sends back the result or throws
in the error. The core thus never calls a model, and holds no lock while one is being called.
"""

from collections.abc import Callable, Generator
from contextlib import closing
from functools import partial
from inspect import isawaitable, iscoroutine
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from turnledger_domain.errors import InvalidArgument

R = TypeVar("R")


class Outside(NamedTuple):
    """A call to the host's code. `what` names it in errors: "The summarizer"."""

    what: str
    call: "partial[Any]"


Steps: TypeAlias = Generator[Outside, Any, R]


class Done(NamedTuple, Generic[R]):
    result: R


def advance(resume: Callable[[], Outside]) -> Outside | Done[Any]:
    try:
        return resume()
    except StopIteration as stopped:
        return Done(stopped.value)


def drive(steps: Steps[R]) -> R:
    """An interrupt closes the steps, which lets them record that they were abandoned."""
    with closing(steps):
        step = advance(partial(next, steps))
        while isinstance(step, Outside):
            try:
                resume = partial(steps.send, not_awaitable(step.what, step.call()))
            except Exception as error:
                resume = partial(steps.throw, error)
            step = advance(resume)
    result: R = step.result
    return result


def not_awaitable(what: str, result: R) -> R:
    if not isawaitable(result):
        return result
    if iscoroutine(result):
        result.close()
    raise InvalidArgument(
        f"{what} is async: it returned {type(result).__name__}, which nothing here awaits. "
        "Pass a sync one, or use the async API (AsyncLedger, acall, astream)."
    )
