"""Histograms of large samples, and the likelihood of tied counts."""
