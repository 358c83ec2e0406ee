"""The event types that one ledger knows. Nothing in stored data can add to it."""

import re
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from turnledger_domain.erasure import Encrypted, ErasureBegun, ErasureFinished
from turnledger_domain.errors import InvalidArgument
from turnledger_domain.events import Event
from turnledger_domain.folds import Owned
from turnledger_domain.preservation import PreservationPlaced, PreservationReleased
from turnledger_domain.session.events import CORE_EVENTS
from turnledger_infrastructure.record.layout import Body

NAMESPACED = re.compile(r"[A-Za-z][\w-]*(\.[\w-]+)+", re.ASCII)


class Entry(msgspec.Struct, frozen=True):
    """`decode_body` gives the whole event only at schema `whole_at`, if the header has no share."""

    cls: type[Event]
    decode_body: Callable[[bytes], Body[Any]]
    whole_at: int | None


class Registry:
    def __init__(self, extensions: Iterable[type[Event]] = ()) -> None:
        self._entries: dict[str, Entry] = {}
        self.get = self._entries.get
        for cls in CORE_EVENTS:
            self._add(cls)
        self.register([Encrypted, ErasureBegun, ErasureFinished, Owned])
        self.register([PreservationPlaced, PreservationReleased])
        self.register(extensions)

    def register(self, classes: Iterable[type[Event]]) -> None:
        """Registering a class again does nothing."""
        for cls in classes:
            if not (isinstance(cls, type) and issubclass(cls, Event)):
                raise InvalidArgument(f"{cls!r} is not a subclass of turnledger.extend.Event.")
            name = getattr(cls, "event_type", "")
            if entry := self.get(name):
                if entry.cls is cls:
                    continue
                raise InvalidArgument(
                    f"{cls.__name__} and {entry.cls.__name__} both have the event type {name!r}."
                )
            _check_extension(cls, name)
            self._add(cls)

    def classes(self) -> list[type[Event]]:
        return [entry.cls for entry in list(self._entries.values())]

    def class_of(self, event_type: str) -> type[Event] | None:
        entry = self.get(event_type)
        return entry.cls if entry else None

    def _add(self, cls: type[Event]) -> None:
        body: Any = Body
        try:
            decoder = msgspec.json.Decoder(body[cls])
        except (TypeError, NameError) as error:
            raise InvalidArgument(f"{cls.__name__} cannot be read from JSON: {error}") from None
        whole_at = None if cls.permanent else cls.schema_version
        self._entries[cls.event_type] = Entry(cls, decoder.decode, whole_at)


def _check_extension(cls: type[Event], name: object) -> None:
    if not isinstance(name, str) or not NAMESPACED.fullmatch(name):
        raise InvalidArgument(
            f'{cls.__name__} needs a namespaced type, such as event_type = "acme.rated", '
            "set with no annotation. Bare names belong to the core."
        )
    for setting in ("schema_version", "upcasters", "permanent"):
        if setting in cls.__struct_fields__:
            raise InvalidArgument(f"Set {cls.__name__}.{setting} with no annotation.")
    for schema in range(1, cls.schema_version):
        if schema not in cls.upcasters:
            raise InvalidArgument(
                f"{cls.__name__} is at schema {cls.schema_version} but cannot read schema "
                f"{schema}. Add upcasters[{schema}]."
            )
    if strangers := set(cls.permanent) - set(cls.__struct_encode_fields__):
        raise InvalidArgument(f"{cls.__name__}.permanent names no field: {sorted(strangers)}.")
