"""One module for each format, whose `write(source, request, path)` writes it, runs it, and returns a `Written`."""
