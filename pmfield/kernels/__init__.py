"""Numba kernels: arrays in, arrays out, failure as a value."""
