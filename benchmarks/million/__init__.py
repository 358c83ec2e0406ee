"""Whether the work that reads a whole log stays linear and small, up to a million events."""
