"""A team's feature. Tests of the CLI copy it to where a team would keep it."""

from sqlalchemy import Column, Integer, select

from turnledger.extend import AnyText, Event, Feature, Fold, Projection, Searchable


class Filed(Event, frozen=True):
    event_type = "desk.filed"

    text: str

    def searchable(self):
        return Searchable(self.text)


class Files(Fold):
    events = (Filed,)
    latest = None

    def apply(self, event):
        self.latest = event.data and event.data.text


class Tickets(Projection):
    name = "tickets"

    def __init__(self):
        columns = Column("stream", AnyText), Column("version", Integer), Column("text", AnyText)
        self.rows, self.applied = self.table("rows", *columns), 0

    def apply(self, connection, events):
        for event in events:
            if isinstance(event.data, Filed):
                self.applied += 1
                row = {"stream": event.stream.name, "version": event.version}
                connection.execute(self.rows.insert(), {**row, "text": event.data.text})

    def erase(self, connection, erased):
        for stream, runs in erased.items():
            for first, last in runs:
                within = self.rows.c.version.between(first, last)
                connection.execute(self.rows.delete().filter_by(stream=stream.name).where(within))
        return True

    def texts(self, connection):
        return sorted(connection.scalars(select(self.rows.c.text)))


class Desk(Feature):
    events = (Filed,)

    def __init__(self):
        self.projections = (Tickets(),)

    def carry(self, session, budget):
        return session.state(Files).latest

    def caption(self, event):
        if "curse" in event.data.text:
            raise ValueError(event.data.text)
        return f"filed <{event.data.text}>"


desk = Desk()
ALL = [desk, Desk]
