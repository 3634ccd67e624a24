"""One reader per format. Each fills a `ModelFile`, and only those of TensorFlow's formats import it."""
