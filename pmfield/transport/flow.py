"""A sequence of invertible layers, from unconstrained draws to standard normal ones."""

import math
from typing import NamedTuple, Protocol

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pmfield.data.effective_size import compute_autocorrelation_time
from pmfield.kernels.compile import Array
from pmfield.progress import report_step
from pmfield.transport.margins import fit_margins
from pmfield.transport.terms import Indices
from pmfield.transport.triangular import fit_triangular_layer

_MAX_STAGE_COUNT = 3
_MAX_STAGED_COLUMN_COUNT = 20  # More get one stage, whose cost is cubic in them.
_MAX_STEP_COUNT = 40  # Of the search for one column's terms.
# The trials that choose a stage's first layer are shorter, and thin a wide sample.
_TRIAL_STEP_COUNT, _TRIAL_VALUE_COUNT = 3, 40_000
_REWEIGHTING_COUNT = 10
_LAYER_OCCAM = 5.0  # The log prior odds against each layer.


class Layer(Protocol):
    @property
    def occam(self) -> float:
        """The Occam term, in nats, beyond that of a multivariate normal."""

    def normalize(self, x: Array) -> tuple[Array, Array]:
        """Map rows towards the standard normal, and return their log Jacobians."""

    def denormalize(self, z: TensorVariable) -> tuple[TensorVariable, TensorVariable]:
        """Invert `normalize` for one row, and return the inverse's log Jacobian."""


class AffineLayer(NamedTuple):
    """The map x = offset + z @ matrix. With more columns than rows, x is degenerate."""

    offset: Array
    matrix: Array
    occam: float = 0.0

    @property
    def log_volume(self) -> float:
        return np.log(np.linalg.svdvals(self.matrix)).sum()

    def normalize(self, x: Array) -> tuple[Array, Array]:
        z = (x - self.offset) @ np.linalg.pinv(self.matrix)
        return z, np.full(len(x), -self.log_volume)

    def denormalize(self, z: TensorVariable) -> tuple[TensorVariable, TensorVariable]:
        return self.offset + pt.dot(z, self.matrix), pt.constant(self.log_volume)


class Flow(NamedTuple):
    layers: tuple[Layer, ...] = ()

    @property
    def occam(self) -> float:
        return sum(layer.occam for layer in self.layers)

    def normalize(self, x: Array) -> tuple[Array, Array]:
        log_jacobians = np.zeros(len(x))
        for layer in self.layers:
            x, increments = layer.normalize(x)
            log_jacobians += increments
        return x, log_jacobians

    def denormalize(self, z: TensorVariable) -> tuple[TensorVariable, TensorVariable]:
        log_jacobian = pt.zeros(())
        for layer in reversed(self.layers):
            z, increment = layer.denormalize(z)
            log_jacobian += increment
        return z, log_jacobian

    def logpdf(self, x: Array) -> Array:
        z, log_jacobians = self.normalize(x)
        return log_jacobians - np.sum(z**2 + np.log(2 * np.pi), axis=1) / 2


class _Start(NamedTuple):
    """The layers before a stage's chain, and any ranks that restrict its order."""

    flow: Flow = Flow()
    ranks: Indices | None = None


def fit_flow(x: Array, chain_count: int, variable_sizes: Indices | None = None) -> Flow:
    """Fit standardised columns of full rank, adding stages while the evidence rises.

    A stage is a chain of regressions and the margins of its residuals. It acts on the
    columns themselves, on their normal scores, or on their axes of skewness.
    `variable_sizes` has the number of elements in each column's variable.
    """
    if x.shape[1] == 1:
        return Flow((fit_margins(x, chain_count),))
    layers: tuple[Layer, ...] = ()
    for stage in range(
        _MAX_STAGE_COUNT if x.shape[1] <= _MAX_STAGED_COLUMN_COUNT else 1
    ):
        starts = [_Start(), _Start(Flow((_fit_rotation(x),)))]
        if not stage:  # After a stage, the columns are already normal scores.
            starts.append(_Start(Flow((fit_margins(x, chain_count),))))
            # A vector tends to be simple given the scalars, such as its scale.
            if variable_sizes is not None and np.ptp(variable_sizes):
                starts.append(_Start(ranks=variable_sizes))
        gains = _estimate_gains(starts, x, chain_count)
        if stage and max(gains) < 0:
            break
        flow = _complete_stage(
            starts[np.argmax(gains)], x, chain_count, _MAX_STEP_COUNT
        )
        layers, x = layers + flow.layers, flow.normalize(x)[0]
    return Flow(layers)


def _complete_stage(
    start: _Start, x: Array, chain_count: int, max_step_count: int
) -> Flow:
    report_step()
    x = start.flow.normalize(x)[0]
    chain = fit_triangular_layer(x, chain_count, max_step_count, start.ranks)
    margins = fit_margins(chain.normalize(x)[0], chain_count)
    return Flow((*start.flow.layers, chain, margins))


def _estimate_gains(starts: list[_Start], x: Array, chain_count: int) -> list[float]:
    """Return the log Bayes factor of a trial from each start, against a normal."""
    column_count = x.shape[1]
    row_count = max(_TRIAL_VALUE_COUNT // column_count, 10 * column_count)
    chains = x.reshape(chain_count, -1, column_count)[:, :: max(len(x) // row_count, 1)]
    x = np.concatenate(chains)
    size = len(x) / np.mean([compute_autocorrelation_time(y.T) for y in chains.T])
    normal_entropy = np.linalg.slogdet(2 * np.pi * math.e * np.cov(x.T, ddof=0))[1] / 2
    flows = [_complete_stage(s, x, chain_count, _TRIAL_STEP_COUNT) for s in starts]
    return [
        size * (flow.logpdf(x).mean() + normal_entropy)
        - flow.occam
        - _LAYER_OCCAM * len(flow.layers)
        for flow in flows
    ]


def _fit_rotation(x: Array) -> AffineLayer:
    """Whiten x, and rotate it to the singular vectors of its third moments.

    They are the axes of a banana or a funnel that lies oblique to the columns.
    """
    row_count, column_count = x.shape
    weights = np.ones(row_count)
    for _ in range(_REWEIGHTING_COUNT):  # The EM algorithm for a multivariate Cauchy.
        offset = np.average(x, 0, weights)
        root = np.linalg.cholesky(np.cov(x.T, aweights=weights), upper=True)
        white = (x - offset) @ np.linalg.inv(root)
        weights = 1 / (1 + np.sum(white**2, axis=1))
    directions = white * np.sqrt(weights)[:, None]  # No outlier dominates these.
    moments = np.array(
        [((directions.T * y) @ directions).ravel() for y in directions.T]
    )
    matrix = np.linalg.eigh(moments @ moments.T).eigenvectors.T @ root
    # Each angle of the rotation costs about half a nat.
    return AffineLayer(offset, matrix, column_count * (column_count - 1) / 4)
