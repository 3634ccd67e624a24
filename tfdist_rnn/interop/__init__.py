"""Reads, runs and writes other libraries' checkpoints, always through canonical weights."""
