"""The loop under parameter servers."""
