"""Tabulate the likelihood of each latent value of a `FieldDensity`.

A variational fit, in which the latent values come from a normal population, finds where
each value lies and how the other variables are set. The likelihood is then tabulated
around that point, for all the values at once. `kernels/pymc/latent.py` uses the table.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable
from scipy.integrate import cumulative_trapezoid
from scipy.optimize import minimize
from scipy.special import expit

from pmfield.inference.convergence import ConvergenceError
from pmfield.kernels.compile import Array
from pmfield.kernels.pymc.latent import pack_sites
from pmfield.pymc import ops
from pmfield.pymc.preconditioning.graph import ModelGraph, VectorFunction, add_terms

FLAT_SITES = pack_sites(
    np.array([[[0.0, 1, 2]], [[0, 0, 0]], [[0, 0, 0]]]), np.empty((1, 0))
)
# A site's knots, in posterior standard deviations: 0.4 apart at first, and out to 12.
_KNOT_SCORES = 2.5 * np.sinh(0.19 * np.arange(-12, 13))
_MAX_LOGIT = 30.0  # Beyond this, a bounded value cannot be told from its bound.
# The fit restarts L-BFGS with rescaled variables, and needs only be roughly right.
_ROUND_COUNT, _ITERATIONS_PER_ROUND = 4, 25
_INITIAL_SD = 0.1
_STEP = 1e-5  # For finite differences, relative to a standard deviation or to 1.


class LatentSites(NamedTuple):
    """The sites of one variable, whose shifts are linear in the `parameters`."""

    table: Array
    parameters: list[TensorVariable]
    centres: Array  # The point at which each site's log is 0, without its shift.
    coupling: Array

    def integrate_out(self, graph: ModelGraph, rv: TensorVariable) -> tuple[Any, Any]:
        """Return the log integrals of the sites under `rv`, and their centres."""
        shape = graph.starts[rv].shape
        values = [graph.inputs[u].ravel() for u in self.parameters]
        conditioning = pt.concatenate([np.empty(0), *values])
        prior = rv.owner.op.distribution.tabulate(shape, *rv.owner.inputs[2:])
        log_totals = ops.latent_values(
            self.table, conditioning, *graph.express(prior), np.zeros(shape)
        )[2]
        centres = self.centres + self.coupling @ conditioning
        return log_totals.sum(), centres.reshape(shape)


@dataclass(frozen=True)
class _Axis:
    """A map from the real line onto each value's support."""

    lower: Array
    upper: Array

    def constrain(self, y: Array) -> tuple[Array, Array]:
        """Return the values at y, and their derivatives."""
        has_lower, has_upper = np.isfinite([self.lower, self.upper])
        cases = [has_lower & has_upper, has_lower, has_upper]
        t, width = y.clip(-_MAX_LOGIT, _MAX_LOGIT), self.upper - self.lower
        values = [
            self.lower + width * expit(t),
            self.lower + np.exp(t),
            self.upper - np.exp(-t),
        ]
        slopes = [width * expit(t) * expit(-t), np.exp(t), np.exp(-t)]
        return np.select(cases, values, y), np.select(cases, slopes, 1.0)

    def unconstrain(self, x: Array) -> Array:
        above, below = np.log([x - self.lower, self.upper - x])
        has_bound = np.isfinite(self.lower) | np.isfinite(self.upper)
        return np.where(
            has_bound,
            np.nan_to_num(above, posinf=0) - np.nan_to_num(below, posinf=0),
            x,
        )


def fit_latent_sites(graph: ModelGraph) -> dict[TensorVariable, LatentSites]:
    """Return each latent's sites, and move `graph.starts` to the estimates."""
    terms = [term for rv, term in graph.terms.items() if rv not in graph.latents]
    latents = graph.select_inputs(graph.latents, terms)
    if not latents:
        return {}
    latent_terms = [term for term in terms if graph.select_inputs(latents, [term])]
    others = graph.select_inputs(graph.others, latent_terms)
    fit = _VariationalFit(graph, add_terms(terms), latents, others)
    fit.optimise()
    graph.starts |= zip(latents + others, fit.function.split(fit.centre), strict=True)
    parameters = [
        rv
        for rv in others
        if rv in graph.parameters and graph.model.rvs_to_transforms[rv] is None
    ]
    return fit.tabulate_sites(parameters)


