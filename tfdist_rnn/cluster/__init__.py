"""Cluster specs, the launcher, and the life of a task. Only `server` imports TensorFlow."""
