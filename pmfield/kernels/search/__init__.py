"""The search of `fit` over its standard families of models."""
