"""The kinds of data that `train` and `predict` work on. `task.py` says what a task's package holds."""
