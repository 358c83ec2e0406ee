"""Seeded: any history imports the same in any number of steps, and any damage is survived."""

import copy
import json
import sys
from contextlib import suppress
from random import Random

import pytest

from support.agent_files import ClaudeCode, Codex, assert_resumable, brief, said
from turnledger import InvalidTranscript, Ledger

SEEDS = 50
ODD_VALUES = [
    *(None, True, -1, 2**70, 1.5, float("nan"), "", "\ud83d", "\0", "x" * 300, "u1", "u3", "c1"),
    *("user", "assistant", "tool_result", "tool_use", "compaction", "compacted", "image"),
    *([], {}, [[]], [None], [{}], {"type": []}, json.loads("[" * 210 + "]" * 210)),
]


def claude_code(random):
    """A file, and the context that it should leave."""
    file, live, rests = ClaudeCode(), [], []
    for n in range(8):
        step = random.choice(["turn", "calls", "calls", "compact", "rewind"]) if n else "turn"
        if step == "rewind":
            file.tip, live = random.choice(rests)
        if step == "compact":
            kept = {"preservedMessages": {"uuids": [file.tip["uuid"]]}}
            keeps = file.tip["type"] == "assistant" and random.random() < 0.5
            file.compact(f"s{n}", **(kept if keeps else {}))
            live = [f"summary:s{n}", *(live[-1:] if keeps else [])]
            if keeps:  # What follows a kept message from now on follows the summary too.
                rests = [(tip, live if was[-1] == live[-1] else was) for tip, was in rests]
            continue
        file.user(f"q{n}")
        live = [*live, f"q{n}"]
        if step == "calls":
            calls = {f"c{n}{i}": file.call(f"c{n}{i}", f"m{n}") for i in range(3)}
            answered = random.sample(sorted(calls), 3)
            tips = [file.result(call, after=calls[call]) for call in answered]
            file.tip = random.choice([*tips, file.line("progress", calls[answered[0]])])
            live += [*(f"call:{c}" for c in calls), *(f"result:{c}" for c in answered)]
        live.append(f"a{n}")
        rests.append((file.assistant(f"a{n}"), live))
    return file, live


def codex(random):
    file, turns = Codex(), []
    for n in range(8):
        step = random.choice(["turn", "calls", "compact", "rewind"]) if turns else "turn"
        if step == "compact":
            file.compact(said("user", f"s{n}"), message=f"s{n}")
            turns = [[f"summary:s{n}"]]
        elif step == "rewind" and turns[-1][0].startswith("q"):
            file.roll_back(1)
            turns.pop()
        else:
            file.user(f"q{n}")
            calls = [f"c{n}{i}" for i in range(2 * (step == "calls"))]
            file.reasoning()
            for act in (file.call, file.result):
                list(map(act, calls))
            file.assistant(f"a{n}")
            exchange = [f"{kind}:{call}" for kind in ("call", "result") for call in calls]
            turns.append([f"q{n}", "reasoning", *exchange, f"a{n}"])
    return file, [word for turn in turns for word in turn]


def originals(ledger, session):
    """A rewind to before a compaction brings messages back as copies, which name their source."""
    events = ledger.events(session_id=session.id, type="appended")
    return sorted(brief(event.data.message for event in events if not event.sources))


@pytest.mark.long
@pytest.mark.parametrize("generate", [claude_code, codex])
def test_a_file_imported_as_it_grows_ends_as_one_imported_whole(generate):
    for seed in range(SEEDS // 2):
        random = Random(seed)
        file, live = generate(random)
        at_once, stepwise = Ledger("memory://"), Ledger("memory://")
        whole = file.imported(at_once)
        assert (brief(whole.context()), file.report.warnings) == (live, []), seed
        for cut in sorted(random.sample(range(3, len(file.lines)), 5)):
            file.imported(stepwise, upto=cut)
        session = file.imported(stepwise)
        assert brief(session.context()) == live, seed
        assert originals(stepwise, session) == originals(at_once, whole), seed
        assert_resumable(stepwise, session.id)
        assert stepwise.verify().ok and stepwise.transcript(session.id)


def rewound(agent, turns):
    """Each turn makes two calls at once, and is followed by one that is taken back."""
    file = agent(f"s{turns}")
    for n in range(turns):
        file.user(f"q{n}")
        if agent is ClaudeCode:
            calls = {call: file.call(call, f"m{n}") for call in (f"x{n}", f"y{n}")}
            list(map(file.result, calls, calls.values()))
        kept = file.assistant(f"a{n}")
        file.turn(f"{n} withdrawn")
        if agent is ClaudeCode:
            file.tip = kept
        else:
            file.roll_back(1)
    file.turn("last")
    return file


def test_the_work_of_an_import_is_linear_however_many_rewinds_it_has(agent, store):
    def steps(turns):
        """Python's own function calls, which unlike time are the same on every run."""
        path, count, earlier = rewound(type(agent), turns).write(), [0], sys.getprofile()
        sys.setprofile(lambda *_: count.__setitem__(0, count[0] + 1))
        try:
            [report] = store.import_file(path)
        finally:
            sys.setprofile(earlier)
        session = store.session(report.id)
        said = [word for word in brief(session.context()) if word.startswith("q")]
        assert (said, session.status) == ([f"q{n}" for n in (*range(turns), "last")], "active")
        assert sum("withdrawn" in word for word in brief(session.history())) == 2 * turns
        return count[0]

    steps(1)
    assert steps(120) < 4.4 * steps(30)


def mutate(lines, random):
    at = random.randrange(len(lines))
    match random.randrange(8):
        case 0:
            lines.insert(random.randrange(len(lines)), copy.deepcopy(lines[at]))
        case 1:
            lines.insert(random.randrange(len(lines)), lines.pop(at))
        case 2:
            lines[at] = json.dumps(lines[at])[: random.randrange(200)]
        case _ if isinstance(holder := lines[at], dict):
            key = random.choice([*holder, "message", "payload", "parentUuid"])
            while isinstance(inner := _get(holder, key), dict | list) and inner:
                if random.random() < 0.25:
                    break
                holder = inner
                key = random.choice(list(inner) if isinstance(inner, dict) else range(len(inner)))
            holder[key] = json.loads(json.dumps(random.choice(ODD_VALUES)))


def _get(holder, key):
    return holder.get(key) if isinstance(holder, dict) else holder[key]


@pytest.mark.long
@pytest.mark.parametrize("generate", [claude_code, codex])
def test_mutated_input_imports_once_and_renders_or_gets_a_clear_error(generate):
    for seed in range(SEEDS):
        random, ledger = Random(seed), Ledger("memory://")
        file, _ = generate(random)
        for _ in range(random.randrange(1, 25)):
            mutate(file.lines, random)
        with suppress(InvalidTranscript):
            ledger.import_file(file.write(upto=random.randrange(len(file.lines))))
        with suppress(InvalidTranscript):
            reports = ledger.import_file(file.write())
            file.add("")
            assert not any(report.new for report in ledger.import_file(file.write())), seed
            for report in reports:
                assert_resumable(ledger, report.id)
