"""Short ways to state a session's history and commands, for `turnledger.testing.given`."""

from datetime import UTC, datetime, timedelta

from turnledger.testing import given
from turnledger_domain.session.aggregate import Session
from turnledger_domain.session.events import Appended, Created


def after(seconds):
    return datetime(2026, 3, 1, 14, 0, tzinfo=UTC) + timedelta(seconds=seconds)


def said(*messages):
    return [Appended(message) for message in messages]


def session_with(*messages):
    """Its messages have the versions from 2."""
    return given(Session, Created(), *said(*messages), id="s").at(after(0))


def append(*messages):
    return lambda session: session.append(messages)


def adopt(*messages):
    return lambda session: session.adopt(messages)


def live(scenario):
    return list(scenario.state.live.values())


def call_states(scenario):
    return {call.id: call.state for call in scenario.state.open_calls}
