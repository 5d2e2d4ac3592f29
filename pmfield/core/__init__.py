"""The one model: its grid, prior and likelihood, and the densities that it gives."""
