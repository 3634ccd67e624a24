"""The loops that run steps under each strategy."""
