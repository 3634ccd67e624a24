"""Canonical checkpoints. Only `handler`, `snapshot` and `variables` import TensorFlow."""
