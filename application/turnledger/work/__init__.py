"""Work that spans sessions. It is built on the public API alone, as a team's own aggregate is."""
