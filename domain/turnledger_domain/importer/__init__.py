"""The event that says how much of a file has been imported."""
