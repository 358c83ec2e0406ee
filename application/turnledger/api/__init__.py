"""The public objects. They check arguments and delegate, and hold no rules."""
