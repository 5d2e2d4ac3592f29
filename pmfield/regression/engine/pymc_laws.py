"""The smooth laws of `laws.py` in PyTensor, integrated over each row's cells.

All the points are evaluated together and without indexing, which is slow to compile.
"""

from collections.abc import Sequence
from itertools import batched
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pmfield.kernels.compile import Array
from pmfield.kernels.regression.components import COMPONENT_SIZE, SKEW_ORIGIN
from pmfield.regression.engine.field import get_field_basis
from pmfield.regression.engine.laws import SmoothModel
from pmfield.regression.engine.recording import Cells

# The formulas divide by the skew and the tail, which are 0 in a normal component.
_MIN_SKEW, _MIN_TAIL = 1e-6, 1e-12
_MAX_EXPONENT = 30.0
# In scales. A narrower cell would lose digits as a difference of two probabilities.
_MIN_CELL_WIDTH = 1e-4


class Quadrature(NamedTuple):
    """Each row's integral, as a weighted sum of the density and the cdf at points."""

    points: Array  # (points, rows), on the axis. So are the two weights.
    density_weights: Array
    cdf_weights: Array
    constants: Array


def build_quadrature(model: SmoothModel, cells: Cells, estimate: Array) -> Quadrature:
    """Integrate each row's step function, or take the density at an exact value.

    The (predictors, rows) `estimate` of the base decides which cells are narrow.
    """
    lower, upper = model.support[:2]
    y, weights = cells.edges.T.clip(lower, upper), cells.weights.T
    u = model.axis.forward(y)
    with np.errstate(invalid="ignore"):
        widths = u[-1] - u[0]
        distances = np.exp(estimate[1]) + np.abs(u[0] - estimate[0])
        is_point = (widths < _MIN_CELL_WIDTH * distances) & weights.any(axis=0)
    # Summation by parts evaluates the cdf once at each edge.
    jumps = -np.diff(weights, axis=0, prepend=0, append=0) * ~is_point
    cdf_weights, density_weights = jumps * ((lower < y) & (y < upper)), 0 * jumps
    density_weights[0, is_point] = np.where(
        widths[is_point] > 0,
        (weights[:, is_point] * np.diff(u[:, is_point], axis=0)).sum(axis=0),
        np.exp(model.axis.compute_log_derivative(y[0, is_point])),
    )
    u[0, is_point] += widths[is_point] / 2
    is_used = (density_weights != 0) | (cdf_weights != 0)
    kept = is_used.any(axis=1)
    return Quadrature(
        np.where(is_used, u, estimate[0])[kept],
        density_weights[kept],
        cdf_weights[kept],
        (jumps * (y == upper)).sum(axis=0),
    )


def integrate_laws(
    model: SmoothModel,
    base: Sequence[TensorVariable],
    field: TensorVariable | None,
    quadratures: Sequence[Quadrature],
) -> list[TensorVariable]:
    """Apply each quadrature to the laws of (predictors, rows) `base` and `field`."""
    u = np.vstack([quadrature.points for quadrature in quadratures])
    bounds = model.axis.forward(np.array(model.support[:2]))
    is_cut = np.isfinite(bounds)
    cuts = np.tile(bounds[is_cut, None], u.shape[1])
    densities, ranks = _evaluate_base(np.vstack([u, cuts]), base, model.contamination)
    below = ranks[len(u)] if is_cut[0] else 0.0
    above = ranks[-1] if is_cut[1] else 1.0
    densities = densities[: len(u)] / (above - below)
    cdfs = (ranks[: len(u)] - below) / (above - below)
    if model.field is not None:
        basis = get_field_basis(model.field.design.predictor_count)
        factors, cdfs = _evaluate_field(cdfs, pt.exp(pt.dot(basis, field)), len(basis))
        densities *= factors

    results, start = [], 0
    for points, density_weights, cdf_weights, constants in quadratures:
        result, span = pt.as_tensor(constants), slice(start, start + len(points))
        for weights, values in ((density_weights, densities), (cdf_weights, cdfs)):
            if weights.any():
                result += (weights * values[span]).sum(axis=0)
        results.append(result)
        start = span.stop
    return results


def _evaluate_field(
    ranks: TensorVariable, heights: TensorVariable, knot_count: int
) -> tuple[TensorVariable, TensorVariable]:
    """Return the density and cdf of `ranks`, given relative (knots, rows) heights."""
    cell_count = knot_count - 1
    # Each knot has a hat function. Those of the two end knots are cut in half.
    distances = pt.clip(ranks[:, None] * cell_count - np.c_[:knot_count], -1, 1)
    integrals = 0.5 + distances * (1 - pt.abs(distances) / 2)
    is_first, is_last = np.eye(knot_count)[[0, -1], :, None]
    area = (heights * (1 - is_first / 2 - is_last / 2)).sum(axis=0)
    return (
        (heights * (1 - pt.abs(distances))).sum(axis=1) * cell_count / area,
        (heights * (integrals - is_first / 2)).sum(axis=1) / area,
    )


def _evaluate_base(
    u: Array, base: Sequence[TensorVariable], contamination: float
) -> tuple[TensorVariable, TensorVariable]:
    """Return the density and the cdf that `kernels.regression.components` defines."""
    location, log_scale, *shapes = base
    z = (u - location) / pt.exp(log_scale)
    density, cdf = contamination * (2 + z**2) ** -1.5, 1 + z / pt.sqrt(2 + z**2)
    cdf *= contamination / 2
    total_odds = sum(map(pt.exp, shapes[::COMPONENT_SIZE]))
    for component in batched(shapes, COMPONENT_SIZE, strict=True):
        log_odds, offset, log_width, skew, tail = component
        w, slope = _transform((z - offset) / pt.exp(log_width), skew, tail)
        weight = (1 - contamination) * pt.exp(log_odds) / total_odds
        density += weight * slope * pt.exp(-(w**2) / 2 - log_width) / np.sqrt(2 * np.pi)
        cdf += weight * pt.erfc(-w / np.sqrt(2)) / 2
    return density / pt.exp(log_scale), cdf


def _transform(
    t: TensorVariable, skews: TensorVariable, tails: TensorVariable
) -> tuple[TensorVariable, TensorVariable]:
    """Return the normal score w of a component's standardised value t, and dw/dt."""
    skews = pt.where(pt.abs(skews) < _MIN_SKEW, _MIN_SKEW, skews)
    q = np.sinh(SKEW_ORIGIN) + skews * t * np.cosh(SKEW_ORIGIN)
    s = (pt.arcsinh(q) - SKEW_ORIGIN) / skews
    # The sign of the tail predictor leaves one of the two maps as the identity.
    squares = pt.sinh(tails) * s**2
    heavy = pt.maximum(2 * squares / 3, _MIN_TAIL)
    light = pt.sqrt(pt.clip(-squares, _MIN_TAIL, _MAX_EXPONENT**2))
    compression = pt.sqrt(pt.log1p(heavy) / heavy)
    slopes = np.cosh(SKEW_ORIGIN) / pt.sqrt(1 + q**2)
    return (
        s * compression * pt.sinh(light) / light,
        slopes * pt.cosh(light) / ((1 + heavy) * compression),
    )
