"""Records, netCDF files and pickles, with readers for every released format."""
