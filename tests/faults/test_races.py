"""Eight processes, from the store's first start."""

import pytest

from support.conversation import assistant, user
from turnledger import Conflict, Ledger
from turnledger.testing.workers import team

RACERS = 8


def race(report, meet, url, racer, sessions, turns):
    meet()
    written, conflicts = [], 0
    with Ledger(url) as ledger:
        handles = {}
        for turn in range(turns):
            id, text = f"s{(racer + turn) % sessions}", f"{racer} {turn}"
            session = handles[id] = handles.get(id) or ledger.session(id, create=True)
            while True:
                try:
                    written.append((id, session.append(user(text), assistant(text)).version, text))
                    break
                except Conflict:
                    conflicts += 1
                    session.refresh()
            if turn % 25 == 2:
                assert ledger.info(id).messages >= session.version - 1
    report((written, conflicts))


@pytest.mark.long
@pytest.mark.parametrize("sessions", [1, 20])
def test_racing_processes_never_lose_double_or_interleave_a_turn(
    kind, store_url, sessions, times, figures, first_position
):
    turns = times(short=4, full=100)
    with team(race, [(store_url, racer, sessions, turns) for racer in range(RACERS)]) as racers:
        results = [racer.next_report() for racer in racers]
    written = [turn for turns, _ in results for turn in turns]
    expected = sorted((id, last - back, text) for id, last, text in written for back in (0, 1))

    with Ledger(store_url) as ledger:
        infos = ledger.sessions()
        stored = [(i.id, m.version, m.text) for i in infos for m in ledger.resume(i.id).history()]
        assert sorted(stored) == expected
        assert sum(info.messages for info in infos) == 2 * RACERS * turns
        positions = [e.position - first_position for e in ledger.events()]
        assert positions == [*range(len(stored) + len(infos))]
        assert ledger.verify().problems == []
    figures(
        f"{kind}: {RACERS} processes on {sessions} session(s), {len(written)} commits, "
        f"{sum(conflicts for _, conflicts in results)} conflicts, none lost or doubled"
    )
