"""The databases that hold views."""
