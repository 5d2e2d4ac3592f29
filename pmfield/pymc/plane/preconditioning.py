"""Coordinates for a field in the plane, from a Gaussian approximation.

In units of the prior's standard deviations at ell = L, the information matrix has
eigenvalues h and eigenvectors U. At any ell the prior's precision is then one number s,
and the rotated modes are independent normals with mean b / (s + h) and precision s + h.
Only the longest modes are rotated. The others keep the diagonal of the information.

b is linear in the model's parameters, such as the coefficient of a covariate, because
the field can take over part of their effect.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorVariable
from scipy import linalg

from pmfield.core.prior import LOG_MEDIAN, LOG_SD, compute_log_hyperprior
from pmfield.inference.laplace import GaussianPrior, fit_laplace
from pmfield.kernels.compile import Array
from pmfield.lattice.plane import Plane, PlanePosterior, PlaneSaddle
from pmfield.pymc.arguments import evaluate, evaluate_if_known
from pmfield.pymc.plane.variables import (
    PlaneCountsRV,
    PlaneDensityRV,
    compute_log_scales,
    project_field,
)
from pmfield.pymc.preconditioning.evidence import EvidenceCurve
from pmfield.pymc.preconditioning.graph import ModelGraph, VectorFunction

_MAX_ROTATED_MODES = 400  # The rotation is dense, and each gradient applies it twice.
# In empty cells the likelihood is a barrier, which a Gaussian at the saddle ignores.
# Weighting the variance by more than variational Bayes does (0.5) prevents divergences.
_VARIANCE_WEIGHT = 1.25
_STEP = 1e-6  # For finite differences of the log masses in a parameter.
# A parameter's own prior is replaced by one with this fraction of its information.
_PRIOR_FRACTION = 1e-4


class PlanePreconditioner(NamedTuple):
    """The parts of a table, as arrays or tensors."""

    rotation: Any  # U, (m, m)
    information: Any  # h, (G - 1,)
    linear_term: Any  # b, (G - 1,)
    prior_fractions: Any  # The prior's fraction of each mode's precision.
    log_anisotropy: Any  # The value at which the rest was computed.
    coupling: Any  # The slopes of b, as P flattened rows. Any padding follows them.

    @classmethod
    def unpack(cls, table: Any, plane: Plane) -> PlanePreconditioner:
        count = count_rotated_modes(plane)
        end = count**2 + 3 * (plane.cells - 1)
        vectors = table[count**2 : end].reshape((3, plane.cells - 1))
        return cls(
            table[: count**2].reshape((count, count)),
            vectors[0],
            vectors[1],
            vectors[2],
            table[end],
            table[end + 1 :],
        )

    def compute_linear_term(self, parameters: Any) -> Any:
        if parameters.type.shape == (0,):
            return self.linear_term
        shape = parameters.shape[0], self.linear_term.shape[0]
        slopes = self.coupling[: shape[0] * shape[1]].reshape(shape)
        return self.linear_term + parameters @ slopes

    def pack(self) -> Array:
        return np.concatenate(self, axis=None)


def count_rotated_modes(plane: Plane) -> int:
    return min(plane.cells - 1, _MAX_ROTATED_MODES)


def build_prior_table(plane: Plane) -> Array:
    """The coordinates in which the prior alone is a standard normal."""
    zeros = np.zeros(plane.cells - 1)
    return PlanePreconditioner(
        np.eye(count_rotated_modes(plane)), zeros, zeros, zeros + 1, 0.0, []
    ).pack()


def precondition_plane(
    graph: ModelGraph, field: TensorVariable, guide: Array | None
) -> tuple[Array, list[TensorVariable], list[EvidenceCurve]]:
    """Return a field's table, the parameters that it reads, and its evidence over ell.

    There is no evidence if ell is fixed.
    """
    plane, order = field.owner.op.plane, field.owner.op.order
    counts, log_masses = guide, pt.constant(np.log(plane.area_fractions))
    if counts is None:
        counts, log_masses = _collect_counts(graph, field)
    if not counts.any():
        return build_prior_table(plane), [], []
    parameters = graph.select_inputs(graph.parameters, [log_masses])
    function = VectorFunction(graph, log_masses.ravel(), parameters)
    compute_log_base, start = function.compile(function.output), function.start
    log_base = compute_log_base(start)
    steps = _STEP * np.eye(start.size)
    slopes = (
        np.reshape(
            [compute_log_base(start + x) - log_base for x in steps], (-1, plane.cells)
        )
        / _STEP
    )
    basis = plane.build_basis(count_rotated_modes(plane))
    posterior = PlanePosterior(plane, order, counts.ravel(), log_base, basis)
    change = _fit_parameters(posterior, slopes) if parameters else start
    posterior = replace(posterior, log_base=log_base + change @ slopes)
    saddle, curves = _find_best_saddle(posterior, field.owner.inputs[-1])
    table = _build_preconditioner(posterior, saddle, slopes, start + change).pack()
    return table, parameters, curves


def _fit_parameters(posterior: PlanePosterior, slopes: Array) -> Array:
    """Return the change in the parameters, fitted with a field of the median ell."""
    mode_count = posterior.basis.shape[1]
    log_precisions = posterior.plane.compute_log_precisions(posterior.order, LOG_MEDIAN)
    # A parameter that changes only the total has no variance, but needs a prior.
    information = posterior.counts.sum() * slopes.var(axis=1) + 1
    precisions = np.r_[
        np.exp(log_precisions[:mode_count]), _PRIOR_FRACTION * information
    ]
    joint = replace(posterior, basis=np.c_[posterior.basis, -slopes.T])
    result = fit_laplace(
        joint, GaussianPrior(precisions), np.zeros(precisions.size), tolerance=0.01
    )
    result.require_convergence("a field in the plane and its parameters")
    return result.mode[mode_count:]


def _find_best_saddle(
    posterior: PlanePosterior, scales: TensorVariable
) -> tuple[PlaneSaddle, list[EvidenceCurve]]:
    if (ell := evaluate_if_known(scales, "ell")) is not None:
        return posterior.find_saddle(*compute_log_scales(posterior.plane, ell)), []
    scan = posterior.scan_saddles(step=1.0, margin=8.0)
    saddle = max(scan, key=lambda s: s.log_evidence + compute_log_hyperprior(s.log_ell))
    if scales.ndim:  # Try ratios of the two scales from exp(-2) to exp(2).
        trials = [
            posterior.find_saddle(saddle.log_ell, k / 4, saddle.coefficients)
            for k in range(-4, 5)
        ]
        saddle = max(trials, key=lambda s: s.log_evidence)
    # Any measure of roughness can replace the log variance. This is -log(ell / L).
    log_variances = np.array([-s.log_ell for s in scan[::-1]])
    log_evidences = np.array([s.log_evidence for s in scan[::-1]])
    curve = EvidenceCurve((-LOG_MEDIAN, LOG_SD), log_variances, log_evidences)
    return saddle, [curve]


def _build_preconditioner(
    posterior: PlanePosterior, saddle: PlaneSaddle, slopes: Array, parameters: Array
) -> PlanePreconditioner:
    """`slopes` are those of the log masses, in `parameters` at these values."""
    plane = posterior.plane
    order = posterior.order
    count = posterior.basis.shape[1]
    saddle = posterior.find_variational_saddle(saddle, _VARIANCE_WEIGHT)
    log_ell, log_anisotropy = saddle[:2]
    sds = np.exp(-plane.compute_log_precisions(order, 0.0, log_anisotropy) / 2)
    prior = np.exp(plane.compute_log_precisions(order, log_ell, log_anisotropy))
    information = posterior.compute_information(saddle.masses)
    mean = saddle.coefficients
    eigenvalues, rotation = linalg.eigh(sds[:count, None] * information * sds[:count])
    linear_term = rotation.T @ (
        sds[:count] * (information @ mean + prior[:count] * mean)
    )
    mean_count = posterior.counts.sum() / plane.cells  # A short mode's information.
    prior_fractions = prior / (prior + mean_count)
    covariance = linalg.cho_solve((saddle.factor, True), np.eye(count))
    prior_fractions[:count] = prior[:count] * covariance.diagonal()
    eigenvalues = np.r_[eigenvalues.clip(0), mean_count * sds[count:] ** 2]
    coupling = np.empty((len(slopes), sds.size))
    for row, slope in zip(coupling, slopes, strict=True):
        density = saddle.masses / plane.area_fractions.ravel()
        gradient = mean_count * density * (slope - saddle.masses @ slope)
        row[:] = sds * project_field(plane, gradient.reshape(plane.shape))
        row[:count] = rotation.T @ row[:count]
    return PlanePreconditioner(
        rotation,
        eigenvalues,
        np.pad(linear_term, (0, eigenvalues.size - count)) - parameters @ coupling,
        prior_fractions,
        log_anisotropy,
        coupling,
    )


def _collect_counts(graph: ModelGraph, field: TensorVariable) -> tuple[Array, Any]:
    """Return the counts observed from a field, and a graph of their log masses."""
    model, shape = graph.model, field.owner.op.plane.shape
    counts, expected = np.zeros(shape), pt.constant(np.zeros(shape))
    for rv in model.observed_RVs:
        op, masses = rv.owner.op, rv.owner.inputs[-1]
        is_plane_likelihood = isinstance(op, PlaneCountsRV | PlaneDensityRV)
        if not (is_plane_likelihood and field in ancestors([masses])):
            continue
        observed = evaluate(model.rvs_to_values[rv])
        if isinstance(op, PlaneDensityRV):
            observed = op.plane.count_points(observed)
            masses = pt.special.softmax(
                np.log(op.plane.area_fractions) - masses, axis=None
            )
        if observed.shape[-2:] == shape:
            batch_axes = tuple(range(observed.ndim - 2))
            masses = pt.broadcast_to(masses, observed.shape).sum(axis=batch_axes)
            counts += observed.sum(axis=batch_axes)
            expected += masses * (observed.sum() / masses.sum())
    return counts, graph.express([pt.log(expected + 1e-100)])[0]
