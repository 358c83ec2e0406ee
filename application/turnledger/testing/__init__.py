"""Test kits: recordings of past sessions, given/when/then for rules, and conformance kits."""

from importlib import import_module
from typing import TYPE_CHECKING

from turnledger import Diverged
from turnledger.testing.scenarios import Outcome, Scenario, given

__all__ = [
    "AdapterConformance",
    "Diverged",
    "Outcome",
    "Recording",
    "Rerun",
    "Scenario",
    "Scene",
    "StoreConformance",
    "arerun",
    "given",
    "rerun",
]

if TYPE_CHECKING:
    from turnledger.testing.adapter_cases import AdapterConformance, Scene
    from turnledger.testing.conformance import StoreConformance
    from turnledger.testing.recording import Recording
    from turnledger.testing.reruns import Rerun, arerun, rerun
else:

    def __getattr__(name: str) -> object:
        if name in ("Recording", "Rerun", "arerun", "rerun"):  # They alone need a store.
            home = "recording" if name == "Recording" else "reruns"
            return getattr(import_module(f"{__name__}.{home}"), name)
        if name not in ("AdapterConformance", "Scene", "StoreConformance"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from turnledger.testing import conformance  # They alone need pytest.

        return getattr(
            conformance if name == "StoreConformance" else conformance.adapter_cases, name
        )
