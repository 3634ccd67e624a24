"""TensorFlow graphs: what they reach, their cuDNN nodes, and running them without those."""
