"""Messages, events, aggregates, errors and ports. No I/O, clock or logging."""
