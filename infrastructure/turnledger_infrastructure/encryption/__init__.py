"""Encryption at rest. It lies between the record and a store, and neither knows of it."""
