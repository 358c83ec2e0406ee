"""The Session aggregate: its events, the state folded from them, and its commands."""
