"""The conformance kit for stores. docs/stores.md shows it in use."""

from turnledger import MissingExtra

try:
    import Crypto  # noqa: F401  eventsourcing's recorder cases import it.
    import pytest
except ImportError:
    need = "The conformance kit needs pytest and pycryptodome"
    raise MissingExtra(need, extra="testing") from None

# This must precede the import, or a failed case would not show the values that it compared.
pytest.register_assert_rewrite(
    *(f"turnledger.testing.{kind}_cases" for kind in ("store", "process", "tenant", "adapter"))
)

from turnledger.testing import (  # noqa: E402
    adapter_cases,  # noqa: F401
    process_cases,
    store_cases,
    tenant_cases,
)


class StoreConformance(
    store_cases.RecorderCases,
    store_cases.CommitCases,
    store_cases.ReadCases,
    tenant_cases.TenantCases,
    process_cases.ProcessCases,
    store_cases.ErasureCases,
    store_cases.LedgerCases,
):
    """Subclass it under a name that pytest collects, and say how to open the store.

        class TestMyStore(StoreConformance):
            lacks = {"erasure": "the medium is write-once"}

            def open_store(self, location):
                return MyStore(location / "log")

    `lacks` maps what the store cannot do to the reason, with which those cases are skipped:

    - `persistence`: the log outlives the store object.
    - `processes`: several processes can use the log at once.
    - `erasure`: `blank` and `scrub`.
    - `heads`: a head is stored as given, and not worked out from the last event.
    - `positions`: rows read by stream carry their position.
    - `log_id`: every log has its own id.
    """
