"""Reduce the rows of a table to a coreset, with quadrature nodes in rounding cells."""

from collections.abc import Sequence

import numpy as np
from scipy.special import roots_legendre

from pmfield.bivariate.axes import Axes
from pmfield.bivariate.columns import Column
from pmfield.bivariate.coreset import (
    CORESET_SIZE,
    Cells,
    Coreset,
    MomentMesh,
    WeightedPoints,
    choose_mesh_scale,
)
from pmfield.bivariate.dequantizer import Dequantizer
from pmfield.bivariate.quadrature import build_product_grid
from pmfield.bivariate.table import CHUNK_SIZE, Chunk, iterate_chunks
from pmfield.data.table import Flags, ObservationTable
from pmfield.kernels.bivariate.basis import Indices
from pmfield.kernels.compile import Array

_MESH_SIDE_COUNT = 170  # For a sample that is read in chunks.
# The likelihood integrates over cells whose mean mass exceeds this, relative to the
# thickness of the data. Narrower ones get fixed nodes, which blur a ridge by under 1%.
_MIN_INTEGRATED_MASS = 0.06
_MAX_COPIES = 1000  # In all, of rows that are repeated.
_MIN_SPREAD_MASS = 0.003  # Still narrower ones are points.


def reduce_table(
    table: ObservationTable,
    subsample: Chunk,
    axes: Axes,
    columns: Sequence[Column],
    size: float,
) -> tuple[Coreset, WeightedPoints]:
    """Return a coreset, and points whose ranks are those of the rows.

    `columns` are in the order of the latent plane. Both sets of weights sum to `size`.
    """
    first, second = columns
    dequantizers = [first.dequantizer, second.dequantizer]
    margins = first.margin, second.margin

    def locate_rows(rows: Chunk) -> WeightedPoints:
        rows = rows._replace(points=axes.reorder(rows.points))
        if any(dequantizer.values.size for dequantizer in dequantizers):
            rows = rows.merge_equal_rows()
        points = list(map(Dequantizer.locate, dequantizers, rows.points, strict=True))
        return np.array(points), rows.masses

    def spread_rows(rows: WeightedPoints) -> WeightedPoints:
        if not is_spread.any():
            return rows
        fractions, weights = _build_product_rule(1 + is_spread)
        nodes = _place_nodes(rows[0], dequantizers, is_spread, fractions)
        return nodes.reshape(2, -1), np.outer(rows[1], weights).ravel()

    ranked = locate_rows(subsample)
    relative_masses = _measure_cells(*ranked, dequantizers)
    is_integrated = relative_masses > _MIN_INTEGRATED_MASS
    is_integrated |= [margin.discontinuities.size > 0 for margin in margins]
    is_spread = (relative_masses > _MIN_SPREAD_MASS) & ~is_integrated
    if table.row_count <= CHUNK_SIZE:
        points, weights = spread_rows(ranked)
    else:
        chunks = map(spread_rows, map(locate_rows, iterate_chunks(table)))
        scales = [choose_mesh_scale(margin, size) for margin in margins]
        mesh = MomentMesh(chunks, scales, _MESH_SIDE_COUNT)
        points, weights = mesh.build_points(margins)
        ranked = mesh.list_cells()
    factor = size / weights.sum()
    log_occams = first.log_occam, second.log_occam
    whole = Coreset(points, factor * weights, size, margins, log_occams)

    growth = np.clip(size / 3000, 1, 300)
    if is_integrated.any():
        coreset = whole.thin(CORESET_SIZE * growth**0.1)
        coreset = _integrate_cells(coreset, dequantizers, is_integrated)
    else:
        coreset = whole.thin(CORESET_SIZE * growth**0.4)
        if size > 10 * coreset.weights.size:  # Then a field could learn the mesh.
            coreset = coreset._replace(finer=whole.thin(np.inf))
    return coreset, (ranked[0], factor * ranked[1])


