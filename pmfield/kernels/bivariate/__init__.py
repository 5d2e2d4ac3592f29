"""Basis functions and normal mixtures in two dimensions."""
