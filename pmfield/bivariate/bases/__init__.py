"""The densities that a field in the plane can bend, one family to a file."""