def _measure_cells(
    points: Array, weights: Array, dequantizers: list[Dequantizer]
) -> Array:
    """Return each axis's mean cell mass, over √(1 - ρ²) for the rank correlation ρ."""
    if not any(dequantizer.values.size for dequantizer in dequantizers):
        return np.zeros(2)
    pairs = list(zip(dequantizers, points, strict=True))
    quantiles = [d.axis.latent_density.cdf(x) for d, x in pairs]
    (xx, xy), (_, yy) = np.cov(quantiles, aweights=weights, bias=True)
    thickness = np.sqrt(abs(1 - xy * xy / (xx * yy + 1e-300))) + 1e-12
    masses = [np.average(d.find_masses(x), weights=weights) for d, x in pairs]
    return np.array(masses) / thickness


def _build_product_rule(orders: Indices) -> tuple[Array, Array]:
    """Return Gauss-Legendre nodes (2, s) in the unit square, and their weights."""
    (x, x_weights), (y, y_weights) = map(roots_legendre, orders)
    weights = np.outer(x_weights, y_weights).ravel()
    return (build_product_grid(x, y) + 1) / 2, weights / weights.sum()


def _build_staggered_rule(row_count: int, node_count: int) -> tuple[Array, Array]:
    """Return quasi-random nodes (2, n, s) that differ for each row, and their weights.

    A row's nodes are a small lattice, which is stratified on both axes. Its shift
    wraps round the square, so that every node is uniform over the rows.
    """
    from scipy.stats import qmc

    shifts = qmc.Halton(2, scramble=False).random(row_count + 1)[1:].T
    shifts += 1e-4  # No node may lie on the edge of a cell, which can be infinite.
    index = np.arange(node_count)
    strata = np.array([index, (index * 0.618 % 1).argsort().argsort()])
    nodes = (strata[:, None] / node_count + shifts[:, :, None]) % 1
    return nodes, np.full(node_count, 1 / node_count)


def _place_nodes(
    points: Array, dequantizers: list[Dequantizer], is_moved: Flags, fractions: Array
) -> Array:
    """Return nodes (2, n, s) at `fractions` of the mass of each point's cell."""
    nodes = points[:, :, None].repeat(fractions.shape[-1], axis=2)
    for axis in np.flatnonzero(is_moved):
        nodes[axis] = dequantizers[axis].move_within_cells(
            points[axis], fractions[axis]
        )
    return nodes


def _integrate_cells(
    coreset: Coreset, dequantizers: list[Dequantizer], is_integrated: Flags
) -> Coreset:
    """Replace each point by nodes across its cell, on the axes that are integrated."""
    points, counts = coreset.points, coreset.weights
    axes = np.flatnonzero(is_integrated)
    # The cell of a point mass is so wide that a model could put a ridge on each of a
    # few shared nodes. So every row has its own, as far as the size allows.
    is_staggered = any(coreset.margins[axis].is_rank_based for axis in axes)
    if is_staggered:
        copies = np.ceil(counts * min(_MAX_COPIES / coreset.size, 1) - 1e-6).clip(min=1)
        points = points.repeat(copies.astype(int), axis=1)
        counts = (counts / copies).repeat(copies.astype(int))
    max_order = (2 * CORESET_SIZE / counts.size) ** (
        1 if is_staggered else 1 / axes.size
    )
    order = int(np.clip(max_order, 3, 6))

    def sum_log_margins(nodes: Array) -> Array:
        return np.sum([coreset.margins[k].density.logpdf(nodes[k]) for k in axes], 0)

    def create_coreset(order: int) -> Coreset:
        if is_staggered:
            fractions, weights = _build_staggered_rule(counts.size, order)
        else:
            fractions, weights = _build_product_rule(np.where(is_integrated, order, 1))
        nodes = _place_nodes(points, dequantizers, is_integrated, fractions)
        log_ratios = sum_log_margins(points)[:, None] - sum_log_margins(nodes)
        spacings = np.ptp(nodes, axis=2) / order
        min_sds = np.quantile(spacings, 0.5, 1, weights=counts, method="inverted_cdf")
        return coreset._replace(
            points=nodes.reshape(2, -1),
            weights=np.outer(counts, weights).ravel(),
            cells=Cells(counts, np.log(weights) + log_ratios, min_sds),
        )

    finer_order = 2 * order if is_staggered else order + 1
    return create_coreset(order)._replace(finer=create_coreset(finer_order))
