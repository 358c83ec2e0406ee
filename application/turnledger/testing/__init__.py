"""Test kits: given/when/then for rules, and the conformance kit for stores."""

from typing import TYPE_CHECKING

from turnledger.testing.scenarios import Outcome, Scenario, given

__all__ = ["Outcome", "Scenario", "StoreConformance", "given"]

if TYPE_CHECKING:
    from turnledger.testing.conformance import StoreConformance
else:

    def __getattr__(name: str) -> object:
        if name != "StoreConformance":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from turnledger.testing.conformance import StoreConformance  # It alone needs pytest.

        return StoreConformance
