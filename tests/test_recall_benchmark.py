import json
import sys
from importlib import import_module
from pathlib import Path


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
    monkeypatch.setattr(sys, "argv", ["recall", "--locomo", str(tmp_path)])
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    import_module("benchmarks.recall.__main__").main()
    assert "all 2 75.0% 75.0%" in " ".join(capsys.readouterr().out.split())


def test_beam_is_read_without_its_notes_and_an_absent_set_is_skipped(tmp_path, monkeypatch, capsys):
    said = [
        {"id": 0, "role": "user", "content": "A zebra ->-> 1,1"},
        {"id": 1, "role": "assistant", "content": "Nice ->-> zebra"},
    ]
    asked = [{"question": "zebra?", "source_chat_ids": {"a": [0], "b": [[1]]}}, {"question": "yak"}]
    folder = tmp_path / "chats" / "100K" / "1" / "probing_questions"
    folder.mkdir(parents=True)
    (folder.parent / "chat.json").write_text(json.dumps([{"turns": [said]}]))
    (folder / "probing_questions.json").write_text(json.dumps({"update": asked}))
    monkeypatch.setattr(sys, "argv", ["recall", "--beam", str(tmp_path), "--realtalk", "nowhere"])
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    import_module("benchmarks.recall.__main__").main()
    printed = " ".join(capsys.readouterr().out.split())
    assert "all 1 50.0% 50.0%" in printed
    assert "Skipped REALTALK: none of its chats is in nowhere" in printed
    assert "git clone https://github.com/danny911kr/REALTALK" in printed
