"""`--quick`, which chooses the tests that `make test` runs. CI and plain pytest run them all.

It leaves out the tests that are marked `long`. A case that is written for several stores runs on
one of them, and that test's next case on the next.
"""

from collections import defaultdict
from zlib import crc32

STORES = ("memory", "sqlite", "jsonl", "postgres")


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="no long tests, and one store a case")


def pytest_configure(config):
    config.addinivalue_line("markers", "long: takes seconds, so --quick leaves it out")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("quick"):
        return
    spared = {item for item in items if item.get_closest_marker("long")}
    tests = defaultdict(lambda: defaultdict(list))
    for item in filter(store_of, items):
        case = tuple(id(v) for k, v in item.callspec.params.items() if k != store_of(item)[0])
        tests[item.nodeid.partition("[")[0]][case].append(item)
    for name, cases in tests.items():
        for turn, same in enumerate(cases.values(), crc32(name.encode())):
            durable = [item for item in same if store_of(item)[1] != "memory"] or same
            spared |= {*same} - {durable[turn % len(durable)]}
    config.hook.pytest_deselected(items=[item for item in items if item in spared])
    items[:] = [item for item in items if item not in spared]


def store_of(item):
    """The parameter that names a test's store, and its value."""
    params = item.callspec.params if hasattr(item, "callspec") else {}
    return next(((k, v) for k, v in params.items() if isinstance(v, str) and v in STORES), None)
