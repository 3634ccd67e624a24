"""Reads a table as people save it, and refuses what is ambiguous."""
