from turnledger.extend import Event, Fold, Searchable


class Noted(Event, frozen=True):
    event_type = "acme.noted"

    text: str
    shared: bool = False
    replaces: tuple[str, ...] = ()
    id: str | None = None

    def searchable(self):
        return Searchable(self.text, self.shared, self.replaces, self.id)


class Notes(Fold):
    events = (Noted,)

    def apply(self, event):
        pass


def note(session, text, **options):
    return session.execute(Notes, lambda _: [Noted(text, **options)]).version
