"""The commands: their flags, their bodies, what they print, and their logging."""
