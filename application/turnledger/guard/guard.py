"""The guard's public face."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Mapping
from functools import partial
from typing import Any, TypeVar

from turnledger.api.async_handles import AsyncSessionHandle
from turnledger.api.session import SessionHandle
from turnledger.core import steps as async_steps
from turnledger.core.steps import drive, in_thread
from turnledger.features.model_calls.parameters import Parameters
from turnledger.features.model_calls.sizes import Meter
from turnledger.guard import stream
from turnledger.guard.budget import Budget, ContextSize, GuardSettings
from turnledger.guard.call import Call
from turnledger.guard.precedent import Precedent, calling
from turnledger.guard.system import without_own_text
from turnledger_domain.errors import InvalidArgument
from turnledger_infrastructure.formats import require_format

R = TypeVar("R")

AnyHandle = SessionHandle | AsyncSessionHandle


class ContextGuard(GuardSettings):
    """Calls a model for a session, keeps the request within `window` tokens, and records it.

    One guard serves any number of sessions, threads and tasks.

    - `summarizer` writes summaries of up to `summary_tokens`: a tenth of the window, 4,000 at most.
    - `extractor` extracts knowledge before each compaction.
    - `compaction` is "summarize", "handoff" to go on in a new session, or "off" to clip only. A
      guard hands off only with a real summary, and compacts in place while its summarizer fails.
    - `threshold` is the share of the window, output included, past which to compact. A lower one
      gives cheaper calls and more summaries.
    - `keep_turns` recent turns stay whole, or that many exchanges of a single giant turn.
    - `min_gap` is the fewest calls from one compaction, or failed summary, to the next, unless the
      request would not fit.
    - `max_result_tokens` clips each result before it is first sent, which spares the prompt cache.
    - `max_bytes`, `max_image_bytes` (as base64) and `max_images` limit a request. The oldest media
      goes first, and pinned messages are never clipped.
    - `max_attempts` limits the requests for one call. Retrying a rate limit is the SDK's job.
    - `count_tokens` is a function from text to tokens, such as a real tokenizer's.
    - `overflow_patterns` are more regular expressions for an overflow. None overrides a rate limit.
    - `fetch_tool` names your tool that takes `session_id` and `version`, for clips to mention.
    - `needs_approval` is given each `ToolCall`. If it returns true or a reason, the call opens as
      waiting in the reply's own commit, so no crash can leave it free to run.
    - `before_compaction` and `after_compaction` are given a `Compaction`. The first may pin
      messages or call the model. An error in either ends the call.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        self._meter = Meter(self.count_tokens)
        self._windows: dict[tuple[str, str], int] = {}
        self._rules: dict[tuple[str, str], frozenset[str]] = {}

    def call(
        self, session: SessionHandle, send: Callable[..., R], /, *, format: str, **params: Any
    ) -> R:
        """Call `send(**rendered, **params)`, append the reply, and return the provider's response.

        Run the tools in `session.open_calls`: a call that was cut off is in the response alone.

        If another writer moves the session on during the call, `Conflict` is raised with the
        `reply`.
        """
        begin = self._prepared(session, _sync(session), send, format, params, streams=False)
        with calling(session):
            response: R = drive(begin().whole(send))
        return response

    async def acall(
        self,
        session: AnyHandle,
        send: Callable[..., Awaitable[R]],
        /,
        *,
        format: str,
        **params: Any,
    ) -> R:
        """`call`, for an async client. The summarizer and the hooks may be async too."""
        inner, run = _threaded(session)
        call = await run(self._prepared(session, inner, send, format, params, streams=False))
        with calling(inner):
            response: R = await async_steps.drive_async(call.whole(send), run)
        return response

    def stream(
        self, session: SessionHandle, send: Callable[..., Any], /, *, format: str, **params: Any
    ) -> Generator[Any, None, None]:
        """Yield the provider's events. `send` is an SDK's `create` or its `.stream`.

        The reply is appended just before its last event is yielded, and never if you stop earlier.

        A stream is retried only before its first event. One that ends early raises
        `ReplyIncomplete`.
        """
        begin = self._prepared(session, _sync(session), send, format, params, streams=True)
        return stream.stream(begin, send)

    def astream(
        self, session: AnyHandle, send: Callable[..., Any], /, *, format: str, **params: Any
    ) -> AsyncGenerator[Any, None]:
        """`stream`, for an async client and `async for`."""
        inner, run = _threaded(session)
        begin = self._prepared(session, inner, send, format, params, streams=True)
        return stream.astream(begin, send, run)

    def measure(self, session: SessionHandle, /, *, format: str, **params: Any) -> ContextSize:
        """How large that call's request would be as things stand. It writes nothing."""
        return self._budget(_sync(session), format, Parameters(params)).size()

    async def ameasure(self, session: AnyHandle, /, *, format: str, **params: Any) -> ContextSize:
        """`measure`, off the event loop."""
        inner, run = _threaded(session)
        size: ContextSize = await run(partial(self.measure, inner, format=format, **params))
        return size

    def _prepared(
        self,
        caller: AnyHandle,
        session: SessionHandle,
        send: Callable[..., object],
        format: str,
        given: Mapping[str, Any],
        *,
        streams: bool,
    ) -> Callable[[], Call]:
        """Check the arguments at once, and leave the store alone until the call begins."""
        require_format(format)
        if not callable(send):
            raise InvalidArgument(
                f"`send` is the SDK's method itself, such as client.messages.create, "
                f"not {type(send).__name__}."
            )
        params = Parameters(given)
        if streams:
            params.ask_for_stream(send)
        elif params.recorded.get("stream"):
            raise InvalidArgument("For stream=True, use guard.stream() or guard.astream().")

        def begin() -> Call:
            if isinstance(precedent := getattr(send, "precedent", None), Precedent):
                precedent.lead(session)
            return Call(self._budget(session, format, params), caller, self._rules)

        return begin

    def _budget(self, session: SessionHandle, format: str, params: Parameters) -> Budget:
        require_format(format)
        if system := params.recorded.get("system"):
            params.set_system(without_own_text(session._stream, system))
        return Budget(self, self._meter, self._windows, session, format, params)


def _sync(session: object) -> SessionHandle:
    if isinstance(session, SessionHandle):
        return session
    if isinstance(session, AsyncSessionHandle):
        raise InvalidArgument("This session is async. Use acall(), astream() or ameasure().")
    raise InvalidArgument(
        f"The guard takes a session from ledger.create() or resume(), not {type(session).__name__}."
    )


def _threaded(session: object) -> tuple[SessionHandle, async_steps.Run]:
    if isinstance(session, AsyncSessionHandle):
        return session._inner, session._do
    return _sync(session), in_thread
