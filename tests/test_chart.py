from pathlib import Path
from runpy import run_path


def test_the_chart_shows_the_figures_of_its_table():
    module = run_path(str(Path(__file__).parents[1] / "benchmarks" / "chart.py"))
    drawn = module["chart"](module["PAGE"].read_text("utf-8"))
    assert module["CHART"].read_text("utf-8") == drawn, "Run python benchmarks/chart.py"
