"""Test kits: given/when/then for rules, and the conformance kits for stores and adapters."""

from typing import TYPE_CHECKING

from turnledger.testing.scenarios import Outcome, Scenario, given

__all__ = ["AdapterConformance", "Outcome", "Scenario", "Scene", "StoreConformance", "given"]

if TYPE_CHECKING:
    from turnledger.testing.adapter_cases import AdapterConformance, Scene
    from turnledger.testing.conformance import StoreConformance
else:

    def __getattr__(name: str) -> object:
        if name not in ("AdapterConformance", "Scene", "StoreConformance"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from turnledger.testing import conformance  # They alone need pytest.

        return getattr(
            conformance if name == "StoreConformance" else conformance.adapter_cases, name
        )
