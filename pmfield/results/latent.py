"""The answers of a fit to rows with latent values."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from pmfield.core.draws import Draws
from pmfield.data.latent_rows import LatentRows
from pmfield.data.selection import average_selection
from pmfield.data.support import as_pair
from pmfield.kernels.compile import Array
from pmfield.results.extrapolation import find_identified_range
from pmfield.results.row_summaries import subdivide, summarize_rows, tabulate_population
from pmfield.univariate.contents import Contents
from pmfield.univariate.null_model import NullPosterior
from pmfield.validation import as_floats, as_probability

if TYPE_CHECKING:
    import pandas as pd

# Only the prior limits the members that detection cannot see, so a few draws would
# dominate the mean. Their number is clipped at this multiple of the median total.
_MAX_UNIDENTIFIED_RATIO = 2.0
_MAX_DRAW_COUNT = 200  # Of a fit that was made from draws.


def require_latent_rows(contents: Contents, subject: str) -> LatentRows:
    if contents.digest:
        raise ValueError(
            f"{subject} needs the rows, which include_rows=False left out."
        )
    if contents.latent is None:
        raise ValueError(
            f"{subject} needs a fit of Likelihoods, or of values that all have noise "
            "and no intervals, truncation, periodic or rounding coarser than the noise."
        )
    return contents.latent


def summarize_fitted_rows(
    contents: Contents, prob: float, above: float | None
) -> pd.DataFrame:
    """Implement `Fit.summarize_rows`, which describes the arguments."""
    latent, prob = require_latent_rows(contents, "summarize_rows"), as_probability(prob)
    if above is not None:
        threshold = as_floats(above, "above")
        if threshold.ndim or not np.isfinite(threshold):
            raise ValueError(f"above must be one finite number, not {above!r}.")
        above = float(threshold)
    posterior, rng = contents.posterior, np.random.default_rng(0)
    if isinstance(posterior, Draws):
        draws = posterior.draws(min(len(posterior), _MAX_DRAW_COUNT), rng)
        return summarize_rows(draws, latent, prob, above)
    if not isinstance(posterior, NullPosterior):
        return summarize_rows(posterior.draw_briefly(rng), latent, prob, above)
    draws, null_draws = posterior.draw_with_conditional(rng)
    return summarize_rows(draws, latent, prob, above, null_draws)


def draw_totals(
    contents: Contents, draws: Draws, lower: ArrayLike | None, upper: ArrayLike | None
) -> Array:
    """Return, for each of `draws`, the expected number with lower < value <= upper."""
    _, counts, selection, null = require_latent_rows(contents, "estimate_total")
    edges = subdivide(draws.grid)
    masses = tabulate_population(draws, edges).masses
    start, stop = (
        as_floats(end, "ends")[..., None] for end in as_pair((lower, upper), "ends")
    )
    # With a prior that is flat in its log, the expected number of rows is gamma.
    scales = np.random.default_rng(0).gamma(counts.sum(), size=len(draws))
    if selection:
        scales /= masses @ average_selection(selection, edges, null)

    def count_members(start: Array, stop: Array) -> Array:
        # Summing cells keeps the digits of a range that holds a tiny part of the mass.
        fractions = np.diff(edges.clip(start, stop)) / np.diff(edges)
        members = np.tensordot(masses[:, :-1], fractions, (1, -1))
        if null is not None:
            has_null = ((start < null) & (null <= stop))[..., 0]
            members += np.multiply.outer(masses[:, -1], has_null)
        return (members.T * scales).T

    totals = count_members(start, stop)
    if not selection:
        return totals
    first, last = find_identified_range(contents)
    identified = count_members(start.clip(first, last), stop.clip(first, last))
    limits = identified + _MAX_UNIDENTIFIED_RATIO * np.median(totals, axis=0)
    return np.minimum(totals, limits)
