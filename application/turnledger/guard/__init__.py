"""The context guard: it makes each request fit, sends it, and records it."""
