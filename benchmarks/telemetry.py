"""What telemetry costs an append while the host has configured none.

    python -m benchmarks.telemetry

It uses the memory store, where any cost shows most, and imports OpenTelemetry as a framework
would. While telemetry is off, a commit only asks whether it is on. The baseline has the answer
built in, and short rounds of the two alternate.
"""

import argparse
import statistics
import time
from importlib import import_module
from unittest.mock import patch

from turnledger import Ledger, Message
from turnledger.core import commit
from turnledger_infrastructure.otel import is_configured

TARGET = 1.02


def seconds_an_append(appends: int) -> float:
    with Ledger("memory://") as ledger:
        session, message = ledger.create(), Message.user("Where is order 17?")
        began = time.process_time()
        for _ in range(appends):
            session.append(message)
        return (time.process_time() - began) / appends


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=400)
    rounds = parser.parse_args().rounds
    import_module("opentelemetry.trace"), import_module("opentelemetry.metrics")
    pairs = []
    for number in range(rounds):
        took = {}
        for asks in (True, False) if number % 2 else (False, True):
            with patch.object(commit, "is_configured", is_configured if asks else bool):
                took[asks] = seconds_an_append(200)
        pairs.append((took[False], took[True]))
    without, off = (statistics.median(each) * 1e6 for each in zip(*pairs, strict=True))
    ratio = statistics.median(asking / baseline for baseline, asking in pairs)
    print(f"| Append without telemetry | With it off | Ratio (target {TARGET}) |\n|---|---|---|")
    print(f"| {without:.1f} µs | {off:.1f} µs | {ratio:.3f} |")


if __name__ == "__main__":
    main()
