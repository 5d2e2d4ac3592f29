"""Densities in two dimensions."""
