"""Keras models from the descriptions and weights in a checkpoint."""
