"""Prints a row's figures, and each ratio beside its target."""

from collections.abc import Iterable, Mapping


def figures(title: str, values: Mapping[str, float], unit: str = "ms") -> None:
    print(f"\n{title}")
    for name, value in values.items():
        print(f"    {name:<36}{value:>10.3f} {unit}")


def at_least(target: float, what: str, ratio: float) -> None:
    _verdict(what, ratio, f"at least {target:.2f}", ratio >= target)


def at_most(target: float, what: str, ratio: float) -> None:
    _verdict(what, ratio, f"at most {target:.2f}", ratio <= target)


def speed(
    target: float, times: Mapping[str, float], peers: Iterable[str], ours: str = "Turnledger"
) -> None:
    """Against the fastest of `peers`."""
    fastest = min(peers, key=times.__getitem__)
    at_least(target, f"speed against {fastest}", times[fastest] / times[ours])


def _verdict(what: str, ratio: float, target: str, met: bool) -> None:
    print(f"  {'met   ' if met else 'MISSED'} {ratio:.2f}x {what} (target: {target})", flush=True)
