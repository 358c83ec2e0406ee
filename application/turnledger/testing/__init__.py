"""The conformance kit for stores. docs/stores.md shows it in use."""

from turnledger import MissingExtra

try:
    import Crypto  # noqa: F401  eventsourcing's recorder cases import it.
    import pytest
except ImportError:
    need = "The conformance kit needs pytest and pycryptodome"
    raise MissingExtra(need, extra="testing") from None

# This must precede the import, or a failed case would not show the values that it compared.
pytest.register_assert_rewrite(f"{__name__}.cases")

from turnledger.testing.cases import StoreConformance  # noqa: E402

__all__ = ["StoreConformance"]
