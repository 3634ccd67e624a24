"""Tells whether a job's tasks are alive, and ends a task whose peers are not. It imports no TensorFlow."""
