"""What outlives a compaction or a session: notes, knowledge, briefings and handoffs."""
