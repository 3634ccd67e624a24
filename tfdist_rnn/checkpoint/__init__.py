"""Canonical checkpoints. Only `handler` and `variables` import TensorFlow."""
