"""Evaluate the groups and conditional fits that were saved in formats 2 to 4.

The saved numbers get their meaning from these formulas and seeds, so these are fixed.
"""
