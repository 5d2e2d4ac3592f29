"""Expected results at finite N and a finite cutoff, for a nearly flat target.

Each Fourier mode of the field is then measured independently, with variance 1 / N.
The paper's power laws are the limits of these sums at large N and with no cutoff.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import optimize

Array = NDArray[np.float64]

WAVENUMBERS = np.arange(1, 100_001)


def get_series_parameters(eta: float, cutoff: int) -> tuple[float, int]:
    """The exponent and cutoff to use. An infinite exponent leaves one mode."""
    return (2, 1) if np.isinf(eta) else (eta, cutoff)


def compute_mode_variances(
    eta: float, ell: float, cutoff: int = len(WAVENUMBERS)
) -> Array:
    """Eq. 9, for modes of unit mean square."""
    eta, cutoff = get_series_parameters(eta, cutoff)
    return ell * (2 * np.pi * WAVENUMBERS * ell) ** (-2 * eta) * (cutoff >= WAVENUMBERS)


def compute_expected_loss(size: float, target: Array, ell: float) -> float:
    """The loss in bits of learning, at order 1, a target with these mode variances."""
    prior = compute_mode_variances(1, ell)
    shrinkage = prior / (prior + 1 / size)
    return float(
        ((1 - shrinkage) ** 2 * target + shrinkage**2 / size).sum() / np.log(2)
    )


def compute_expected_ell(size: float, target: Array) -> float:
    """The ℓ that maximises the expected evidence."""

    def compute_objective(log_ell: float) -> float:
        signal = size * compute_mode_variances(1, np.exp(log_ell))
        return (np.log1p(signal) + (size * target + 1) / (1 + signal)).sum()

    return float(np.exp(optimize.minimize_scalar(compute_objective, bounds=(-12, 8)).x))


def compute_selected_loss(size: float, target: Array) -> float:
    return compute_expected_loss(size, target, compute_expected_ell(size, target))


def fit_exponent(
    function: Callable[..., float], sizes: Array, *arguments: Any
) -> float:
    """The slope of a power law fitted through ``function(size, *arguments)``."""
    values = [function(size, *arguments) for size in sizes]
    return float(np.polyfit(np.log(sizes), np.log(values), 1)[0])
