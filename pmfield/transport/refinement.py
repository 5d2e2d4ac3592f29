"""Refit a flow to the log densities of the draws, by nonlinear least squares.

The positions of N draws determine a parameter to 1 / √N. Their log densities are exact,
so the only noise in this regression is what the flow cannot represent.
"""

import numpy as np

from pmfield.inference.laplace import GaussianPrior, LaplaceResult, fit_laplace
from pmfield.kernels.compile import Array
from pmfield.progress import report_step
from pmfield.transport.flow import Flow, Layer
from pmfield.transport.margins import MarginLayer
from pmfield.transport.parameters import (
    DIFFERENCE_STEP,
    MarginParameterization,
    Parameterization,
    TermGroups,
    TriangularParameterization,
    extend_flow,
)
from pmfield.transport.triangular import TriangularLayer, limit_log_scales

_MAX_ROW_COUNT, _MAX_PARAMETER_COUNT = 5000, 2000  # They limit a step to a second.
_MAX_STEP_COUNT = 12
_MIN_RELATIVE_GAIN = 0.03  # In the sum of squares, from one more step.
# A group's initial prior variance, and its weight, which keeps the updates above 0.
_INITIAL_VARIANCE, _INITIAL_WEIGHT = 0.01, 0.1
_NEGLIGIBLE_VARIANCE = 2e-4  # Such errors move a posterior by about 0.01 sd.
# A free variable that is not among the columns adds at least 0.5, as half a χ² does.
_MAX_NOISE_VARIANCE = 0.3


def refine_flow(flow: Flow, x: Array, log_densities: Array) -> Flow | None:
    """Return the refitted flow, or None if `log_densities` is no function of x.

    `log_densities` may be off by a constant. None also means too many parameters.
    """
    rows = np.sort(np.unique(log_densities, return_index=True)[1])
    rows = rows[:: -(-rows.size // _MAX_ROW_COUNT)]
    for start_flow, extra_terms in (extend_flow(flow, x), (flow, {})):
        likelihood = _SquaredError(
            start_flow, extra_terms, x[rows], log_densities[rows]
        )
        if likelihood.groups.size <= min(_MAX_PARAMETER_COUNT, rows.size):
            break
    else:
        return None
    start = np.zeros(likelihood.groups.size)
    # The likelihood has unit variance, so the precisions include the noise variance.
    noise_variance = max(
        -2 * likelihood.evaluate(start) / rows.size, _NEGLIGIBLE_VARIANCE
    )

    def update_prior(iterate: LaplaceResult) -> GaussianPrior | None:
        """Make MacKay's update of the variances, until a step gains too little."""
        nonlocal noise_variance
        assert iterate.factorization is not None and iterate.newton_step is not None
        if not iterate.iteration_count:
            return iterate.prior
        determined = 1 - iterate.factorization.variances * iterate.prior.precision
        previous = noise_variance
        noise_variance = -2 * iterate.log_likelihood / (rows.size - determined.sum())
        is_stalled = abs(noise_variance / previous - 1) < _MIN_RELATIVE_GAIN
        if is_stalled or noise_variance < _NEGLIGIBLE_VARIANCE:
            return None
        squares = np.bincount(
            likelihood.groups, (iterate.mode + iterate.newton_step) ** 2
        )
        counts = np.bincount(likelihood.groups, determined)
        variances = (squares + _INITIAL_WEIGHT * _INITIAL_VARIANCE) / (
            counts + _INITIAL_WEIGHT
        )
        return GaussianPrior(noise_variance / variances[likelihood.groups])

    result = fit_laplace(
        likelihood,
        GaussianPrior(start + noise_variance / _INITIAL_VARIANCE),
        start,
        tolerance=np.inf,
        max_iterations=_MAX_STEP_COUNT,
        update_prior=update_prior,
    )
    # Every iterate improves on the start, so the noise decides, whatever the status.
    if not noise_variance < _MAX_NOISE_VARIANCE:
        return None
    layers = []
    for layer in likelihood.build_flow(result.mode).layers:
        if isinstance(layer, TriangularLayer):
            # Extrapolated scales would multiply across layers, and make NUTS diverge.
            layer = limit_log_scales(layer, x)
        layers.append(layer)
        x = layer.normalize(x)[0]
    return Flow(tuple(layers))


class _SquaredError:
    """Minus half the sum of squares of the centred errors in the log density."""

    def __init__(
        self,
        flow: Flow,
        extra_terms: dict[int, TermGroups],
        x: Array,
        log_densities: Array,
    ) -> None:
        self.flow, self.x, self.log_densities = flow, x, log_densities
        self.parameterizations: dict[int, Parameterization] = {}  # By layer index.
        for index, layer in enumerate(flow.layers):
            if isinstance(layer, MarginLayer):
                self.parameterizations[index] = MarginParameterization(layer)
            elif isinstance(layer, TriangularLayer):
                self.parameterizations[index] = TriangularParameterization(
                    layer, extra_terms.get(index, {})
                )
        keys = [(i, g) for i, p in self.parameterizations.items() for g in p.groups]
        indices = {key: index for index, key in enumerate(dict.fromkeys(keys))}
        self.groups = np.array([indices[key] for key in keys])
        self.layer_indices = np.array([index for index, _ in keys])

    def build_flow(self, parameters: Array) -> Flow:
        layers = list(self.flow.layers)
        for index, parameterization in self.parameterizations.items():
            own = parameters[self.layer_indices == index]
            layers[index] = parameterization.build_layer(own)
        return Flow(tuple(layers))

    @np.errstate(all="ignore")  # The line search rejects a step that overflows.
    def evaluate(self, coefficients: Array) -> float:
        errors = self.log_densities - self.build_flow(coefficients).logpdf(self.x)
        self.errors = errors - errors.mean()
        return -float(self.errors @ self.errors) / 2

    def differentiate(self, coefficients: Array) -> tuple[Array, list[Array]]:
        report_step()
        layers, inputs = self.build_flow(coefficients).layers, [self.x]
        for layer in layers:
            inputs.append(layer.normalize(inputs[-1])[0])
        scores, jacobian = -inputs.pop(), np.empty((coefficients.size, len(self.x)))
        for index, x in reversed(list(enumerate(inputs))):
            if parameterization := self.parameterizations.get(index):
                is_own = self.layer_indices == index
                jacobian[is_own] = parameterization.differentiate(
                    coefficients[is_own], x, scores
                )
            if index:
                scores = _backpropagate_scores(layers[index], x, scores)
        jacobian -= jacobian.mean(axis=1, keepdims=True)
        return jacobian @ self.errors, [jacobian @ jacobian.T]


def _backpropagate_scores(layer: Layer, x: Array, scores: Array) -> Array:
    """Convert the log density's gradient in a layer's output to that in its input x."""
    steps = DIFFERENCE_STEP * np.eye(x.shape[1])
    outputs = (layer.normalize(x + step) for step in (0, *steps))
    values = np.array(
        [np.vecdot(scores, z) + log_jacobians for z, log_jacobians in outputs]
    )
    return (values[1:] - values[0]).T / DIFFERENCE_STEP
