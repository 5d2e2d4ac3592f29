"""Kernels of density regression."""
