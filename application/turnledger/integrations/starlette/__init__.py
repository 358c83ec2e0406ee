"""Responses for FastAPI and Starlette: streamed turns, followed events and errors."""

from turnledger.integrations._shared import require_extra

require_extra("starlette", "web")

from turnledger.integrations.starlette.responses import (  # noqa: E402
    EventStream,
    TurnStream,
    error_response,
)

__all__ = ["EventStream", "TurnStream", "error_response"]
