"""The rules that every store keeps, a module for each subject."""

from turnledger.testing.cases.commits import CommitCases
from turnledger.testing.cases.erasure import ErasureCases
from turnledger.testing.cases.ledgers import LedgerCases
from turnledger.testing.cases.processes import ProcessCases
from turnledger.testing.cases.reads import ReadCases
from turnledger.testing.cases.recorder import RecorderCases


class StoreConformance(
    RecorderCases, CommitCases, ReadCases, ProcessCases, ErasureCases, LedgerCases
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
