"""Randomised quantile residuals, which are uniform if the model is right."""

import numpy as np

from pmfield.data.likelihoods import Likelihoods
from pmfield.kernels.compile import Array
from pmfield.kernels.density.likelihood import TINY
from pmfield.regression.contents import Contents
from pmfield.regression.format_4.distribution import Format4Distribution
from pmfield.regression.rows import BLOCK_SIZE, RowBlock

_LATENT_CELL_COUNT = 200


def evaluate_cell_tails(
    contents: Contents, lower: Array, upper: Array, x: Array, method: str = "cdf"
) -> tuple[Array, Array]:
    """Return "cdf" or "sf" just below `lower` and at `upper`, which are (k, rows).

    An exact value stands for its rounding cell.
    """
    with np.errstate(invalid="ignore"):
        cells = contents.inference.tie_model.find_cells(lower)
    starts, ends = np.where(lower == upper, cells, [lower, upper])
    values = np.concatenate([np.nextafter(starts, -np.inf), ends])
    evaluate = contents.inference.distribution.evaluate
    before, after = np.split(evaluate("sf" if method == "sf" else "cdf", values, x), 2)
    before[starts <= contents.support.lower] = method == "sf"
    return before, after


def compute_residuals(
    contents: Contents, rows: RowBlock, rng: np.random.Generator
) -> Array:
    """Return the cdf of each row at a random point of the range that it covers."""
    # Results of formats 2 to 4 keep the random numbers of their release.
    if not isinstance(contents.inference.distribution, Format4Distribution):
        (rng,) = rng.spawn(1)  # Simulated covariates may have come from the same seed.
    below, above = evaluate_cell_tails(
        contents, rows.lower[None], rows.upper[None], rows.x
    )
    below, above = below[0], above[0]
    is_noisy = (rows.noise > 0) & (rows.lower == rows.upper)
    latent = np.flatnonzero(is_noisy | (rows.likelihoods is not None))
    for start in range(0, latent.size, BLOCK_SIZE):
        index = latent[start : start + BLOCK_SIZE]
        below[index], above[index] = _draw_latent_cells(contents, rows.take(index), rng)
    levels = below + rng.random(below.size) * (above - below)
    limits = np.array([rows.lower_limits, rows.upper_limits])
    if not np.isfinite(limits).any():
        return levels
    starts, ends = contents.inference.distribution.evaluate("cdf", limits, rows.x)
    starts = np.minimum(starts, below)  # A rounded value may equal its limit.
    return ((levels - starts) / (ends - starts + TINY)).clip(0, 1)


def _draw_latent_cells(
    contents: Contents, rows: RowBlock, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Draw a cell from each row's posterior, and return the cdf at its two edges."""
    likelihoods = rows.likelihoods or Likelihoods.from_normal(rows.lower, rows.noise)
    evaluate, row_count = contents.inference.distribution.evaluate, len(rows.x)
    # The edges are quantiles of the mixture of the rows' distributions.
    levels = np.linspace(1e-4, 1 - 1e-4, 21)[:, None].repeat(row_count, axis=1)
    quantiles = evaluate("ppf", levels, rows.x, smooth=True)
    edges = np.unique(np.quantile(quantiles, np.linspace(0, 1, _LATENT_CELL_COUNT)))
    cdf = evaluate("cdf", edges[:, None].repeat(row_count, axis=1), rows.x, smooth=True)
    cdf[0], cdf[-1] = 0.0, 1.0
    masses = np.diff(cdf, axis=0) * likelihoods.compute_cell_averages(edges).T
    totals = masses.cumsum(axis=0)
    cells = (totals < rng.random(row_count) * totals[-1]).sum(axis=0)
    cells[(totals[-1] == 0) & (rows.lower > edges[-1])] = edges.size - 2
    columns = np.arange(row_count)
    return cdf[cells, columns], cdf[cells + 1, columns]
