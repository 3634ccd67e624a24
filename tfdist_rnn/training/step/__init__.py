"""One training step: the loss, the masks and the update."""
