"""The exact evidence at order 1, as a chain of one-dimensional integrals."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage, special

Array = NDArray[np.float64]

HALF_WIDTH_IN_SDS = 10  # The range of the quadrature nodes.


def integrate_log_evidence(
    counts: Array, ell: float, periodic: bool, center: Array, field_sd: Array
) -> float:
    """Integrate over each cell's field by the trapezoid rule, on the unit interval.

    ``center`` and ``field_sd`` only position the nodes: they are a rough mean and
    standard deviation of the field in each cell.
    """
    cells, total = len(counts), counts.sum()
    step_variance = 1 / (cells * ell)
    rate = total / cells * np.exp(-center)
    steps = np.diff(center, append=center[:1]) if periodic else np.diff(center)
    # The action's part that is linear in the offset from the centre.
    prior_gradient = np.pad(steps, (0, cells - len(steps))) / step_variance
    linear_term = counts + np.roll(prior_gradient, 1) - prior_gradient
    action = (steps**2).sum() / (2 * step_variance) + counts @ center + rate.sum()

    spacing = min(0.7 / np.sqrt(2 / step_variance + rate.max()), 0.25)
    nodes = (
        _make_symmetric_range(HALF_WIDTH_IN_SDS * field_sd.max() / spacing) * spacing
    )
    increments = (
        _make_symmetric_range(HALF_WIDTH_IN_SDS * np.sqrt(step_variance) / spacing)
        * spacing
    )
    transition_kernel = np.exp(-(increments**2) / (2 * step_variance))
    transition_kernel *= spacing / np.sqrt(2 * np.pi * step_variance)

    if periodic:
        # Condition on the cell with the smallest variance, which leaves an open chain.
        first = int(field_sd.argmin())
        stride = max(1, int(0.5 * field_sd[first] / spacing))
        fixed_nodes = stride * _make_symmetric_range(
            HALF_WIDTH_IN_SDS * field_sd[first] / (stride * spacing)
        )
        fixed_nodes = (
            fixed_nodes[np.abs(fixed_nodes) <= len(nodes) // 2] + len(nodes) // 2
        )
        start = (fixed_nodes[:, None] == np.arange(len(nodes))).astype(float)
        log_sum = np.log(stride * np.sqrt(2 * np.pi / ell))
    else:
        first, start, log_sum = 0, np.ones((1, len(nodes))), np.log(spacing)

    message = start
    for position, cell in enumerate(np.roll(np.arange(cells), -first)):
        message = message * np.exp(
            -linear_term[cell] * nodes - rate[cell] * np.expm1(-nodes)
        )
        if position < len(steps):
            message = ndimage.convolve1d(message, transition_kernel, mode="constant")
        scale = message.max()
        message /= scale
        log_sum += np.log(scale)
    log_sum += np.log((message * start).sum())
    return float(log_sum - action + total * np.log(total) - special.gammaln(total))


def _make_symmetric_range(half_width: float) -> NDArray[np.int_]:
    return np.arange(-int(half_width) - 1, int(half_width) + 2)
