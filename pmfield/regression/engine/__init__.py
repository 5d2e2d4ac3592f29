"""The regression engine: from rows of numbers to a posterior of p(y | x)."""
