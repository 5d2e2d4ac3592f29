"""The prior on a field's coefficients, and its estimation by empirical Bayes.

A basis function with i and j half periods has the prior variance

    exp(log_variance) × ((4 + e^a i² + e^-a j²) / 2)^-order.

`log_variance` sets the geometric mean of ℓ in the two directions, and the anisotropy a
sets their ratio. The 4 keeps the lowest frequencies from having all of the variance.
"""

import math
from typing import NamedTuple

import numpy as np

from pmfield.bivariate.basis import PlaneBasis
from pmfield.inference.laplace import LaplaceResult
from pmfield.kernels.bivariate.smoothness import compute_spectrum, update_smoothness
from pmfield.kernels.compile import Array

# The prior variance over the sampling variance, in the best determined direction.
_SIGNAL_TO_NOISE_RATIOS = np.geomspace(1, 1e5, 18)


class Smoothness(NamedTuple):
    order: int  # 2 or 3. In two dimensions, a field of order 1 has infinite variance.
    log_variance: float
    anisotropy: float = 0.0

    def compute_variances(self, basis: PlaneBasis) -> Array:
        spectrum = compute_spectrum(basis.frequencies, self.order, self.anisotropy)
        return math.exp(self.log_variance) * spectrum

    def change_order(self, order: int, determined_count: float) -> Smoothness:
        """Keep the variance at the highest frequency that the data determine."""
        change = (order - self.order) * np.log1p(determined_count / 2)
        return Smoothness(order, self.log_variance + change, self.anisotropy)

    def update(
        self, basis: PlaneBasis, squares: Array, determined: Array
    ) -> tuple[Smoothness, float]:
        """Step towards the evidence's maximum. Also return the log Occam factor.

        `squares` and `determined` are from `measure_coefficients`.
        """
        step, change, log_occam = update_smoothness(
            basis.frequencies, self.order, self.anisotropy, squares, determined
        )
        # If even the highest frequencies were large, the nodes could not resolve them.
        limit = self.order * math.log(basis.max_frequency**2 / 2)
        log_variance = min(self.log_variance + step, limit)
        return Smoothness(self.order, log_variance, self.anisotropy + change), log_occam


def maximize_log_bayes_factor(
    gradient: Array, information: Array, variances: Array
) -> float:
    """Return the best log Bayes factor of any multiple of the prior `variances`.

    The log likelihood is quadratic, with this `gradient` and `information` at 0.
    """
    sds = np.sqrt(variances)
    eigenvalues, eigenvectors = np.linalg.eigh(information * sds * sds[:, None])
    squares = ((gradient * sds) @ eigenvectors) ** 2
    scales = _SIGNAL_TO_NOISE_RATIOS[:, None] / eigenvalues[-1]
    ratios = scales * np.maximum(eigenvalues, 0)
    log_factors = scales * squares / (1 + ratios) - np.log1p(ratios)
    return float(log_factors.sum(axis=1).max() / 2)


def measure_coefficients(iterate: LaplaceResult) -> tuple[Array, Array]:
    """Return MacKay's statistics of each coefficient, after the next Newton step.

    They are its square over its prior variance, and the fraction of that variance which
    the data remove.
    """
    assert iterate.factorization is not None and iterate.newton_step is not None
    precision = iterate.prior.precision
    determined = np.maximum(1 - iterate.factorization.variances * precision, 1e-12)
    return (iterate.mode + iterate.newton_step) ** 2 * precision, determined
