"""Preservations and sweeps, against other processes and against kills."""

import os
import random
import signal
import time
from contextlib import suppress

import pytest

from support.conversation import user
from turnledger import Ledger, Preserved
from turnledger.core import eraser
from turnledger.operations import erase
from turnledger.testing.workers import Worker, team


def race(report, meet, url, role, rounds):
    chance, began = random.Random(role), time.monotonic()
    with Ledger(url) as ledger:
        record = eraser._record

        def dawdle(*arguments):  # It widens the gap between an eraser's check and its first write.
            eraser._record = record
            time.sleep(chance.random() / 20)
            return record(*arguments)

        for round in range(rounds):
            name = f"u{round}"
            meet()
            if role == "counsel":
                # As long as a round takes here, or on a slow machine it would always be first.
                last_round, began = time.monotonic() - began, time.monotonic()
                time.sleep(chance.random() * max(last_round, 0.05))
                ledger.preserve(user=name, reason="case 17")
                report(ledger.exists(name))
            else:
                eraser._record = dawdle
                with suppress(Preserved):
                    ledger.erase(user=name, **({"before": "2100-01-01"} if round % 2 else {}))
                eraser._record = record
                report(None)


@pytest.mark.long
def test_what_is_there_when_a_preservation_is_acknowledged_stays(kind, store_url, times, figures):
    rounds = times(short=12, full=200)
    with Ledger(store_url) as ledger:
        for round in range(rounds):
            ledger.create(f"u{round}", user=f"u{round}").append(user("evidence"))
    with team(race, [(store_url, role, rounds) for role in ("counsel", "eraser")]) as racers:
        was_there, _ = (list(racer.reports()) for racer in racers)
    with Ledger(store_url) as ledger:
        assert [ledger.exists(f"u{round}") for round in range(rounds)] == was_there
        kept = [ledger.session(info.id).context()[0].text for info in ledger.sessions(limit=None)]
        assert kept == ["evidence"] * sum(was_there) and ledger.verify().ok
    figures(f"{kind}: the preservation won {sum(was_there)} of {rounds} races, and none lost data")


def sweep_until_killed(report, url, tenant, writes):
    erase.BATCH, record, left = 2, eraser._record, iter(range(writes - 1))

    def record_or_die(*arguments):
        written = record(*arguments)
        if next(left, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)
        return written

    with Ledger(url, tenant=tenant) as ledger:
        eraser._record = record_or_die
        ledger.erase(idle_for=60)
    report("finished")


@pytest.mark.long
def test_a_sweep_that_is_killed_after_any_write_of_a_batch_can_be_run_again(store_url, clock):
    for writes in range(1, 6):
        tenant = f"t{writes}"
        with Ledger(store_url, tenant=tenant, clock=clock) as ledger:
            for id in ("a", "b", "c", "kept"):
                ledger.create(id).append(user("evidence" if id == "kept" else "swordfish"))
            ledger.preserve(session_id="kept", reason="case 17")
        with Worker(sweep_until_killed, store_url, tenant, writes) as worker:
            assert list(worker.reports()) == []
        with Ledger(store_url, tenant=tenant) as ledger:
            assert ledger.erase(idle_for=60).preserved == ["kept"]
            assert [info.id for info in ledger.sessions()] == ["kept"]
            assert "swordfish" not in repr(list(ledger.events()))
            assert ledger.verify().ok and ledger.health().ok
