"""The log density of a recorded value, where some values have a probability."""

import numpy as np

from pmfield.core.density import Density
from pmfield.kernels.compile import Array
from pmfield.kernels.density.likelihood import TINY
from pmfield.univariate.contents import Contents


def compute_log_score(density: Density, x: Array, widths: Array) -> Array:
    """Return log(pmf / widths) where a value has a probability, and else logpdf."""
    masses = density.pmf(x)
    log_masses = np.log(np.where(masses > 0, masses / widths, 1.0))
    return np.where(masses > 0, log_masses, density.logpdf(x))[()]


def find_cell_widths(contents: Contents, x: Array) -> Array:
    """Return the width of the rounding cell of each recordable x, or 0."""
    if contents.quantizer is not None:
        return contents.quantizer.find_width(x)
    with np.errstate(invalid="ignore"):
        lower, upper = contents.tie_model.find_cells(x)
        return upper - lower


def estimate_resolution(contents: Contents) -> float:
    """Return the median gap between the sample's distinct values, or else 1."""
    if contents.digest:
        return contents.digest.resolution
    values = contents.tie_model.values
    if values.size < 2:
        values = np.union1d(contents.observations.exact.lower, contents.curve.atoms[0])
    return float(np.median(np.diff(values))) if values.size > 1 else 1.0


def compute_entropy(density: Density) -> float:
    """Return minus the mean of `compute_log_score`, where an atom has a width of 1."""
    if density.quantizer is None:
        log_masses = np.log(density.atoms.masses + TINY)
        return -density.expect_parts(density.logpdf, log_masses)
    quantizer = density.quantizer

    def score_values(x: Array) -> Array:
        values, inverse = np.unique_inverse(x)
        widths = quantizer.find_width(values)
        widths = np.where(
            (density.atoms.mass_at(values) > 0) | (widths == 0), 1, widths
        )
        scores = compute_log_score(density, values, widths)
        return np.maximum(scores, np.log(TINY))[inverse]

    return -density.expect(score_values)
