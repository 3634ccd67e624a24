"""Recurrent state that belongs to streams, not to devices."""
