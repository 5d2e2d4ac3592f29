"""Plots of one-dimensional fits, and the axis helpers that all plots share."""
