"""Padded sequences from array files."""
