"""The mutual information of the recorded values."""

import numpy as np

from pmfield.bivariate.ensemble import Batch, Ensemble
from pmfield.bivariate.inference import JointContents
from pmfield.bivariate.margin import Margin
from pmfield.bivariate.marginals import compute_latent_marginals
from pmfield.bivariate.quadrature import build_product_grid
from pmfield.core.density import Density
from pmfield.kernels.compile import Array

_TABLE_NODE_COUNT = 80  # On each axis.


def compute_mutual_information(contents: JointContents, ensemble: Ensemble) -> Array:
    """Return the value for each draw, in nats.

    A frequent recorded value is one outcome, wherever its latent value lies in its
    cell. So the pairs that have such a value are summed, and the others integrated.
    """
    marginals = [compute_latent_marginals(contents, ensemble, k)[1:] for k in range(2)]
    values = np.zeros(ensemble.size)
    unresolved = np.random.default_rng(0).exponential(
        contents.average.calibration.unresolved_information, ensemble.size
    )
    for batch in ensemble.batches:
        component, indices = batch.component, batch.draw_indices
        if not component.coefficients.size:  # The columns are independent.
            continue
        batch_marginals = [[draws[k] for k in indices] for draws in marginals]
        information, divergence = _integrate_continuum(batch, batch_marginals)
        values[indices] = information + _sum_cells(batch)
        if component.order or component.base.summand_widths.size > 2:
            # A flexible model smooths some dependence away, and the noise of a draw
            # adds the divergence itself.
            values[indices] += divergence * (unresolved[indices] - 1)
    return np.maximum(values, 0)


def _integrate_continuum(
    batch: Batch, marginals: list[list[Density]]
) -> tuple[Array, float]:
    """Return each draw's information, and their mean divergence from the estimate."""
    points, masses = batch.build_nodes()
    cells = np.array(
        list(map(Margin.find_cells, batch.component.base.margins, points, strict=True))
    )
    is_continuous = (cells < 0).all(axis=0)
    points, masses = points[:, is_continuous], masses[is_continuous]
    log_ratios = batch.compute_log_ratios(points)
    logs = log_ratios + batch.component.logpdf(points)
    for draws, x in zip(marginals, points, strict=True):
        # All the draws have the same knots, between which their logs are linear.
        knots, table = draws[0].knots, np.array([draw.logs for draw in draws])
        position = np.interp(x, knots, np.arange(knots.size))
        left = np.minimum(position.astype(int), knots.size - 2)
        logs -= table.take(left, 1) + np.diff(table).take(left, 1) * (position - left)
    ratios = np.exp(log_ratios)
    return (ratios * logs) @ masses, float(np.mean((ratios * log_ratios) @ masses))


def _sum_cells(batch: Batch) -> Array | float:
    """Tabulate each draw on a product rule, and merge the nodes within each cell."""
    margins = batch.component.base.margins
    if not any(margin.cells.size for margin in margins):
        return 0.0
    nodes, widths, starts, is_cell = [], [], [], []
    for margin in margins:
        x, masses = margin.build_quadrature(_TABLE_NODE_COUNT, split_cells=True)
        cells = margin.find_cells(x)
        nodes.append(x)
        widths.append(masses / margin.density.pdf(x))
        starts.append(np.flatnonzero((cells < 0) | (np.diff(cells, prepend=-1) != 0)))
        is_cell.append(cells[starts[-1]] >= 0)
    points = build_product_grid(*nodes)
    masses = np.exp(batch.component.logpdf(points)) * np.outer(*widths).ravel()
    table = (batch.compute_ratios(points) * masses).reshape(-1, *map(len, nodes))
    table = np.add.reduceat(np.add.reduceat(table, starts[0], 1), starts[1], 2) + 1e-100
    table /= table.sum(axis=(1, 2), keepdims=True)
    independent = table.sum(axis=1, keepdims=True) * table.sum(axis=2, keepdims=True)
    terms = table * np.log(table / independent)
    return terms[:, is_cell[0][:, None] | is_cell[1]].sum(axis=1)
