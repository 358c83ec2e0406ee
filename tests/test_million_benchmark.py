from importlib import import_module
from pathlib import Path


def test_each_operation_of_the_benchmark_handles_every_event(url, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    operations = import_module("benchmarks.million.operations")
    import_module("benchmarks.million.traffic").fill(url, 67)
    job = operations.Job(url, "memory://", tmp_path)
    assert {operation(job) for operation in operations.OPERATIONS.values()} == {67}
