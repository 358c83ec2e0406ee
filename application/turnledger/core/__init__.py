"""Loading, committing, compacting and erasing. It knows features only as `Feature`."""
