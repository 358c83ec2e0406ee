"""The commands of a session. Each checks the rules and returns events; none changes state."""

from collections.abc import Collection, Mapping, Sequence
from datetime import datetime

from turnledger_domain.blocks import Block
from turnledger_domain.errors import (
    InvalidArgument,
    InvalidMessage,
    SessionArchived,
    SessionNotFound,
)
from turnledger_domain.events import Event, Source
from turnledger_domain.folds import Owned
from turnledger_domain.messages import Message
from turnledger_domain.session import appending, compaction, editing, live_context, tool_calls
from turnledger_domain.session import events as ev
from turnledger_domain.session.state import Draft, SessionState
from turnledger_domain.streams import StreamId
from turnledger_domain.values import checked_id, require_room_for


def not_theirs(id: str) -> SessionNotFound:
    """It says nothing of who has the session, or of what is in it."""
    return SessionNotFound(f"This user has no session {id}. Check the id, or use another.")


class Session(SessionState):
    """Messages given to these commands have already passed `intake.admit`."""

    def create(
        self,
        user: str | None,
        title: str | None,
        labels: Mapping[str, str],
        history: Sequence[Message] = (),
    ) -> list[Event]:
        require_room_for(labels, 0, len(labels))
        draft = Draft(self)
        draft.events.append(ev.Created(user, title, dict(labels)))
        return draft.events + appending.append(draft.state(), history, lenient=True)

    def fork(
        self,
        parent: StreamId,
        title: str | None,
        labels: Mapping[str, str],
        *,
        salvage: bool = False,
    ) -> list[Event]:
        """The first event of a stream that goes on from this version of `parent`.

        A `salvage` keeps open calls open, as the events that may have answered them are lost.
        """
        if self.exchange.open and not salvage:
            call = self.open_calls[0]
            raise InvalidMessage(
                f"A fork of {parent.id} at version {self.version} would cut a tool exchange: "
                f"{call.name} ({call.id}) has no result there. "
                f"Fork at version {call.version - 1}, or after the result."
            )
        if self.is_mid_step:
            raise InvalidMessage(
                f"Version {self.version} of session {parent.id} is in the middle of a rewrite, or "
                "between a context and its user message. Fork before or after it."
            )
        require_room_for(labels, len(self.labels), len({*self.labels, *labels}))
        inherits = self.labels or (title is None and self.title is not None)
        return [
            ev.Forked(
                parent.id,
                self.exchange,
                self.tally,
                self.user,
                self.title if title is None else title,
                {**self.labels, **labels},
                parent.generation,
                Source.of(*self.metadata_versions) if inherits else None,
            )
        ]

    def append(self, messages: Sequence[Message]) -> list[Event]:
        self.require_unarchived()
        return appending.append(self, messages, lenient=False)

    def adopt(self, messages: Sequence[Message]) -> list[Event]:
        self.require_unarchived()
        return appending.append(self, messages, lenient=True)

    def inject(self, text: str, made_from: tuple[Source, ...] = ()) -> list[Event]:
        self.require_unarchived()
        return [ev.Injected(text, made_from)]

    def start_call(self, call: str, now: datetime, lease: float, again: bool) -> list[Event]:
        self.require_unarchived()
        return tool_calls.start(self, call, now, lease, again)

    def renew_lease(self, call: str, now: datetime, lease: float) -> list[Event]:
        self.require_unarchived()
        return tool_calls.renew(self, call, now, lease)

    def request_approval(self, call: str, reason: str) -> list[Event]:
        self.require_unarchived()
        return tool_calls.request_approval(self, call, reason)

    def pause_call(self, call: str, reason: str) -> list[Event]:
        self.require_unarchived()
        return tool_calls.pause(self, call, reason)

    def end_wait(self, call: str) -> list[Event]:
        self.require_unarchived()
        return tool_calls.end_wait(self, call)

    def decide(self, call: str, approved: bool, reason: str) -> list[Event]:
        if not isinstance(approved, bool):
            raise InvalidArgument(f"approved must be True or False, not {approved!r}.")
        self.require_unarchived()
        return tool_calls.decide(self, call, approved, reason)

    def resolve(self, call: str, result: str | None, is_error: bool) -> list[Event]:
        self.require_unarchived()
        return tool_calls.resolve(self, call, result, is_error)

    def resolve_abandoned(self, now: datetime) -> list[Event]:
        self.require_unarchived()
        return [] if self.is_running(lambda: now) else tool_calls.resolve_abandoned(self, now)

    def plan_compaction(self, keep_turns: int, budget: int) -> compaction.Plan | None:
        self.require_unarchived()
        cut = live_context.keeping(self, keep_turns)
        return compaction.plan(self, cut, budget) if cut else None

    def clip(self, shortened: Mapping[int, tuple[Block, ...]]) -> list[Event]:
        self.require_unarchived()
        return editing.clip(self, shortened)

    def rewrite(self, wanted: Sequence[int | editing.Edited], reason: str) -> list[Event]:
        self.require_unarchived()
        return editing.rewrite(self, wanted, reason)

    def retract(self, versions: Collection[int], reason: str) -> list[Event]:
        self.require_unarchived()
        return editing.retract(self, versions, reason)

    def clear(self, reason: str) -> list[Event]:
        return (
            [*self.retract(self.live.keys(), reason), ev.Cleared()] if self.tally.messages else []
        )

    def stage(self, message: Message, made_from: Source | None) -> list[Event]:
        """A message for the history, which is not live until it is placed."""
        self.require_unarchived()
        if message.role == "summary":
            raise InvalidMessage(appending.NO_SUMMARIES)
        return [ev.Appended(message, staged=True, made_from=made_from)]

    def place(self, versions: Sequence[int], reason: str) -> list[Event]:
        self.require_unarchived()
        for version in versions:
            # An injection is known as a message too, but is none until it is delivered.
            if version not in self.known or self.known[version].version != version:
                raise InvalidArgument(
                    f"Version {version} of session {self.id} is not a message, so it cannot be "
                    "placed. Take the version from stage(), or from a message in history()."
                )
        return editing.place(self, versions, reason)

    def pin(self, version: int, pinned: bool) -> list[Event]:
        self.require_unarchived()
        editing.require_live(self, version)
        if (version in self.pinned) == pinned:
            return []
        return [ev.Pinned(version, pinned)]

    def retitle(self, title: str) -> list[Event]:
        self.require_unarchived()
        if title == self.title:
            return []
        return [ev.Retitled(title)]

    def label(
        self, labels: Mapping[str, str], remove: Collection[str], *, limited: bool = True
    ) -> list[Event]:
        """Turnledger's own labels are not `limited`, or a full session could not be handed off."""
        self.require_unarchived()
        changed = {
            name: value
            for name, value in labels.items()
            if self.labels.get(name) != value and name not in remove
        }
        removed = tuple(name for name in remove if name in self.labels)
        if not changed and not removed:
            return []
        if limited:
            will_have = len({*self.labels, *changed}) - len(removed)
            require_room_for(changed, len(self.labels), will_have)
        return [ev.Labelled(changed, removed)]

    def archive(self, reason: str) -> list[Event]:
        if self.is_archived:
            return []
        # Nothing follows an archive, so the outcome of an open call could never be recorded.
        if self.exchange.open:
            raise appending.held(self)
        return [ev.Archived(reason)]

    def claim(self, user: str) -> list[Event]:
        """Even an archived session takes a user, so that erasing them reaches it."""
        if self.user == user:
            return []
        if self.user is not None:
            raise not_theirs(self.id)
        return [Owned(user)]

    def require_one_user(self, events: Sequence[Event]) -> None:
        """A session that has no user may be given one. It never passes to another."""
        named = [checked_id(event.user, "user") for event in events if isinstance(event, Owned)]
        if len(named) > (0 if self.user else 1):
            raise InvalidArgument(f"Session {self.id} already has a user, who cannot be changed.")

    def require_unarchived(self) -> None:
        if self.is_archived:
            why = f" ({self.archived_because[:300]})" if self.archived_because else ""
            raise SessionArchived(
                f"Session {self.id} is archived{why} and takes no more commands. "
                "Read it with ledger.session(), or fork it to carry on."
            )

    @property
    def is_mid_step(self) -> bool:
        """Whether the last event is half of a step, which nothing may go on from."""
        last = self.known.get(self.version)
        if last is None or self.version in self.injected:
            return False
        awaits_user = last.role == "context" and not last.misfit and not last.erased
        return awaits_user or self.version not in self.live
