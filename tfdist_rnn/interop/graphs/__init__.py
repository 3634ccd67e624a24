"""TensorFlow graphs from files: what they reach, replacing their cuDNN ops, and running them."""
