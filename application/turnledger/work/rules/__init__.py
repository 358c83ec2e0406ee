"""The commands of a work. Each checks the rules and returns events; none changes state."""
