"""One fitted model of the plane: a base, tilted by its scores and a field."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import orth

from pmfield.bivariate.bases.base import Base, BaseTerms
from pmfield.bivariate.basis import PlaneBasis
from pmfield.kernels.compile import Array


def split_points(points: Array, size: int = 4096) -> list[Array]:
    """Split points (2, n) into blocks whose basis functions fit in the CPU's cache."""
    return np.array_split(points, points.shape[1] // size + 1, axis=1)


@dataclass(frozen=True, eq=False)
class Component:
    """The density base × exp(min(tilt, max_tilt) - log_normalizer), with its posterior.

    The tilt is linear in the features, which are the base's p scores and then the m
    functions of `basis`. Without a field, `basis` is None and `order` is 0.
    """

    base: Base
    basis: PlaneBasis | None
    order: int
    coefficients: Array
    # A draw of the coefficients adds z @ covariance_root, for standard normal z.
    covariance_root: Array
    feature_means: Array  # Under this density.
    log_normalizer: float
    max_tilt: float = np.inf
    max_deviation: float = np.inf  # Of a draw's log density, above this one.

    @property
    def name(self) -> str:
        return self.base.name + (f", field of order {self.order}" if self.order else "")

    @property
    def max_frequency(self) -> int:
        return self.basis.max_frequency if self.basis else 0

    def compute_tilt(self, terms: BaseTerms) -> Array:
        count = len(terms.scores)
        tilt = self.coefficients[:count] @ terms.scores
        if self.basis:
            tables = self.basis.tabulate(terms.angles)
            tilt += self.basis.evaluate_field(tables, self.coefficients[count:])
        return tilt

    def compute_log_ratio(self, terms: BaseTerms) -> Array:
        """Return the log of the density over the base."""
        return np.minimum(self.compute_tilt(terms), self.max_tilt) - self.log_normalizer

    def logpdf(self, points: Array) -> Array:
        blocks = map(self.base.evaluate, split_points(points))
        return np.concatenate(
            [t.log_density + self.compute_log_ratio(t) for t in blocks]
        )

    def compute_gradients(self, terms: BaseTerms) -> Array:
        """Return the gradient of the log density in the coefficients: (p + m, n)."""
        features = terms.scores
        if self.basis:
            design = self.basis.build_design(self.basis.tabulate(terms.angles))
            features = np.vstack([features, design])
        return features - self.feature_means[:, None]

    def condition_on_margins(self, size: float) -> Component:
        """Remove the posterior variance that would move a rank-based margin.

        The draws of the column's own fit supply that, so it would be counted twice.
        """
        margins = self.base.margins
        axes = [axis for axis in range(2) if margins[axis].is_rank_based]
        if not (axes and self.coefficients.size):
            return self
        points, masses = self.scatter_nodes(2000)
        statistics = []
        for axis in axes:
            margin, x = margins[axis], points[axis]
            cells = margin.find_cells(x)
            statistics += [cells == k for k in range(margin.cells.shape[1])]
            statistics += [(cells < 0) * x**k for k in range(3)]
        roots = np.sqrt(masses)
        span = orth(np.transpose(statistics * roots))
        gradients = self.compute_gradients(self.base.evaluate(points)) * roots
        root = self.covariance_root
        # The singular values are the canonical correlations with the statistics.
        directions, correlations, _ = np.linalg.svd(root @ (gradients @ span), False)
        directions = directions[:, correlations**2 * size > 0.5]
        return replace(self, covariance_root=root - directions @ (directions.T @ root))

    def scatter_nodes(self, count: int) -> tuple[Array, Array]:
        """Return about `count` quasi-random nodes, and masses that sum to 1."""
        points, log_masses = self.base.scatter_nodes(count)
        masses = np.exp(log_masses + self.compute_log_ratio(self.base.evaluate(points)))
        return points, masses / masses.sum()
