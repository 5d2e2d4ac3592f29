"""From a table of points to the contents of a joint fit."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from pmfield.bivariate.average import Average
from pmfield.bivariate.axes import Axes, should_swap
from pmfield.bivariate.columns import fit_column
from pmfield.bivariate.dependence import compute_log_dependence
from pmfield.bivariate.duplicates import discount_duplicates
from pmfield.bivariate.reduction import reduce_table
from pmfield.bivariate.search import search_models
from pmfield.bivariate.table import select_by_mass, take_subsample
from pmfield.data.observations import Observations
from pmfield.data.table import ObservationTable
from pmfield.data.time_encoding import TimeEncoding
from pmfield.kernels.compile import Array

_PLOTTED_POINT_COUNT = 1500


class ColumnSummary(NamedTuple):
    name: str
    step: float  # The rounding step, or 0.
    observations: Observations
    time_encoding: TimeEncoding


class JointContents(NamedTuple):
    """All that a joint fit consists of."""

    average: Average
    axes: Axes
    columns: tuple[ColumnSummary, ColumnSummary]  # In the user's order.
    size: float
    log_evidence: float
    # A strongly dependent density does not need it, so it is computed on first use.
    get_log_dependence: Callable[[], float]
    plotted_points: Array  # (2, n): a sample of the rows.
    omitted_count: int = 0


def infer_contents(table: ObservationTable, ties: str) -> JointContents:
    """Fit each column, map the rows to the latent plane, and fit models there."""
    table, size = discount_duplicates(table, ties)
    subsample = take_subsample(table)
    columns = [fit_column(table, index, subsample, size, ties) for index in range(2)]
    x, y = (
        ColumnSummary(
            r.name, c.fit.step or 0.0, c.fit.contents.observations, r.time_encoding
        )
        for r, c in zip(table.responses, columns, strict=True)
    )

    axes = Axes((columns[0].axis, columns[1].axis), False)
    if should_swap(axes.to_latent(subsample.points, size), subsample.masses):
        columns.reverse()
        axes = Axes((columns[0].axis, columns[1].axis), True)
    coreset, ranked = reduce_table(table, subsample, axes, columns, size)
    periodic = columns[0].margin.periodic, columns[1].margin.periodic
    get_log_dependence = cache(partial(compute_log_dependence, *ranked, periodic))
    if coreset.cells is not None:
        # The bases are fitted to an estimate of where in its cell each row lay. A first
        # search improves that estimate.
        average, _ = search_models(coreset, get_log_dependence, with_fields=False)
        _, weights = coreset.compute_log_likelihood(average.logpdf(coreset.points))
        coreset = coreset._replace(weights=weights)
    average, log_evidence = search_models(coreset, get_log_dependence)

    # Convert to the user's units. A column's own fit replaces a rank-based margin.
    for index, column in enumerate(columns):
        if column.axis.is_rank_based:
            latent = column.dequantizer.locate(axes.reorder(subsample.points)[index])
            logs = column.margin.density.logpdf(latent)
            log_likelihood = size * np.average(logs, weights=subsample.masses)
            log_evidence += column.fit.log_evidence - float(log_likelihood)
        else:
            log_evidence -= size * np.log(column.axis.scale)
    plotted = subsample.points[
        :, select_by_mass(subsample.masses, _PLOTTED_POINT_COUNT)
    ]
    return JointContents(
        average,
        axes,
        (x, y),
        size,
        float(log_evidence),
        get_log_dependence,
        plotted,
        table.omitted_count,
    )
