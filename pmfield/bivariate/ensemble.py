"""Posterior draws of the density on the latent plane."""

from dataclasses import dataclass, replace

import numpy as np

from pmfield.bivariate.average import Average
from pmfield.bivariate.component import Component, split_points
from pmfield.kernels.bivariate.basis import Indices, correct_skewness
from pmfield.kernels.compile import Array
from pmfield.kernels.vector import exponentiate

_BLOCK_SIZE = 2**18  # Draws times points, evaluated at a time.


@dataclass(frozen=True, eq=False)
class Batch:
    """The s draws that come from one component."""

    component: Component
    draw_indices: Indices  # Their positions among all the draws.
    deviations: Array  # (s, p + m), from the component's coefficients.
    margin_draw_indices: Indices  # (2, s): rows of each margin's `log_ratios`.
    log_normalizers: Array

    def compute_log_ratios(self, points: Array) -> Array:
        """Return the log of each draw over the component at `points`, as (s, n)."""
        base = self.component.base
        results = []
        for block in split_points(
            points, _BLOCK_SIZE // max(self.deviations.shape) + 16
        ):
            gradients = self.component.compute_gradients(base.evaluate(block))
            logs = self.deviations @ gradients
            correct_skewness(logs.reshape(-1))
            np.minimum(logs, self.component.max_deviation, out=logs)
            for axis in base.list_fitted_margins():
                rows = self.margin_draw_indices[axis]
                logs += base.margins[axis].interpolate_log_ratios(block[axis], rows)
            results.append(logs - self.log_normalizers[:, None])
        return np.hstack(results)

    def compute_ratios(self, points: Array) -> Array:
        ratios = self.compute_log_ratios(points)
        exponentiate(ratios.reshape(-1))
        return ratios

    def build_nodes(self) -> tuple[Array, Array]:
        """Return nodes (2, n) for integrals over the component, and their masses.

        A draw has features that are narrow along one axis, above all in a margin's
        tail. A product rule would step over them, but no two of these share a row.
        """
        component = self.component
        count = (72 + 2 * component.max_frequency) ** 2
        count += 400 * component.base.summand_widths.size
        points, masses = component.scatter_nodes(count)
        kept = masses > 1e-14
        return points[:, kept], masses[kept]


@dataclass(frozen=True, eq=False)
class Ensemble:
    size: int
    batches: list[Batch]

    def logpdf(self, points: Array) -> Array:
        """Evaluate each draw at points (2, n), with shape (size, n)."""
        logs = np.empty((self.size, points.shape[1]))
        for batch in self.batches:
            log_ratios = batch.compute_log_ratios(points)
            logs[batch.draw_indices] = batch.component.logpdf(points) + log_ratios
        return logs


def draw_ensemble(average: Average, size: int, rng: np.random.Generator) -> Ensemble:
    """Draw from the calibrated Laplace approximations, by systematic sampling."""
    quantiles = (rng.random() + rng.permutation(size)) / size
    labels = np.searchsorted(average.weights.cumsum()[:-1], quantiles)
    batches = []
    for label in np.unique(labels):
        component, indices = average.components[label], np.flatnonzero(labels == label)
        root = component.covariance_root
        deviations = rng.standard_normal((indices.size, len(root))) @ root
        deviations = average.calibration.inflate(deviations)
        rows = np.zeros((2, indices.size), dtype=np.int64)
        for axis in component.base.list_fitted_margins():
            draw_count = len(average.margins[axis].log_ratios)
            rows[axis] = rng.integers(draw_count, size=indices.size)
        batch = Batch(component, indices, deviations, rows, np.zeros(indices.size))
        points, masses = batch.build_nodes()
        log_normalizers = np.log(batch.compute_ratios(points) @ masses)
        batches.append(replace(batch, log_normalizers=log_normalizers))
    return Ensemble(size, batches)
