"""Structured logs, silent until the host configures structlog or the standard library's logging."""

import logging
import sys
from functools import cache
from typing import Any

_standard = logging.getLogger("turnledger")


class Log:
    """Give it ids, versions and timings, and never message content."""

    def debug(self, event: str, **fields: object) -> None:
        self._emit(logging.DEBUG, event, fields)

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
        return {"msg": as_text(logger, method, fields.copy()), "extra": fields}

    return structlog.wrap_logger(_standard, [render], structlog.stdlib.BoundLogger)


log = Log()
