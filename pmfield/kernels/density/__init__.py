"""Log-linear densities on a grid: integrals, likelihoods and base distributions."""
