"""Collects what an error says about itself, however an SDK or a gateway wrapped it."""

import re
from collections.abc import Mapping
from contextlib import suppress

from turnledger_infrastructure.models.attributes import at, is_object

_MAX_CAUSES = 8
_MAX_DEPTH = 5
_MAX_ITEMS = 4
# A server may quote the whole request after its complaint.
_MAX_TEXT = 4000

# Only these are opened: beside them lie the prompt and the output, which may say anything.
_WRAPPERS = ("body", "response", "error", "Error", "details", "metadata", "ResponseMetadata")
_TEXTS = ("message", "Message", "detail", "raw")
_STATUSES = ("status_code", "status", "HTTPStatusCode", "code")
_CODES = ("error_code", "code", "Code", "status", "type")  # the most telling first
_COUNTS = {"n_prompt_tokens": "input_tokens", "n_ctx": "limit"}

_CODE = re.compile(r"[A-Za-z][A-Za-z0-9_.-]{0,63}")
_STATUS = re.compile(r"[1-5][0-9][0-9]")
_NOT_CODES = frozenset({"error", "failed", "response.failed"})


class Evidence:
    """The statuses, codes and messages of an error, its body and its causes, outermost first."""

    def __init__(self, error: object) -> None:
        self.statuses: list[int] = []
        self.counts: dict[str, int] = {}
        self.param = ""
        self._codes: list[tuple[int, str]] = []
        self._classes: list[str] = []
        self._texts: list[str] = []
        for _ in range(_MAX_CAUSES):
            self._read_link(error)
            if not isinstance(error, BaseException) or error.__cause__ is None:
                break
            error = error.__cause__

    @property
    def status(self) -> int | None:
        """A failure inside a 200 may name the status that it stands for."""
        return next((s for s in self.statuses if s >= 400), next(iter(self.statuses), None))

    @property
    def code(self) -> str | None:
        return min(self._codes, key=lambda ranked: ranked[0])[1] if self._codes else None

    @property
    def names(self) -> set[str]:
        """Every code and exception class, in lower case."""
        return {name.lower() for name in (*self._classes, *(code for _, code in self._codes))}

    @property
    def text(self) -> str:
        # A gateway written in Go quotes the provider's JSON with `>` escaped.
        return "\n".join(self._texts).replace("\\u003e", ">")

    def _read_link(self, error: object) -> None:
        known = len(self._texts)
        self._read(error, 0)
        if isinstance(error, BaseException):
            self._classes.append(type(error).__name__)
            # Pydantic's error, from an SDK's `parse`, quotes the model and not the provider.
            if len(self._texts) == known and not hasattr(type(error), "error_count"):
                with suppress(Exception):
                    self._read(str(error), 0)

    def _read(self, value: object, depth: int) -> None:
        if value is None or depth > _MAX_DEPTH:
            return
        if isinstance(value, str):
            self._texts.append(value[:_MAX_TEXT])
        elif isinstance(value, list | tuple):
            for item in value[:_MAX_ITEMS]:
                self._read(item, depth + 1)
        else:
            self._read_fields(value)
            # Anything else, such as an HTTP response, has only a status to give.
            if is_object(value) or isinstance(value, BaseException):
                self._open(value, depth)

    def _open(self, value: object, depth: int) -> None:
        for key in _WRAPPERS:
            inner = _field(value, key)
            if key == "metadata" and isinstance(inner, Mapping):
                # OpenRouter's holds the upstream error, and a response's is the caller's own.
                inner = inner.get("raw")
            self._read(inner, depth + 1)

    def _read_fields(self, value: object) -> None:
        for key in _STATUSES:
            status = _field(value, key)
            if isinstance(status, str) and _STATUS.fullmatch(status):
                status = int(status)
            if isinstance(status, int) and 100 <= status < 600:
                self.statuses.append(int(status))
        for rank, key in enumerate(_CODES):
            code = _field(value, key)
            if isinstance(code, str) and _CODE.fullmatch(code) and code not in _NOT_CODES:
                self._codes.append((rank, code))
        for key in _TEXTS:
            if isinstance(text := _field(value, key), str) and text:
                self._texts.append(text[:_MAX_TEXT])
        for key, meaning in _COUNTS.items():
            if type(count := _field(value, key)) is int and 0 < count < 2**40:
                self.counts.setdefault(meaning, count)
        if isinstance(param := _field(value, "param"), str):
            self.param = self.param or param


def _field(value: object, key: str) -> object:
    try:
        return at(value, key)
    except Exception:
        # A property of someone else's exception must not hide the error being classified.
        return None
