"""Fields on a pair of grids."""
