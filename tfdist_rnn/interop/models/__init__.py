"""Live Keras layers and models, made from a `Source` or filled from one."""
