import json
import runpy
import sys
from pathlib import Path

from support.guarding import prose

BENCHMARK = Path(__file__).parents[1] / "benchmarks" / "survival.py"


def test_the_task_outlasts_the_last_turns(tmp_path, monkeypatch, capsys):
    said = [{"role": role, "content": prose(150)} for role in ("user", "assistant")]
    (path := tmp_path / "chat.json").write_text(json.dumps(said))
    monkeypatch.setattr(sys, "argv", ["survival.py", str(path), "--window=3000", "--compactions=2"])
    runpy.run_path(str(BENCHMARK), run_name="__main__")
    assert "| The task | 1 | 100% | 100% | 0% |" in capsys.readouterr().out
