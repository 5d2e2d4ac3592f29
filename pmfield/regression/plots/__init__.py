"""Plots of groups and of conditional fits."""
