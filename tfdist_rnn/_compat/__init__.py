"""Every private use of Keras and TensorFlow, and every difference between their versions.

`tests/compat/` has a test for each, which says what has moved when a new version moves it.
"""
