"""Reads other programs' transcript files as conversations. Order and pairing are not judged."""
