import json
import runpy
import sys
from pathlib import Path

BENCHMARK = Path(__file__).parents[1] / "benchmarks" / "recall.py"


def test_recall_is_the_mean_share_of_evidence_found(tmp_path, monkeypatch, capsys):
    conversation = {
        "speaker_a": "Ann",
        "session_1_date_time": "1:56 pm on 8 May, 2023",
        "session_1": [
            {"speaker": "Ann", "dia_id": "D1:1", "text": "Look", "blip_caption": "a zebra"},
            {"speaker": "Bob", "dia_id": "D1:2", "text": "Nice"},
        ],
    }
    asked = [(1, ["D1:1"]), (2, ["D1:1; D1:2"]), (3, ["D9:9"]), (5, ["D1:2"])]
    questions = [{"question": "zebra?", "category": c, "evidence": turns} for c, turns in asked]
    sample = {"sample_id": "c", "conversation": conversation, "qa": questions}
    (tmp_path / "data.json").write_text(json.dumps([sample]))
    monkeypatch.setattr(sys, "argv", ["recall.py", str(tmp_path)])
    runpy.run_path(str(BENCHMARK), run_name="__main__")
    assert capsys.readouterr().out.endswith("75.0% of the evidence for 2 questions\n")
