"""The store's journal of erasures, which lets any process finish one that was interrupted."""

import msgspec

from turnledger_domain.events import Event
from turnledger_domain.runs import Runs


class Target(msgspec.Struct, frozen=True, omit_defaults=True):
    """Some versions of the stream with this name, or the `whole` of it."""

    stream: str
    versions: Runs
    whole: bool = False


class ErasureBegun(Event, frozen=True):
    """The targets include all that was made from them, up to position `searched` of the log.

    A `quiet` erasure adds no event to the streams, so this one accounts for their missing bodies.
    """

    event_type = "turnledger.erasure_begun"
    permanent = ("targets", "searched", "quiet")

    targets: tuple[Target, ...]
    searched: int
    reason: str = ""
    quiet: bool = False


class ErasureFinished(Event, frozen=True):
    event_type = "turnledger.erasure_finished"
