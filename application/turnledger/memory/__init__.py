"""Memory that outlives a session: checkpoints, knowledge, the bridge, briefings and handoff."""
