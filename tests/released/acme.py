"""A team's own events, as it first wrote them and as it reads them now."""

from turnledger.extend import Aggregate, Event, Fold, Source


class Thumbed(Event, frozen=True):
    event_type = "acme.rated"
    permanent = ("reply",)

    reply: int
    thumbs_up: bool

    def sources(self):
        return (Source.of(self.reply),)


class Rated(Event, frozen=True):
    event_type = "acme.rated"
    schema_version = 2
    upcasters = {1: lambda old: {"reply": old["reply"], "stars": 5 if old["thumbs_up"] else 1}}
    permanent = ("reply",)

    reply: int
    stars: int


class Ratings(Fold):
    events = (Rated,)

    def __init__(self):
        self.stars = {}

    def apply(self, event):
        if isinstance(event.data, Rated):
            self.stars[event.data.reply] = event.data.stars


class Granted(Event, frozen=True):
    event_type = "acme.granted"

    cents: int


class Budget(Aggregate):
    kind = "acme.budget"
    ownable = True
    events = (Granted,)
    cents = 0

    def apply(self, event):
        if isinstance(event.data, Granted):
            self.cents += event.data.cents
