"""The models that a family proposes for a scan: a base density, and a field on it."""

from typing import NamedTuple

import numpy as np

from pmfield.kernels.compile import Array, inlined, kernel
from pmfield.kernels.density.families import fit_family
from pmfield.kernels.density.likelihood import Likelihood
from pmfield.kernels.field.axes import compute_base_steps
from pmfield.kernels.field.prior import Prior
from pmfield.kernels.search.scans import BestComponent

# The prior variances of the field's slope and curvature at the median, on an axis
# that gives the data a standard deviation of 1.
_SLOPE_VARIANCE, _CURVATURE_VARIANCE = 1.25**2, 2.0**2


class Cells(NamedTuple):
    """The G cells of a grid, with all that the priors of fields need to know."""

    widths: Array  # In the unit of the likelihood's densities.
    counts: Array  # An approximate count of the data at each centre.
    extra_variances: Array  # (3, G): `Prior.extra_variance` at each order.
    periodic: bool
    anchor: float


class Candidate(NamedTuple):
    """A model to scan. `Model` describes the first four fields."""

    prior: Prior
    log_base: Array
    scores: Array
    precision: Array
    log_prior: float  # Less the Occam term of a fitted base.
    start: float  # The log prior variance at which its scan begins.
    # Of a fitted base without its field, and otherwise inf. The scan is skipped if this
    # is negligible.
    base_log_weight: float
    # These two are for the model's name.
    break_or_normal_count: int
    has_equal_sds: bool


class FittedBase(NamedTuple):
    """A parametric density at its posterior mode."""

    parameters: Array
    prior_precision: Array
    log_density: Array
    scores: Array  # (k, G): the derivatives of the log density in the parameters.
    log_likelihood: float
    occam: float  # It includes minus the log prior of the family. NaN on failure.


def build_prior(cells: Cells, steps: Array, order: int) -> Prior:
    """Return the prior of a field on an axis with these `steps`.

    A call from Python is faster uncompiled. Kernels call `compiled_build_prior`.
    """
    return Prior(
        order,
        cells.periodic,
        steps,
        cells.extra_variances[order - 1],
        cells.anchor,
        _SLOPE_VARIANCE,
        _CURVATURE_VARIANCE,
        1.0,
    )


compiled_build_prior = kernel(build_prior)


@kernel
def create_fixed_candidate(
    prior: Prior, log_base: Array, log_prior: float, start: float, break_count: int
) -> Candidate:
    """Return a field on a base that has no parameters."""
    empty = np.empty((0, 0))
    return Candidate(
        prior, log_base, empty, empty, log_prior, start, np.inf, break_count, False
    )


@kernel
def compute_log_weight(base: FittedBase) -> float:
    """Return -inf if the fit failed, which leaves the base out of the average."""
    value = base.log_likelihood - base.occam
    return value if np.isfinite(value) else -np.inf


@kernel
def create_tilted_candidate(
    cells: Cells, base: FittedBase, penalty: float, has_equal_sds: bool
) -> Candidate:
    """Return an order-1 field on a fitted base, which loses `penalty` more nats."""
    steps = compute_base_steps(base.log_density, cells.widths)
    return Candidate(
        compiled_build_prior(cells, steps, 1),
        base.log_density,
        base.scores,
        base.prior_precision,
        -base.occam - penalty,
        -np.inf,
        compute_log_weight(base) - penalty,
        base.parameters.size // 3,
        has_equal_sds,
    )


@inlined
def fit_base(
    distribution: int,
    mean: Array,
    precision: Array,
    coordinates: Array,
    likelihood: Likelihood,
    log_prior: float,
    best: BestComponent,
) -> FittedBase:
    """Fit parameters that have a normal prior, from its `mean`."""
    parameters, target = mean.copy(), best.penalized_log_likelihood
    log_likelihood, occam, log_density, scores, _ = fit_family(
        distribution, parameters, mean, precision, coordinates, likelihood, target
    )
    return FittedBase(
        parameters, precision, log_density, scores, log_likelihood, occam - log_prior
    )
