"""Maps from standard normal coordinates to the distribution of a posterior sample."""
