"""Streams, and the readers that fill them."""
