"""What is built on the core, as a team's own `Feature` is. None imports another."""
