"""The inference core: Laplace approximation, model averaging and calibration."""
