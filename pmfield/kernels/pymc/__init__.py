"""Log densities and preconditioners that the PyTensor Ops call."""
