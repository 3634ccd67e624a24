"""Starts a job's tasks and supervises them, or prints the job for an orchestrator. It imports no TensorFlow."""
