"""One reader per format. Each fills a `Source`, and only those of TensorFlow's formats import it."""
