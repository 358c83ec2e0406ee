"""Structured logs, silent until the host configures structlog or the standard library's logging."""

import logging
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

_standard = logging.getLogger("turnledger")


class Log:
    """Give it ids, versions and timings, and never message content."""

    def debug(self, event: str, **fields: object) -> None:
        self._emit(logging.DEBUG, event, fields)

    def info(self, event: str, **fields: object) -> None:
        self._emit(logging.INFO, event, fields)

    def warning(self, event: str, **fields: object) -> None:
        self._emit(logging.WARNING, event, fields)

    def _emit(self, level: int, event: str, fields: dict[str, object]) -> None:
        # structlog is slow to import, and a host that has not imported it has not configured it.
        structlog = sys.modules.get("structlog")
        if structlog and getattr(structlog, "is_configured", bool)():
            structlog.get_logger("turnledger").log(level, event, **fields)
        elif _standard.isEnabledFor(level) and _standard.hasHandlers():
            _through_standard().log(level, event, **fields)


@cache
def _through_standard() -> Any:
    import structlog

    as_text = structlog.processors.KeyValueRenderer(key_order=["event"])

    def render(logger: Any, method: str, fields: Any) -> dict[str, Any]:
        extra = {name: value for name, value in fields.items() if name not in taken}
        return {"msg": as_text(logger, method, fields.copy()), "extra": extra}

    # The standard library refuses a field that a record has already, and a host may bind any name.
    taken = {*vars(logging.makeLogRecord({})), "message", "asctime"}
    processors = [structlog.contextvars.merge_contextvars, render]
    return structlog.wrap_logger(_standard, processors, structlog.stdlib.BoundLogger)


def bind(**fields: object) -> Callable[[], None]:
    """Add to structlog's context, and return what undoes that in whichever context it is called."""
    context = getattr(sys.modules.get("structlog"), "contextvars", None)
    if context is None:
        return lambda: None
    before = context.get_contextvars()
    context.bind_contextvars(**fields)

    def undo() -> None:
        context.unbind_contextvars(*fields)
        context.bind_contextvars(**{name: before[name] for name in fields if name in before})

    return undo


log = Log()
