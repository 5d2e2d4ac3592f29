"""The fits of several groups, or at several covariate values, as one tree for ArviZ."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import xarray as xr

from pmfield.core.density import NAMED_SUMMARIES
from pmfield.regression.rows import RowBlock
from pmfield.regression.summaries import Query, estimate_summaries
from pmfield.results.export import CHAIN_COUNT
from pmfield.results.fit import Fit

_LEVELS = np.linspace(0.01, 0.99, 25)


def build_datatree(
    fits: Iterable[Fit],
    dim: str,
    coords: dict[str, Any],
    rows: RowBlock | None,
    row_coords: dict[str, Any],
) -> xr.DataTree:
    """`coords` label the fits along `dim`, and `row_coords` label the rows.

    Each density is given at quantiles of its own estimate, which `y` holds.
    """
    points, densities, summaries = [], [], []
    for fit in fits:
        points.append(fit.ppf(_LEVELS))
        densities.append(fit.summary_draws.pdf(points[-1]))
        estimates = estimate_summaries(fit, list(map(Query, NAMED_SUMMARIES)))
        summaries.append([estimate.draws for estimate in estimates])
    arrays = dict(zip(NAMED_SUMMARIES, np.transpose(summaries, (1, 2, 0)), strict=True))
    length = len(densities[0]) // CHAIN_COUNT
    variables = {
        name: (
            ("chain", "draw", dim, "level")[: draws.ndim + 1],
            draws[: CHAIN_COUNT * length].reshape(CHAIN_COUNT, -1, *draws.shape[1:]),
        )
        for name, draws in ({"density": np.stack(densities, axis=1)} | arrays).items()
    }
    posterior = xr.Dataset(
        variables,
        {name: (dim, values) for name, values in coords.items()}
        | {"chain": np.arange(CHAIN_COUNT), "draw": np.arange(length)}
        | {"level": _LEVELS, "y": ((dim, "level"), np.array(points))},
        {"inference_library": "pmfield", "sample_dims": ["chain", "draw"]},
    )
    if rows is None:
        return xr.DataTree.from_dict({"posterior": posterior})
    columns = row_coords | {
        name: getattr(rows, name) for name in ("lower", "upper", "counts", "weights")
    }
    observed = xr.Dataset(
        {k: ("row", np.array(column)) for k, column in columns.items()}
    )
    return xr.DataTree.from_dict({"posterior": posterior, "observed_data": observed})