class _VariationalFit:
    """Normal posteriors for the unconstrained latent values, and points for the rest.

    An expectation is the mean over two opposite points, one standard deviation away
    with random signs. So any interactions among the values average out.
    """

    def __init__(
        self, graph: ModelGraph, logp: Any, latents: list[Any], others: list[Any]
    ) -> None:
        self.function = VectorFunction(graph, logp, latents + others)
        self.blocks = {rv: self.function.slices[rv] for rv in latents}
        self.count = self.blocks[latents[-1]].stop
        self.axis = _Axis(*np.hstack([_evaluate_bounds(graph, rv) for rv in latents]))
        values, self.others = np.split(self.function.start, [self.count])
        self.means = self.axis.unconstrain(values)
        self.sds = np.full(self.count, _INITIAL_SD)
        self.signs = np.random.default_rng(0).choice([-1.0, 1.0], self.count)

    @property
    def centre(self) -> Array:
        return np.r_[self.axis.constrain(self.means)[0], self.others]

    def optimise(self) -> None:
        for _ in range(_ROUND_COUNT):
            start = np.r_[self.means, np.log(self.sds), self.others]
            scales = np.r_[
                self.sds,
                np.ones(self.count),
                np.ones(self.others.size) / np.sqrt(self.count),
            ]

            def compute_loss(
                step: Array, start: Array = start, scales: Array = scales
            ) -> tuple[float, Array]:
                bound, gradient = self._compute_bound(start + scales * step)
                # Where the loss is infinite, L-BFGS-B rejects the step by its value.
                return -bound, -np.nan_to_num(gradient) * scales

            result = minimize(
                compute_loss,
                np.zeros(start.size),
                jac=True,
                method="L-BFGS-B",
                options={"maxiter": _ITERATIONS_PER_ROUND},
            )
            if not np.isfinite(result.fun):
                raise ConvergenceError(
                    "The likelihood of the latent values is not finite."
                )
            point = start + scales * result.x
            self.means, log_sds, self.others = np.split(
                point, [self.count, 2 * self.count]
            )
            self.sds = np.exp(log_sds)

    def tabulate_sites(self, parameters: list[Any]) -> dict[Any, LatentSites]:
        scores = _KNOT_SCORES[:, None] * self.signs
        nodes = self.means + self.sds * scores
        gradients = np.array(
            [self._evaluate(y, self.others)[1][: self.count] for y in nodes]
        )
        # Put each value's knots in increasing order, in a row of its own.
        nodes, gradients = (
            np.where(self.signs > 0, x, x[::-1]) for x in (nodes, gradients)
        )
        gradients = np.nan_to_num(gradients)
        knots, derivatives = self.axis.constrain(nodes)
        logs = cumulative_trapezoid(gradients, nodes, axis=0, initial=0)
        logs -= logs[len(logs) // 2]
        rows = _extend_sites(knots.T, logs.T, (gradients / derivatives).T)
        indices = np.r_[*(self.function.slices[rv] for rv in parameters), 0:0]
        coupling = self._compute_coupling(indices)
        reference = coupling @ self.centre[indices]
        rows[0] -= reference[:, None]
        centres = self.centre[: self.count] - reference
        return {
            rv: LatentSites(
                pack_sites(rows[:, block], coupling[block]),
                parameters,
                centres[block],
                coupling[block],
            )
            for rv, block in self.blocks.items()
        }

    def _evaluate(self, y: Array, others: Array) -> tuple[float, Array]:
        values, slopes = self.axis.constrain(y)
        logp, gradient = self.function.evaluate(np.r_[values, others])
        gradient[: self.count] *= slopes
        return logp, gradient

    def _compute_bound(self, point: Array) -> tuple[float, Array]:
        """Return the evidence lower bound and its gradient."""
        count = self.count
        means, log_sds, others = np.split(point, [count, 2 * count])
        offsets = np.exp(log_sds) * self.signs
        (first, ahead), (second, behind) = (
            self._evaluate(means + x, others) for x in (offsets, -offsets)
        )
        bound = (first + second) / 2 + log_sds.sum()
        means_grad, others_grad = np.split((ahead + behind) / 2, [count])
        log_sds_grad = 1 + (ahead - behind)[:count] / 2 * offsets
        for block in self.blocks.values():
            # The population's mean and variance are maximised out. One more deviation
            # of 1 keeps that variance from collapsing.
            deviations = means[block] - means[block].mean()
            squares = deviations @ deviations + offsets[block] @ offsets[block] + 1
            size = deviations.size + 1
            bound -= size / 2 * np.log(squares)
            means_grad[block] -= size * deviations / squares
            log_sds_grad[block] -= size * offsets[block] ** 2 / squares
        return bound, np.r_[means_grad, log_sds_grad, others_grad]

    def _compute_coupling(self, indices: np.ndarray) -> Array:
        """Return how far each likelihood moves with the entries at these `indices`."""
        centre, count = self.centre, self.count
        gradient = self.function.evaluate(centre)[1]
        sds = self.sds * self.axis.constrain(self.means)[1]

        def differentiate(direction: Array) -> Array:
            change = self.function.evaluate(centre + _STEP * direction)[1] - gradient
            return np.nan_to_num(change[:count]) / _STEP

        # The fraction of each value's posterior precision that its likelihood gives.
        direction = np.r_[sds * self.signs, np.zeros(self.others.size)]
        fractions = -differentiate(direction) * sds * self.signs
        mixed = [differentiate(np.eye(1, centre.size, k)[0]) for k in indices]
        # The small constant stops a likelihood without curvature from moving far.
        gains = sds**2 * fractions / (fractions**2 + 1e-4)
        return np.reshape(mixed, (-1, count)).T * gains[:, None]


def _evaluate_bounds(graph: ModelGraph, rv: TensorVariable) -> Array:
    """Return the lower and the upper end of each value's support, as two rows."""
    distribution, params = rv.owner.op.distribution, rv.owner.inputs[2:]
    values = [distribution.grid.lower, distribution.grid.upper]
    if distribution.base_op is not None:
        ends = map(distribution.build_curve(params).from_unit, np.arange(2.0))
        values = [
            VectorFunction(graph, x, []).output.data for x in graph.express([*ends])
        ]
    return np.array(
        [np.broadcast_to(x, graph.starts[rv].shape).ravel() for x in values]
    )


def _extend_sites(knots: Array, logs: Array, slopes: Array) -> Array:
    """Add a knot at each end of each row, so that no site rises towards infinity."""
    # Knots that a bound has merged are moved apart.
    gaps = np.maximum(np.diff(knots), 4 * np.spacing(np.abs(knots[:, 1:])))
    knots = np.c_[knots[:, :1], knots[:, :1] + gaps.cumsum(axis=1)]
    span = np.ptp(knots, axis=1)
    first_log = logs[:, 0] - span * slopes[:, 0].clip(min=0)
    last_log = logs[:, -1] + span * slopes[:, -1].clip(max=0)
    return np.array(
        [
            np.c_[knots[:, 0] - span, knots, knots[:, -1] + span],
            np.c_[first_log, logs, last_log],
            np.pad(slopes, ((0, 0), (1, 1))),
        ]
    )
