"""The jobs behind `train` and `predict`: a data file in; streams, a model and a loss out."""
