"""One module for each format, whose `write` writes a file, runs it, and returns an `ExportResult`."""
