"""Canonical recurrent weights and the cuDNN buffer layout. NumPy only."""
