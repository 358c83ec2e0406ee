"""Questions to the log and its views. Nothing here writes an event."""
