"""eventsourcing's own cases for an application recorder."""

from unittest import TestCase
from uuid import uuid4

import pytest
from eventsourcing.tests import persistence as library

from turnledger.testing.cases.base import Cases
from turnledger_infrastructure.stores.base import Store

_CASES = {
    f"{case.__name__}.{name}": (case, name)
    for case in (
        library.ApplicationRecorderTestCase,
        library.NonInterleavingNotificationIDsBaseCase,
    )
    for name in dir(case)
    # The performance case only prints timings.
    if name.startswith("test") and name != "test_performance"
}


class RecorderCases(Cases):
    @pytest.mark.parametrize("case", _CASES)
    def test_it_is_an_eventsourcing_recorder(self, store: Store, case: str) -> None:
        base, name = _CASES[case]
        supplied = {"create_recorder": lambda _: store, "new_originator_id": lambda _: uuid4().hex}
        bound: TestCase = type(base.__name__, (base,), supplied)(name)
        bound.debug()
