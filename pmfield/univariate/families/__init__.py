"""The families of models that `fit` averages over. See `Family`."""
