"""The record and its reader, the stores, and foreign formats."""
