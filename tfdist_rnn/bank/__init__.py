"""Many independent models, trained at once."""
