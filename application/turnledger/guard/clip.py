"""Chooses results, media and summaries to clip, and records it. Pinned messages stay whole."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from msgspec.structs import replace

from turnledger.features.model_calls.sizes import media_in
from turnledger.guard.budget import Budget
from turnledger.guard.precedent import precedent_of
from turnledger_domain.blocks import Block, Media, Opaque, Text, ToolResult
from turnledger_domain.exchange import pair
from turnledger_domain.messages import Message
from turnledger_domain.tokens import TokenCounter, shorten
from turnledger_infrastructure.formats.embedded import without_embedded
from turnledger_infrastructure.llm.media_costs import media_tokens

B = TypeVar("B", bound=Block)

_SMALLEST_CLIP = 100
_EXCHANGE_SHARE = 4
_GOAL = 0.9
# A clip spoils the prompt cache from there on, so it has to be worth that.
_WORTH_CLIPPING = 1.25


class Clipper:
    """Each method says whether it clipped anything. Caps are estimates, and rooms are tokens."""

    def __init__(self, budget: Budget) -> None:
        self._budget, self._settings = budget, budget.settings

    def enforce_limits(self) -> None:
        settings, budget = self._settings, self._budget
        if settings.max_result_tokens:
            self._results(dict.fromkeys(self._result_sizes(), settings.max_result_tokens), worth=1)
        self._media(self._with_media(), self._is_oversized)
        images = sum(size.images for size in budget.sizes().values())
        if images > settings.max_images or budget.bytes() > settings.max_bytes:
            # Going down to half leaves the clips where they are for many calls to come.
            spare_images = images - (settings.max_images + 1) // 2
            spare_bytes = budget.bytes() - settings.max_bytes // 2
            self._oldest_media(
                images=spare_images if images > settings.max_images else 0,
                bytes=spare_bytes if budget.bytes() > settings.max_bytes else 0,
            )
            if budget.bytes() > settings.max_bytes or (images and not settings.max_images):
                self._media(self._with_media())

    def oversized(self, room: int) -> bool:
        """Hold each exchange's results to a share of the room, and drop media already seen."""
        sizes, messages = self._result_sizes(), list(self._budget.state.live.values())
        share = self._budget.as_estimate(room / _EXCHANGE_SHARE)
        caps = dict.fromkeys(sizes, share)
        for members in pair(messages).exchanges:
            results = [v for index in members if (v := messages[index].version) in sizes]
            caps |= dict.fromkeys(results, _level([sizes[v] for v in results], share))
        clipped = self._results(caps)
        if self._budget.tokens() <= room:
            return clipped
        return self._media(self._with_media(old=True)) or clipped

    def harder(self, room: int) -> bool:
        """Level the results down until the request fits."""
        sizes = self._result_sizes()
        cap = _level(list(sizes.values()), sum(sizes.values()) - self._excess(room * _GOAL))
        return self._results(dict.fromkeys(sizes, cap), worth=1.05)

    def recent_media(self, room: int, *, only_if_enough: bool = False) -> bool:
        """Drop as much media as it takes, even what the model has not seen yet, oldest first."""
        found, sizes, excess = self._with_media(), self._budget.sizes(), self._excess(room)
        if only_if_enough and sum(sizes[message.version].media for message in found) < excess:
            return False
        return self._oldest_media(tokens=max(excess, 1)) or self._media(found)

    def summary(self, room: int, *, keeping: int) -> bool:
        """Shorten a summary that was written for more room, but not below `keeping` tokens."""
        budget, count, clips = self._budget, self._budget.meter.count, {}
        for version, message in budget.state.live.items():
            first = message.content[0] if message.role == "summary" and message.content else None
            if isinstance(first, Text) and version not in budget.state.pinned:
                size = count(first.text)
                cap = max(size - self._excess(room * _GOAL), budget.as_estimate(keeping), 10)
                if size > cap * _WORTH_CLIPPING or (size > cap and not keeping):
                    excerpt = replace(first, text=shorten(first.text, cap, count))
                    clips[version] = (excerpt, *message.content[1:])
        return self._commit(clips)

    def after_refused_bytes(self) -> bool:
        """The provider does not say which image it means. The largest go first."""
        sizes = [len(item.data or "") for m in self._with_media() for item in media_in(m.content)]
        if not sizes:
            return False
        if max(sizes) > 2 * min(sizes):
            return self._media(self._with_media(), lambda m: len(m.data or "") * 2 > max(sizes))
        return self._oldest_media(bytes=sum(sizes) // 2 + 1) or self._media(self._with_media())

    def longer_than(self, characters: int) -> bool:
        live = self._budget.state.live
        long = [v for v in self._result_sizes() if len(live[v].text) > characters]
        return self._commit({v: self._shortened(v, characters * 9 // 10, len) for v in long})

    def _excess(self, room: float) -> int:
        return self._budget.as_estimate(self._budget.tokens() - room)

    def _result_sizes(self) -> dict[int, int]:
        state = self._budget.state
        return {
            version: size.tokens - size.media
            for version, size in self._budget.sizes().items()
            if state.live[version].result and version not in state.pinned
        }

    def _results(self, caps: Mapping[int, int], worth: float = _WORTH_CLIPPING) -> bool:
        budget, sizes, clips = self._budget, self._result_sizes(), {}
        for version, cap in caps.items():
            if sizes[version] > max(cap, _SMALLEST_CLIP) * worth:
                content = self._shortened(version, max(cap, _SMALLEST_CLIP), budget.meter.count)
                size = budget.meter.message(Message("tool", content), b"", budget.format, False)
                shown = budget.sizes()[version]
                if size.tokens < shown.tokens and size.bytes < shown.bytes:
                    clips[version] = content
        return self._commit(clips)

    def _shortened(self, version: int, cap: int, count: TokenCounter) -> tuple[Block, ...]:
        shown = self._budget.state.live[version]
        whole = self._budget.session.message(version) if shown.clipped else shown
        assert whole.result and shown.result
        text = "\n".join(part.text for part in whole.result.content if not isinstance(part, Media))
        notice = f"\n[Clipped from {len(text):,} characters. {self._how_to_fetch(shown)}]"
        framing = count(notice + shown.result.call_id) + 16
        excerpt = Text(shorten(text, max(cap - framing, cap // 4), count) + notice)
        return (replace(shown.result, content=(excerpt, *media_in(shown.content))),)

    def _with_media(self, *, old: bool = False) -> list[Message]:
        """Media is old once the model has answered it, unless it came with the current request."""
        state, sizes = self._budget.state, self._budget.sizes()
        messages = list(state.live.values())
        if old:
            request = next((m for m in reversed(messages) if m.role == "user"), None)
            while messages and not _is_a_reply(messages[-1]):
                messages.pop()
            messages = [message for message in messages if message is not request]
        return [m for m in messages if sizes[m.version].media and m.version not in state.pinned]

    def _oldest_media(self, *, images: int = 0, bytes: int = 0, tokens: int = 0) -> bool:
        """Drop that many images, bytes and tokens, but never the newest piece of media."""
        found, chosen = self._with_media(), set[int]()
        for item in [item for message in found for item in media_in(message.content)][:-1]:
            if max(images, bytes, tokens) <= 0:
                break
            chosen.add(_identity(item))
            images, bytes = images - (item.kind == "image"), bytes - len(item.data or "")
            tokens -= media_tokens(item, self._budget.format)
        return self._media(found, lambda media: _identity(media) in chosen)

    def _is_oversized(self, media: Media) -> bool:
        return media.kind == "image" and len(media.data or "") > self._settings.max_image_bytes

    def _media(
        self, messages: Iterable[Message], goes: Callable[[Media], bool] = lambda _: True
    ) -> bool:
        clips = {
            message.version: tuple(_without(message.content, goes, self._how_to_fetch(message)))
            for message in messages
            if any(map(goes, media_in(message.content)))
        }
        return self._commit(clips)

    def _how_to_fetch(self, message: Message) -> str:
        """A replay names the recorded place. One of another length would move every later cut."""
        if precedent := precedent_of(self._budget.session):
            whole = self._budget.session.message(message.version)
            same = [each for each in precedent.clipped if each.content == whole.content]
            message = min(same, key=lambda each: abs(each.version - whole.version), default=message)
        session, version = message.session_id, message.version
        if tool := self._settings.fetch_tool:
            return f'To read it whole, call {tool} with session_id="{session}", version={version}.'
        return f"The log has it whole: fetch version {version} of session {session}."

    def _commit(self, clips: Mapping[int, tuple[Block, ...]]) -> bool:
        if clips:
            state = self._budget.state
            # An erasure makes the handle load again, and these clips may then quote what is gone.
            self._budget.session._commit(
                lambda session: session.clip(clips) if session is state else [], exclusive=True
            )
        return bool(clips)


def _is_a_reply(message: Message) -> bool:
    """The output of a built-in tool, such as a screenshot, is stored under the assistant's role."""
    last = message.content[-1] if message.content else None
    is_output = isinstance(last, Opaque) and str(last.value.get("type")).endswith("_output")
    return message.role == "assistant" and not is_output


def _identity(media: Media) -> int:
    """Media inside a provider's block is found anew each time, but its string stays the same."""
    return id(media.url or media.data or media)


def _level(sizes: Sequence[int], total: int) -> int:
    """The highest cap that holds the sum of the sizes to `total`."""
    for index, size in enumerate(sorted(sizes)):
        level = total // (len(sizes) - index)
        if size > level:
            return level
        total -= size
    return max(sizes, default=0)


def _without(blocks: Sequence[B], goes: Callable[[Media], bool], how: str) -> Iterator[B | Text]:
    for block in blocks:
        if isinstance(block, ToolResult):
            yield replace(block, content=tuple(_without(block.content, goes, how)))
        elif isinstance(block, Opaque):
            notice = f"[Removed to fit the request. {how}]"
            yield replace(block, value=without_embedded(block.value, goes, notice))
        elif isinstance(block, Media) and goes(block):
            yield Text(f"[{block.kind.capitalize()} removed to fit the request. {how}]")
        else:
            yield block
