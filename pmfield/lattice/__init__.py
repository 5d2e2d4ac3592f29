"""The semiclassical backend: the paper's model on a lattice of equal cells."""
