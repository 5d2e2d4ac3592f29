"""One fitted family of a saved posterior.

On an axis u(y), with z = (u - location) / scale,

    log p(u) = base(z) + sum_j c_j T_j(z / sqrt(z^2 + 2.5^2)) + constant,

where T_j is a Chebyshev polynomial. The parameters are the location, the log scale,
the base's shape parameters, and then the field's coefficients.
"""

from typing import NamedTuple

import numpy as np
from numpy.polynomial.chebyshev import chebval

from pmfield.core.transforms import Transform
from pmfield.kernels.compile import Array
from pmfield.kernels.density import base_distributions
from pmfield.regression.rows import Indices

_FIELD_HALF_WIDTH = 2.5
# Limits that keep the log density finite at any parameters.
_MAX_ABS_Z, _MAX_ABS_LOG_SCALE = 1e100, 300.0
_PEARSON_EDGE_WIDTH = 0.02
_MIN_LOG_DOF, _MAX_LOG_DOF = -3.0, 12.0
_MIN_ABS_SKEW, _MIN_COMPONENT_LOG_SD = 1e-3, -25.0

# A group's index, or the value of each basis function at one value of the covariate.
type Selector = int | Array


def select_parameters(coefficients: Array, selector: Selector) -> Array:
    if isinstance(selector, int):
        return coefficients[..., 0] + coefficients[..., 1 + selector]
    return coefficients @ selector


class Gaussian(NamedTuple):
    """A Laplace approximation. `mode[rows, columns]` has the covariance root' root.

    With groups, those entries are the overall values. Given a change d in them, the
    effects of group g on the `varying` parameters have the mean -group_slopes[g] d and
    the covariance group_roots[g]' group_roots[g].
    """

    mode: Array  # (parameters, basis functions)
    rows: Indices
    columns: Indices
    root: Array
    varying: Indices
    group_roots: Array
    group_slopes: Array

    def draw(self, selector: Selector, count: int, seed: tuple[int, ...]) -> Array:
        """Return (count, parameters) draws. Those with one `seed` are joint."""
        mode = select_parameters(self.mode, selector)
        rng = np.random.default_rng((*seed, 0))
        changes = rng.standard_normal((count, len(self.root))) @ self.root
        if not isinstance(selector, int):
            weights = np.zeros((len(self.root), len(self.mode)))
            weights[np.arange(len(weights)), self.rows] = selector[self.columns]
            return mode + changes @ weights
        rng = np.random.default_rng((*seed, 1 + selector))
        noise = rng.standard_normal((count, self.varying.size))
        means = -changes @ self.group_slopes[selector].T
        changes[:, self.varying] += means + noise @ self.group_roots[selector]
        return mode + changes


class Component(NamedTuple):
    name: str
    base: str
    axis: Transform
    field_basis: Array  # (Chebyshev polynomials, field coefficients)
    gaussian: Gaussian

    def compute_logs(self, parameters: Array, u: Array, u_axis: Transform) -> Array:
        """Return unnormalised log densities of `u`, a row for each of `parameters`."""
        u, log_slopes = u_axis.convert(u, self.axis)
        scales = np.exp(parameters[:, 1].clip(-_MAX_ABS_LOG_SCALE, _MAX_ABS_LOG_SCALE))
        with np.errstate(over="ignore"):
            z = (u - parameters[:, :1]) / scales[:, None]
        z = z.clip(-_MAX_ABS_Z, _MAX_ABS_Z)
        field_start = parameters.shape[1] - self.field_basis.shape[1]
        logs = np.empty_like(z)
        for k, row in enumerate(parameters[:, :field_start]):
            _evaluate_base(self.base, row[0], scales[k], row[2:].copy(), z[k], logs[k])
        if self.field_basis.size:
            coefficients = self.field_basis @ parameters[:, field_start:].T
            coefficients = np.pad(coefficients, ((1, 0), (0, 0)))[..., None]
            x = z / np.hypot(z, _FIELD_HALF_WIDTH)
            logs += chebval(x, coefficients, tensor=False)
        return logs + log_slopes


def _evaluate_base(
    base: str, location: float, scale: float, shape: Array, z: Array, logs: Array
) -> None:
    """Set `logs`. The derivatives that the kernels also compute are discarded."""
    derivatives = np.zeros((max(shape.size, 2), z.size))
    arrays = z, logs, derivatives[0], derivatives[1]
    match base:
        case "normal":
            base_distributions.evaluate_normal(*arrays[:3])
        case "Student":
            log_dof = min(max(shape[0], _MIN_LOG_DOF), _MAX_LOG_DOF)
            base_distributions.evaluate_student(log_dof, *arrays)
        case "power":
            base_distributions.evaluate_exponential_power(shape[0], *arrays)
        case "Pearson":
            base_distributions.evaluate_pearson(
                _clip_skew(shape[0]), _PEARSON_EDGE_WIDTH, *arrays
            )
        case "log-gamma":
            base_distributions.evaluate_log_gamma(_clip_skew(shape[0]), *arrays)
        case "gamma":  # The skew of the log of a gamma variable equals its scale.
            base_distributions.evaluate_log_gamma(_clip_skew(scale), *arrays)
        case "beta":
            base_distributions.evaluate_logit_beta(location, scale, *arrays)
        case _:
            base_distributions.evaluate_normal_mixture(
                shape, _MIN_COMPONENT_LOG_SD, z, logs, derivatives
            )


def _clip_skew(skew: float) -> float:
    return max(skew, _MIN_ABS_SKEW) if skew >= 0 else min(skew, -_MIN_ABS_SKEW)
