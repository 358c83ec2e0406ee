"""A team's own event type and command, with state folded from it."""

from typing import Any

from turnledger import Ledger, Message
from turnledger.extend import Event, Fold, Recorded


def thumb_to_stars(fields: dict[str, Any]) -> dict[str, Any]:
    return {"reply": fields["reply"], "stars": 5 if fields["thumbs_up"] else 1}


class Rated(Event, frozen=True):
    event_type = "acme.rated"
    schema_version = 2  # Schema 1 had thumbs_up in place of stars.
    upcasters = {1: thumb_to_stars}

    reply: int
    stars: int


class Ratings(Fold):
    events = (Rated,)

    def __init__(self) -> None:
        self.stars: dict[int, int] = {}

    def apply(self, event: Recorded) -> None:
        if isinstance(event.data, Rated):  # An erased event has no data.
            self.stars[event.data.reply] = event.data.stars

    def rate(self, reply: int, stars: int) -> list[Event]:
        if not 1 <= stars <= 5:
            raise ValueError("A rating is 1 to 5 stars.")
        if self.stars.get(reply) == stars:
            return []
        return [Rated(reply, stars)]


if __name__ == "__main__":
    with Ledger("memory://") as ledger:
        session = ledger.create()
        reply = session.append(Message.user("Hello"), Message.assistant("Hi!")).version
        session.execute(Ratings, lambda ratings: ratings.rate(reply, 4))
        print(ledger.resume(session.id).state(Ratings).stars)
