"""Nodes for integrals over the plane, in the unit square that a base maps onto it."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pmfield.kernels.bivariate.basis import Indices
from pmfield.kernels.compile import Array

# Two coordinates in the unit square. They broadcast, so a grid needs each value once.
type Square = Array | tuple[Array, Array]
type SquareMap = Callable[[Indices | int, Square], tuple[Array, Array]]

_NODE_SCALE = 2.5  # Half of the nodes on a line lie within this many sds.
_MIN_LOG_MASS = -55.0  # No tilt can make a lighter node matter.
# They raise the midpoint rule to fourth order at the end of an interval.
_LOG_END_WEIGHTS = np.log(np.array([6463, 4371, 6669, 5537]) / 5760)
_MIN_TAIL_DECAY = 1.5  # In nats per node. A slower decay means that a bound cuts it.


class Nodes(NamedTuple):
    """A quadrature rule: ∫ base × g ≈ Σ exp(log_masses) g(points)."""

    points: Array
    log_masses: Array
    summands: Indices  # The summand of the base that each node belongs to.
    centers: Array  # (2, n): the centre of each node's cell in the unit square.
    widths: Array  # The sides of that cell.


def build_midpoint_nodes(map_square: SquareMap, side_counts: Indices) -> Nodes:
    """Return a midpoint rule with `side_counts` nodes to a side, for each summand."""
    blocks = []
    for summand, count in enumerate(side_counts.tolist()):
        midpoints = (np.arange(count) + 0.5) / count
        points, log_masses = map_square(summand, (midpoints[:, None], midpoints))
        _apply_end_weights(log_masses)
        (kept,) = (log_masses.ravel() > _MIN_LOG_MASS).nonzero()
        blocks.append(
            Nodes(
                points.reshape(2, -1).take(kept, axis=1),
                log_masses.take(kept) - 2 * math.log(count),
                np.full(kept.size, summand),
                midpoints.take(np.divmod(kept, count)),
                np.full(kept.size, 1 / count),
            )
        )
    return Nodes(*(np.concatenate(parts, -1) for parts in zip(*blocks, strict=True)))


def _apply_end_weights(log_masses: Array) -> None:
    """Correct the rule on each side of the square that a bound cuts, in place."""
    sides = log_masses, log_masses[::-1], log_masses.T, log_masses.T[::-1]
    flags = [side[0] > side[1] - _MIN_TAIL_DECAY for side in sides]
    for side, is_cut in zip(sides, flags, strict=True):
        if np.count_nonzero(is_cut):
            side[: _LOG_END_WEIGHTS.size] += _LOG_END_WEIGHTS[:, None] * is_cut


def build_lattice_nodes(map_square: SquareMap, counts: Indices) -> tuple[Array, Array]:
    """Return a golden-ratio lattice of `counts` points per summand, and log masses.

    Unlike a product rule, it also measures regions with sharp edges well. Saved results
    depend on these very nodes, and `scipy.stats.qmc` has no lattice rule.
    """
    summands = np.repeat(np.arange(counts.size), counts)
    index = np.concatenate([np.arange(n) + 0.5 for n in counts])
    square = np.array([index / counts[summands], index * (np.sqrt(5) - 1) / 2 % 1])
    points, log_masses = map_square(summands, square)
    kept = log_masses > _MIN_LOG_MASS
    return points[:, kept], (log_masses - np.log(counts[summands]))[kept]


def stack_axes(x: Array, y: Array) -> Array:
    """Return `np.array([x, y])`, after broadcasting them against each other."""
    points = np.empty((2, *np.broadcast(x, y).shape))
    points[0], points[1] = x, y
    return points


def build_product_grid(x: Array, y: Array) -> Array:
    """Return every pair (x, y), with shape (2, n). The second varies fastest."""
    return np.array([x.repeat(y.size), np.tile(y, x.size)])


def map_to_line(
    fractions: Array, lower: Array | float = -np.inf, upper: Array | float = np.inf
) -> tuple[Array, Array]:
    """Map (0, 1) onto (lower, upper), densest near 0. Also return the log Jacobian."""
    start, end = np.arctan(lower / _NODE_SCALE), np.arctan(upper / _NODE_SCALE)
    tangent = np.tan(start + fractions * (end - start))
    jacobian = _NODE_SCALE * (end - start) * (1 + tangent**2)
    return _NODE_SCALE * tangent, np.log(jacobian + 1e-300)


def compute_normal_logpdf(u: Array) -> Array:
    return -(u * u + math.log(2 * math.pi)) / 2
