"""The estimate on the latent plane: the components, averaged by their weights."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import logsumexp

from pmfield.bivariate.component import Component, split_points
from pmfield.bivariate.margin import Margins
from pmfield.inference.calibration import Calibration
from pmfield.kernels.compile import Array


@dataclass(frozen=True, eq=False)
class Average:
    components: list[Component]
    weights: Array  # Already tempered by `calibration`.
    margins: Margins
    calibration: Calibration

    def logpdf(self, points: Array) -> Array:
        """Evaluate at points (2, n) within the bounds."""
        bases = {component.base for component in self.components}
        results = []
        for block in split_points(points):
            terms = {base: base.evaluate(block) for base in bases}
            logs = [
                terms[c.base].log_density + c.compute_log_ratio(terms[c.base])
                for c in self.components
            ]
            results.append(logsumexp(logs, 0, self.weights[:, None]))
        return np.concatenate(results)

    @cached_property
    def nodes(self) -> tuple[Array, Array]:
        """Quasi-random points (2, n), and the mass that each stands for."""
        points, masses = [], []
        for component, weight in zip(self.components, self.weights, strict=True):
            nodes, node_masses = component.scatter_nodes(1000 + int(24000 * weight))
            points.append(nodes)
            masses.append(weight * node_masses)
        return np.concatenate(points, axis=1), np.concatenate(masses)

    def sample_points(self, count: int, rng: np.random.Generator) -> Array:
        """Return random points (2, count): a node by its mass, then a point near it."""
        labels = rng.choice(self.weights.size, count, p=self.weights)
        points = np.empty((2, count))
        for label in np.unique(labels):
            component, rows = self.components[label], np.flatnonzero(labels == label)
            base = component.base
            nodes = base.build_nodes(192, 96)
            log_ratios = component.compute_log_ratio(base.evaluate(nodes.points))
            masses = np.exp(nodes.log_masses + log_ratios)
            index = rng.choice(masses.size, rows.size, p=masses / masses.sum())
            offsets = (rng.random((2, rows.size)) - 0.5) * nodes.widths[..., index]
            square = nodes.centers[:, index] + offsets
            points[:, rows] = base.map_square(nodes.summands[index], square)[0]
        return points


def find_contour_levels(values: Array, masses: Array, probabilities: Array) -> Array:
    """Return the `values` above which each of `probabilities` of the `masses` lies."""
    order = np.argsort(-values)
    mass_above = masses[order].cumsum() - masses[order] / 2
    return np.interp(probabilities, mass_above / masses.sum(), values[order])
