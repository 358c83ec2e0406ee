"""Reads back what a summary stood for, so that it can be written again from what survives."""

from collections.abc import Iterator

from msgspec.structs import replace

from turnledger.core.commit import Stream
from turnledger.core.features import Features
from turnledger_domain.blocks import Block
from turnledger_domain.briefing import Place, as_sources
from turnledger_domain.messages import Message
from turnledger_domain.runs import versions_in
from turnledger_domain.session import events as ev
from turnledger_domain.session.aggregate import Session
from turnledger_domain.session.compaction import Plan, is_blank, request_for


def from_the_log(stream: Stream[Session], features: Features, plan: Plan) -> Plan:
    """The plan, with the original messages in place of each stand-in and each erased summary."""
    state = stream.state
    covered = [message for message in state.live.values() if message.version in plan.covered]
    lacking = {m.version for m in covered if m.version in state.stand_ins or is_blank(m)}
    if not lacking:
        return plan
    found = list(_originals(stream, features, lacking))[::-1]
    # A handoff moves the last turns, and quotes their requests too.
    moved = {m.text for m in state.live.values() if m.role == "user"}
    messages = [m for m, (holder, _) in found if holder == stream.id or m.text not in moved]
    messages += (message for message in covered if message.version not in lacking)
    request = request_for(state.id, messages, plan.request.budget)
    return replace(plan, request=request, made_from=as_sources(place for _, place in found))


def _originals(
    stream: Stream[Session], features: Features, lacking: set[int]
) -> Iterator[tuple[Message, Place]]:
    """Latest first, as far back as the last summary that is sound.

    Only what a compaction replaced is read, so nothing retracted or cleared before it comes back.
    What was placed in the context again has had another fate since, and is left to that.
    """
    assert stream.head is not None
    wanted, elsewhere = set(lacking), set(stream.state.live)
    clips: dict[int, tuple[Block, ...]] = {}
    for _, event in stream.scope.log.reader.backward(stream.id, stream.head):
        match data := event.data:
            case ev.Retracted() | ev.Rewritten() | ev.Placed():
                elsewhere.update(versions_in(data.replaced))
            case ev.Clipped(content=tuple(content)):
                clips.setdefault(data.version, content)
        if event.version not in wanted or (message := ev.message_of(event)) is None:
            continue
        wanted.remove(event.version)
        if isinstance(data, ev.Compacted) and (event.erased or data.origin in ev.STAND_INS):
            wanted.update(set(versions_in(data.replaced)) - elsewhere)
        elif isinstance(data, ev.Appended) and data.delivers and is_blank(message):
            yield from reversed(features.behind(stream, data.delivers))
        elif not message.erased:
            if message.role != "summary":
                message = replace(message, content=clips.get(event.version, message.content))
            yield message, (stream.id, event.version)
        if not wanted:
            return
