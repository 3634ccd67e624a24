"""Strategies, the training step, the loops around it, and reporting."""
