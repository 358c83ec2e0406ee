"""Knowledge, notes, the bridge and a handoff."""

from turnledger import Message, ToolCall


def notes_and_handoff(ledger):
    session = ledger.create("billing", user="alice", title="Billing", labels={"team": "data"})
    session.append(Message.system("You are an engineer."))
    request = session.append(Message.user("Move billing. Never drop a table.")).version
    session.pin(request)
    write = ToolCall("c1", "write_file", '{"path": "db/plan.md"}')
    session.append(Message.assistant(tool_calls=[write, ToolCall("c2", "migrate")]))
    session.resolve("c1", result="Written")
    session.resolve("c2")
    reply = session.append(Message.assistant("The schema is ready.")).version

    old = session.remember("Use MySQL", kind="decision", area="billing", key="database")
    session.remember("Use PostgreSQL", kind="decision", why="Row security", supersedes=old)
    session.remember("use postgresql", kind="decision", key="database", cites=request)
    session.remember("The plan", kind="artifact", path="https://example.com/plan")
    ledger.session("blocks").remember("Use SQLite", kind="decision", key="database", shared=True)
    session.checkpoint(goal="Move billing", in_progress=["Copy rows", "Switch"], load=["plan.md"])
    session.checkpoint(completed=["Copy rows"], blockers=["No window"], notes="Ask first", log="Ok")
    items = [
        {"kind": "feedback", "text": "Tables must never be dropped", "version": request},
        {"kind": "completed", "text": "Design the schema", "version": reply},
    ]
    session.bridge(trigger="topic", extractor=lambda request: items)
    session.append(Message.user("What is left?"), Message.assistant("The switch."))
    session.compact(keep_turns=1)

    successor = session.handoff("billing-2")
    successor.append(Message.user("Carry on"), Message.assistant("Switched."))
    successor.checkpoint(state="Live", blockers=[])
    ledger.create("briefed", user="alice").inject(ledger.briefing(user="alice", budget=100))
