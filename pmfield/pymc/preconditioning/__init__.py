"""Gaussian approximations of a whole model, which define its sampling coordinates."""
