"""Has an extractor read the messages that none has read, and keeps the items that cite one."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from turnledger.extension_handles import following
from turnledger.memory import remembering
from turnledger.memory.events import Extracted
from turnledger.memory.knowledge import reachable
from turnledger.memory.notebook import Notebook
from turnledger.steps import Outside, Steps
from turnledger.stream import Stream
from turnledger.summarising import report_usage
from turnledger_domain.errors import InvalidArgument
from turnledger_domain.events import Event
from turnledger_domain.extractions import ExtractionRequest, Extractor
from turnledger_domain.knowledge import Remembered
from turnledger_domain.messages import Message
from turnledger_domain.session.aggregate import Session
from turnledger_domain.session.events import message_of
from turnledger_domain.summaries import SummaryRequest, pieces
from turnledger_infrastructure.logs import log

if TYPE_CHECKING:
    from turnledger.memory.extracted_items import Item


class Findings(NamedTuple):
    """What was found in the messages up to version `until`, which is 0 if none were read."""

    until: int = 0
    items: tuple[Remembered | Extracted, ...] = ()

    def events(self, stream: Stream[Session]) -> list[Event]:
        """Without what another extractor has covered, or an erasure has reached, meanwhile."""
        read = following(stream, Notebook).state().extracted_until
        reader = stream.scope.parts.reader
        cited = ((item, item.sources()[0].versions[0][0]) for item in self.items)
        items = [item for item, at in cited if at > read and not reader.at(stream.id, at).erased]
        knowledge = [item for item in items if isinstance(item, Remembered)]
        known = reachable(stream, []) if knowledge else []
        progress = (item for item in items if isinstance(item, Extracted))
        return [*remembering.identified(knowledge, stream.state.user, known), *progress]


def require_extractor(extractor: object) -> None:
    if extractor is not None and not callable(extractor):
        raise InvalidArgument("An extractor is a function from an ExtractionRequest to items.")


def extract(stream: Stream[Session], extractor: Extractor | None) -> Steps[Findings]:
    """Nothing is read while calls are open. The next extraction takes that in too."""
    if extractor is None or stream.state.exchange.open:
        return Findings()
    from turnledger.memory.extracted_items import valid_items

    until, unread = stream.version, tuple(_unread(stream))
    if not unread:
        return Findings()
    window = getattr(extractor, "window", None)
    whole = SummaryRequest(stream.id.id, unread, None, 0)
    found: list[Remembered | Extracted] = []
    for messages in pieces(whole, max(window // 2 - 400, 100)) if window else [unread]:
        request = ExtractionRequest(stream.id.id, messages)
        answer = yield Outside("The extractor", partial(extractor, request))
        report_usage(stream, "extraction", answer)
        items, given = valid_items(answer)
        shown = {message.version: message for message in messages}
        kept = [event for item in items if (event := _event(item, shown, until))]
        if len(kept) < given:
            log.warning("items_dropped", session=stream.id.id, dropped=given - len(kept))
        found += kept
    return Findings(until, tuple(found))


def _unread(stream: Stream[Session]) -> Iterator[Message]:
    first = following(stream, Notebook).state().extracted_until + 1
    assert stream.head is not None
    for event in stream.scope.parts.reader.forward(stream.id, first, stream.head):
        message = message_of(event)
        if message and message.role in ("user", "assistant", "tool") and not message.erased:
            yield message


def _event(item: "Item", shown: Mapping[int, Message], until: int) -> Remembered | Extracted | None:
    cited = shown.get(item.version)
    # Otherwise a fetched page could plant what would pass for the user's wishes.
    if cited is None or (item.kind == "feedback" and cited.role != "user"):
        return None
    if item.kind == "completed" or item.kind == "in_progress":
        return Extracted(item.kind, item.text, item.version, until)
    path = item.path if item.kind == "artifact" else None
    try:
        new = remembering.proposed(
            item.text, item.kind, area=item.area or None, why=item.why, path=path or None
        )
    except InvalidArgument:
        return None
    return replace(new, cites=(item.version,), extracted=True)
