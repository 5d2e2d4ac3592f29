"""Comparisons of the fast approximations with NUTS."""
