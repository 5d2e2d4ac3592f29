"""Density regression, behind `fit_conditional` and `fit_groups`."""
