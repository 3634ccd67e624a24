"""One writer per format. Each writes, runs what it wrote, and returns an `Outcome`."""
